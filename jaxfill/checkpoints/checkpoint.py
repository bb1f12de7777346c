"""An opened checkpoint: checked against its config, with no weight read yet."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxfill import files, quant
from jaxfill.checkpoints import folders
from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.families import read_config, text_settings
from jaxfill.checkpoints.layout import is_converted
from jaxfill.checkpoints.parallel import in_parallel
from jaxfill.checkpoints.quantization import Quantization, read_quantization
from jaxfill.checkpoints.ranges import REQUESTS_AT_ONCE
from jaxfill.checkpoints.safetensors_files import map_tensors
from jaxfill.checkpoints.settings import Settings
from jaxfill.checkpoints.tensors import StoredTensors
from jaxfill.checkpoints.weight_maps import CONVERTED, WeightMap
from jaxfill.files import PathLike, read_json
from jaxfill.models.config import ModelConfig
from jaxfill.models.fingerprint import Fingerprint
from jaxfill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxfill.checkpoints.manifest import Manifest

logger = logging.getLogger(__name__)

_ROWS_COMPARED = 4096


class Checkpoint:
    def __init__(
        self,
        name: str,
        folder: Path,
        config: ModelConfig,
        stored: Mapping[str, Any],
        weight_map: WeightMap,
        quantization: Quantization,
        original: Fingerprint | None = None,
        quantized: str | None = None,
    ) -> None:
        self.name, self.folder, self.quantization = name, folder, quantization
        config, stored = _settle_tying(config, stored, weight_map)
        tensors = StoredTensors(stored, weight_map, config, quantization)
        self.host = assemble(config, tensors)
        tensors.finish(name)
        self.weights = tensors.weights
        self._original, self.quantized = original, quantized

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return folders.load_tokenizer(self.folder)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """A converted checkpoint answers for its source's weights, so that their lenses fit it too."""
        if self._original:
            return dataclasses.replace(Fingerprint.of(self.host.config, {}), samples=self._original.samples)
        weights = {"lm_head": self.weights["embed_tokens"]} | self.weights
        rows = in_parallel(
            _first_row, weights.values(), REQUESTS_AT_ONCE if files.is_remote(self.folder) else 1
        )
        return Fingerprint.of(self.host.config, dict(zip(weights, map(_numbers, rows), strict=True)))


def describe(config_path: Path) -> tuple[ModelConfig, WeightMap, Quantization]:
    """The model, the names of its tensors and their packing, from its small files alone."""
    return _describe(config_path, _read_manifest(config_path.parent))


def open_checkpoint(name: PathLike) -> Checkpoint:
    """Opens a hub id, a Hugging Face folder or a converted checkpoint."""
    # The config comes first, so that an unsupported model is refused before its weights are downloaded.
    folder = folders.model_folder(name, weights=False)
    if manifest := _read_manifest(folder):
        manifest.check_small_files(folder)
    config, weight_map, quantization = _describe(folder / "config.json", manifest)
    if manifest:
        stored, original = manifest.open_tensors(folder), manifest.source.fingerprint
        return Checkpoint(
            str(name), folder, config, stored, weight_map, quantization, original, manifest.quantize
        )
    folder = folders.model_folder(name)
    return Checkpoint(str(name), folder, config, map_tensors(folder), weight_map, quantization)


def _read_manifest(folder: Path) -> "Manifest | None":
    if not is_converted(folder):
        return None
    from jaxfill.checkpoints.manifest import Manifest

    return Manifest.of_finished(folder)


def _describe(config_path: Path, manifest: "Manifest | None") -> tuple[ModelConfig, WeightMap, Quantization]:
    settings = Settings(read_json(config_path), str(config_path))
    config, weight_map = read_config(settings)
    if manifest:
        return config, CONVERTED, manifest.quantization
    return config, weight_map, read_quantization(settings, text_settings(settings))


def _settle_tying(
    config: ModelConfig, stored: Mapping[str, Any], weight_map: WeightMap
) -> tuple[ModelConfig, Mapping[str, Any]]:
    """A tied checkpoint may store its head too, or only. As in transformers, one that differs is used."""
    head, table = (
        next((name for name in weight_map.stored_names(ours) if name in stored), None)
        for ours in ("lm_head.weight", "embed_tokens.weight")
    )
    if not (config.tied and head):
        return config, stored
    if table is None or _same_numbers(stored[head], stored[table]):
        others = {name: array for name, array in stored.items() if name != head}
        return config, {table or weight_map.stored_names("embed_tokens.weight")[0]: stored[head]} | others
    logger.warning(
        "The config ties the embeddings, but %s differs from %s. Using each as stored.", head, table
    )
    return dataclasses.replace(config, tied=False), stored


def _same_numbers(one: Any, other: Any) -> bool:
    def same(rows: slice) -> bool:
        pair = one[(rows,)], other[(rows,)]
        if one.dtype == other.dtype:  # Comparing bfloat16 as numbers is several times slower.
            return np.array_equal(*(array.view(f"u{array.itemsize}") for array in pair))
        return np.array_equal(*pair)

    if one.shape != other.shape or not one.shape:
        return False
    return all(same(slice(row, row + _ROWS_COMPARED)) for row in range(0, one.shape[0], _ROWS_COMPARED))


def _first_row(weight: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[(slice(1),) * (len(leaf.shape) - 1)], weight)


def _numbers(row: Any) -> np.ndarray:
    return np.ravel(row if isinstance(row, np.ndarray) else _dequantize(row, np.float32))


_dequantize = jax.jit(quant.dequantize, static_argnums=1)
