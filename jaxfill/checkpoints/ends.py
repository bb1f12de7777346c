"""A model's output end alone: its tokenizer, final norm and unembedding, even if the decoder lacks its family."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfill import hub
from jaxfill.checkpoints import folders
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.checkpoints.ends_families import LAYOUTS, USUAL_NAMES, EndsLayout
from jaxfill.checkpoints.hub_checksums import verify_cached
from jaxfill.checkpoints.layout import is_converted
from jaxfill.checkpoints.safetensors_files import TensorFile, check_choice_of_files
from jaxfill.checkpoints.settings import Settings
from jaxfill.checkpoints.weight_maps import WeightMap
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike, read_json
from jaxfill.models.config import ModelConfig
from jaxfill.models.fingerprint import SAMPLE_SIZE, Fingerprint
from jaxfill.models.layers import Norm
from jaxfill.models.model import Model, Origin
from jaxfill.models.selection import resolve
from jaxfill.text.tokenizer import Tokenizer

_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_FLOATS = ("F32", "BF16", "F16")


@dataclasses.dataclass(eq=False, repr=False)
class Ends:
    name: str
    tokenizer: Tokenizer
    layers: int
    vocab: int
    embed: int
    fingerprint: Fingerprint
    whole: bool  # Whether the fingerprint is of every weight, or only of those that were read.
    quantized: str | None
    known_gain: Float[np.ndarray, " embed"] | None
    centered: bool
    read_rows: Callable[[np.ndarray], Any]
    family: str = ""

    @classmethod
    def of(cls, model: Model) -> "Ends":
        unembedding = model.decoder.unembedding
        return _of_whole(model.origin, model.config, unembedding.norm, unembedding.head.weight.__getitem__)

    @property
    def digest(self) -> list[Any]:
        """The same for a model, however it was opened."""
        return [self.layers, *map(self.fingerprint.samples.get, ("lm_head", "norm"))]

    def gain(self) -> Float[np.ndarray, " embed"]:
        """The final norm's."""
        if self.known_gain is None:
            raise JaxfillError(
                f"{self.name} has model_type {self.family!r}, and jaxfill does not know whether its final norm "
                "stores the gain or the gain less one. --protocol published does without the norm."
            )
        return self.known_gain

    def rows(self, ids: Sequence[int]) -> Float[np.ndarray, "token embed"]:
        """Rows of the unembedding."""
        return np.asarray(self.read_rows(resolve(ids, self.vocab, "token ids")), np.float32)


def load_ends(name: PathLike) -> Ends:
    """Opens a hub id, a Hugging Face folder or a converted checkpoint, fetching only the shards that it reads.

    A family that is not in `LAYOUTS` has no `gain`, and its unembedding must have one of the usual names.
    """
    folder = folders.model_folder(name, weights=False)
    if is_converted(folder):
        checkpoint = open_checkpoint(name)
        end = checkpoint.host.unembedding
        stored = end.norm.replace(weight=np.asarray(end.norm.weight[(slice(None),)], np.float32))
        return _of_whole(checkpoint, checkpoint.host.config, stored, lambda ids: end.head.weight[()][ids])

    outer = Settings(read_json(folder / "config.json"), str(folder / "config.json"))
    text = outer.section("text_config") if "text_config" in outer else outer
    family = text.get("model_type", str, outer.get("model_type", str))
    layout = LAYOUTS.get(family)
    layers = text.size(next((key for key in _DEPTH_KEYS if key in text), _DEPTH_KEYS[0]))
    tokenizer, shards = folders.load_tokenizer(folder), _Shards(name, folder)
    head = shards.tensor(_head_name(shards, layout, (outer, text)), dimensions=2)
    vocab, embed = head.shape

    samples, gain = {"lm_head": head[(slice(1),)][0]}, None
    if layout:
        if (found := shards.find("norm.weight", [layout.weights])) is None:
            raise JaxfillError(
                f"{name} has no {layout.weights.stored_names('norm.weight')[0]}, its final norm."
            )
        samples["norm"] = np.asarray(shards.tensor(found, dimensions=1)[()], np.float32)
        if len(samples["norm"]) != embed:
            raise JaxfillError(f"{found} of {name} has {len(samples['norm'])} entries instead of {embed}.")
        gain = samples["norm"] + np.float32(layout.unit_offset)
    fingerprint = Fingerprint(
        {"vocab": vocab, "embed": embed, "layers": layers},
        {key: np.asarray(row[:SAMPLE_SIZE], np.float32).tolist() for key, row in samples.items()},
    )

    def read_rows(ids: np.ndarray) -> np.ndarray:
        return np.concatenate([head[(slice(token, token + 1),)] for token in ids.tolist()])

    centered = bool(layout and layout.centered)
    return Ends(
        str(name),
        tokenizer,
        layers,
        vocab,
        embed,
        fingerprint,
        False,
        None,
        gain,
        centered,
        read_rows,
        family,
    )


def _of_whole(
    origin: Origin, config: ModelConfig, norm: Norm, read_rows: Callable[[np.ndarray], Any]
) -> Ends:
    return Ends(
        origin.name,
        origin.tokenizer,
        config.layers,
        config.vocab,
        config.embed,
        origin.fingerprint,
        True,
        origin.quantized,
        np.asarray(norm.gain),
        norm.config.centered,
        read_rows,
    )


class _Shards:
    """A checkpoint's safetensors files, each fetched when a tensor in it is first asked for."""

    def __init__(self, name: PathLike, folder: Path) -> None:
        self.name, self.folder = name, folder
        files = hub.weight_files(folder)
        check_choice_of_files(folder, files)
        self.files = hub.weight_index(folder) or dict.fromkeys(self._open(files[0]).entries, files[0])

    def find(self, ours: str, maps: Sequence[WeightMap]) -> str | None:
        return next((name for each in maps for name in each.stored_names(ours) if name in self.files), None)

    def tensor(self, name: str, dimensions: int) -> Any:
        """It reads only what is sliced."""
        file = self._open(self.files[name])
        if (entry := file.entries.get(name)) is None:
            raise JaxfillError(f"The index of {self.name} puts {name} in {self.files[name]}, which lacks it.")
        if entry["dtype"] not in _FLOATS or len(entry["shape"]) != dimensions:
            raise JaxfillError(
                f"{name} of {self.name} is stored as {entry['dtype']} {entry['shape']}, "
                "which is not supported. Use a checkpoint that leaves it unquantized."
            )
        return file.array(name)

    def _open(self, filename: str) -> TensorFile:
        if folders.is_folder(self.name):
            file = TensorFile(self.folder / filename)
        else:
            file = TensorFile(hub.weight_file(self.name, self.folder, filename))
        verify_cached([file.path])
        return file


def _head_name(shards: _Shards, layout: EndsLayout | None, configs: Sequence[Settings]) -> str:
    """As in the loader, a stored head is used even if the config ties it."""
    maps, key = [layout.weights] if layout else USUAL_NAMES, "tie_word_embeddings"
    said = [config.flag(key, False) for config in configs if key in config]
    tied = any(said) if said else bool(layout and layout.tied)
    if found := shards.find("lm_head.weight", maps) or (tied and shards.find("embed_tokens.weight", maps)):
        return found
    instead = "no embedding under a usual name" if tied else f"its config does not set {key}"
    raise JaxfillError(
        f"Cannot find the unembedding of {shards.name}: it has no lm_head.weight, and {instead}."
    )
