"""Read what a language model holds but is not about to say."""

__version__ = "0.1.0"
