"""The models that are measured, and the files that are made for them."""

import dataclasses
import json
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

import jaxfill
from benchmarks.row import Conditions, Row

DATA = Path(str(resources.files("jaxfill") / "data"))
_QUICK_LENS_TOKENS = 20  # No timing depends on a lens's numbers, so the cheapest will do.
_SMALL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "n_routed_experts": 16,
    "vocab_size": 4096,
}


@dataclasses.dataclass(frozen=True)
class Subject:
    """A real model from the hub or, with `shape`, random weights."""

    name: str
    shape: dict[str, Any] | None = None
    layers: int | None = None  # If only some are kept. The vocabulary then shrinks with them.
    small: bool = False

    @property
    def title(self) -> str:
        if self.shape is None:
            return self.name.rpartition("/")[2]
        kept = f"{self.layers} layers of " * bool(self.layers)
        return f"{kept}{self.name}'s shape{' shrunk' * self.small} (random weights)"

    def folder(self, conditions: Conditions) -> Path:
        from benchmarks.random_checkpoints import INDEX, write_checkpoint
        from jaxfill import hub

        if self.shape is None:
            return hub.model_folder(self.name)
        folder = conditions.scratch / self._stem
        if not (folder / INDEX).exists():
            folder.mkdir(exist_ok=True)
            _write_tokenizer(folder, self._settings["vocab_size"])
            write_checkpoint(folder, self._settings)
        return folder

    def load(self, conditions: Conditions, **options: Any) -> Any:
        return jaxfill.load(
            self.folder(conditions), **{"dtype": conditions.dtype, "mesh": "data=1"} | options
        )

    def lens_path(self, conditions: Conditions) -> Path:
        return conditions.scratch / f"{self._stem}.lens.safetensors"

    def make_lens(self, conditions: Conditions) -> None:
        """Unless a fit that was timed has left one."""
        if not (path := self.lens_path(conditions)).exists():
            jaxfill.fit(self.load(conditions), prompts=1, max_tokens=_QUICK_LENS_TOKENS).save(path)

    def prompts(self, conditions: Conditions, rows: int, tokens: int) -> np.ndarray:
        """Successive stretches of the built-in corpus."""
        from jaxfill.text.tokenizer import Tokenizer

        ids = Tokenizer.load(self.folder(conditions)).encode("\n\n".join(jaxfill.load_corpus()))
        return np.resize(ids, (rows, tokens))

    @property
    def _stem(self) -> str:
        return f"{self.name.rpartition('/')[2]}-{self.layers or 'all'}{'-small' * self.small}"

    @property
    def _settings(self) -> dict[str, Any]:
        assert self.shape is not None
        settings = self.shape | {"bos_token_id": 0, "eos_token_id": 1}
        if self.layers:
            vocab = settings["vocab_size"] * self.layers // settings["num_hidden_layers"]
            settings |= {"num_hidden_layers": self.layers, "vocab_size": -(-vocab // 1024) * 1024}
        return settings | {key: size for key, size in _SMALL.items() if self.small and key in settings}


@dataclasses.dataclass(frozen=True)
class ModelRow(Row):
    subject: Subject

    def prepare(self, conditions: Conditions) -> None:
        self.subject.folder(conditions)


@dataclasses.dataclass(frozen=True)
class LensRow(ModelRow):
    def prepare(self, conditions: Conditions) -> None:
        self.subject.make_lens(conditions)

    def load(self, conditions: Conditions) -> tuple[Any, Any]:
        model = self.subject.load(conditions)
        return model, jaxfill.Lens.load(self.subject.lens_path(conditions), model)


def _write_tokenizer(folder: Path, vocab: int) -> None:
    """Trained on the built-in texts, so that prompts have about their real lengths. Fillers complete it."""
    import tokenizers

    texts = [path.read_text(encoding="utf-8") for path in sorted(DATA.rglob("*.json*"))]
    # Questions put a space before a name, where JSON has a quote.
    spaced = [text.replace('"', " ") for text in texts]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(spaced, vocab, 1, show_progress=False, special_tokens=["<s>", "</s>"])
    stored = json.loads(tokenizer.to_str())
    known = stored["model"]["vocab"]
    known |= {f"Ġw{token}": token for token in range(len(known), vocab)}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
