"""Checkpoints with real models' shapes and random weights, written a layer at a time in the published layout."""

import functools
import itertools
import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.checkpoint import describe
from jaxfill.checkpoints.quantization import Quantization
from jaxfill.checkpoints.tensors import Shape, Tensors
from jaxfill.models.config import ModelConfig

INDEX = "model.safetensors.index.json"
# Tensors are cut from one pool, since drawing billions of numbers would take longer than the benchmarks.
# Its length is prime, so no two rows of a tensor are alike.
_POOL = 4_194_301
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
MOONLIGHT_INT4 = {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 50000.0,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|down)_proj.*",
        ],
    },
}
KIMI_INT4 = MOONLIGHT_INT4 | {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.827,
}
QWEN3_1_7B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
QWEN3_0_6B = QWEN3_1_7B | {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
QWEN3_8B = QWEN3_1_7B | {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
GEMMA_2_2B = {
    "model_type": "gemma2",
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e4,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def write_checkpoint(folder: Path, settings: dict[str, Any]) -> Path:
    """The index comes last, so a folder that has it is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    config, weight_map, quantization = describe(folder / "config.json")
    listing, rng, index = _Listing(quantization), np.random.default_rng(0), {}
    assemble(config, listing)
    for number, (_, names) in enumerate(itertools.groupby(listing.shapes, lambda name: name.split(".")[:2])):
        tensors, file = {}, f"model-{number:05}.safetensors"
        for name in names:
            shape, stored = listing.shapes[name], weight_map.stored_names(name)[name == "lm_head.weight"]
            if ".experts." in name:
                experts = (stored.replace(".experts.", f".experts.{each}.") for each in range(shape[0]))
                tensors |= {expert: random_tensor(name, shape[1:], rng) for expert in experts}
            else:
                tensors[stored] = random_tensor(name, shape, rng, config)
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


class _Listing(Tensors):
    """Notes the name and shape of each tensor that the model has."""

    def __init__(self, quantization: Quantization) -> None:
        super().__init__(quantization)
        self.shapes: dict[str, Shape] = {}

    def array(self, name: str, shape: Shape, *dtypes: object) -> None:  # type: ignore[override]
        self.shapes[name] = shape


def random_tensor(
    name: str, shape: Shape, rng: np.random.Generator, config: ModelConfig | None = None
) -> np.ndarray:
    if name.endswith("_packed"):
        pool = _words()
    elif name.endswith("_scale"):
        pool = _uniform(0.005, 0.002)
    else:
        # A large table that was also the head would make every token predict itself.
        spread = 4 if "embed" in name and config and not config.tied else 3 * shape[-1] ** -0.5
        is_gain = name.endswith("norm.weight") and config and not config.norm.unit_offset
        pool = _uniform(float(bool(is_gain)), spread)
    start, size = rng.integers(_POOL), math.prod(shape)
    cut = pool[start : start + min(size, _POOL)]
    return cut.reshape(shape) if size <= _POOL else np.resize(cut, shape)


@functools.cache
def _words() -> np.ndarray:
    words = np.random.default_rng(0).integers(0, 2**32, _POOL, np.uint32)
    # A nibble of 0 means -8, which has no opposite. Making it 8 keeps the weights' mean at zero.
    zero = ~(words | words >> 1 | words >> 2 | words >> 3) & 0x11111111
    return np.tile((words | zero << 3).view(np.int32), 2)


@functools.cache
def _uniform(centre: float, spread: float) -> np.ndarray:
    uniform = np.random.default_rng(0).random(_POOL, np.float32)
    return np.tile(((uniform - 0.5) * spread + centre).astype(ml_dtypes.bfloat16), 2)
