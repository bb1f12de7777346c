"""Text in and out: tokenizers, chat templates, words, corpora, and safe display."""
