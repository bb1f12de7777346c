"""An opened checkpoint: checked against its config, with no weight read yet."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfill import hub, quant
from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.families import read_config, text_settings
from jaxfill.checkpoints.quantization import Quantization, read_quantization
from jaxfill.checkpoints.safetensors_files import map_tensors
from jaxfill.checkpoints.settings import Settings
from jaxfill.checkpoints.tensors import StoredTensors
from jaxfill.checkpoints.weight_maps import WeightMap
from jaxfill.files import PathLike, read_json
from jaxfill.models.config import ModelConfig
from jaxfill.models.fingerprint import Fingerprint
from jaxfill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Checkpoint:
    def __init__(
        self,
        name: str,
        folder: Path,
        config: ModelConfig,
        stored: Mapping[str, Any],
        weight_map: WeightMap,
        quantization: Quantization,
    ) -> None:
        self.name, self.folder, self.quantization = name, folder, quantization
        config, stored = _settle_tying(config, stored, weight_map)
        tensors = StoredTensors(stored, weight_map, config, quantization)
        self.host = assemble(config, tensors)
        tensors.finish(name)
        self.weights = tensors.weights

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        weights = {"lm_head": self.weights["embed_tokens"]} | self.weights
        return Fingerprint.of(
            self.host.config, {name: _first_row(weight) for name, weight in weights.items()}
        )


def describe(config_path: Path) -> tuple[ModelConfig, WeightMap, Quantization]:
    settings = Settings(read_json(config_path), str(config_path))
    return *read_config(settings), read_quantization(settings, text_settings(settings))


def open_checkpoint(name: PathLike) -> Checkpoint:
    """Opens a hub id or a Hugging Face folder."""
    # The config comes first, so that an unsupported model is refused before its weights are downloaded.
    config, weight_map, quantization = describe(hub.model_folder(name, weights=False) / "config.json")
    folder = hub.model_folder(name)
    return Checkpoint(str(name), folder, config, map_tensors(folder), weight_map, quantization)


def _settle_tying(
    config: ModelConfig, stored: Mapping[str, Any], weight_map: WeightMap
) -> tuple[ModelConfig, Mapping[str, Any]]:
    """A tied checkpoint may store its head anyway. As in transformers, one that differs is used."""
    head, table = (
        next((name for name in weight_map.stored_names(ours) if name in stored), None)
        for ours in ("lm_head.weight", "embed_tokens.weight")
    )
    if not (config.tied and head and table):
        return config, stored
    if np.array_equal(stored[head].view(np.uint8), stored[table].view(np.uint8)):
        return config, {name: array for name, array in stored.items() if name != head}
    logger.warning(
        "The config ties the embeddings, but %s differs from %s. Using each as stored.", head, table
    )
    return dataclasses.replace(config, tied=False), stored


def _first_row(weight: Any) -> np.ndarray:
    row = jax.tree.map(lambda leaf: leaf[(slice(1),) * (len(leaf.shape) - 1)], weight)
    return np.ravel(row if isinstance(row, np.ndarray) else _dequantize(row, np.float32))


_dequantize = jax.jit(quant.dequantize, static_argnums=1)
