"""A small int4 model with latent attention and experts, on which every experiment has trials to run."""

import tokenizers

from jaxfill.experiments import sets, sources
from tests.packing import write_int4_checkpoint
from tests.tiny import CONFIGS

VOCAB = 6144


def write_worded_kimi(folder):
    """Its tokenizer knows the items' words. Otherwise most trials would be skipped for want of a token."""
    write_int4_checkpoint(folder, CONFIGS["kimi_k2"] | {"vocab_size": VOCAB})
    files = [*sources.BUILTIN_FOLDER.iterdir(), *sets.BUILTIN_FOLDER.iterdir()]
    texts = [path.read_text(encoding="utf-8").replace('"', " ") for path in sorted(files)]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts += [text[:2000] for text in texts] * 4  # The first items are the ones that run.
    tokenizer.train_from_iterator(texts, VOCAB, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
