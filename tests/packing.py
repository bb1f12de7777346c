"""Small random checkpoints in Kimi's int4 and DeepSeek's FP8 layouts, made without torch or jaxfill.quant.

With `unpacked=True`, either writer stores the same model as plain float32 instead: each stored number times
its scale. That twin is the independent answer for the packed one.
"""

import json
import re

import ml_dtypes
import numpy as np

from tests.tiny import write_checkpoint

ROUTED_EXPERTS = r"\.experts\.\d+\.\w+_proj\.weight$"
PROJECTIONS = r"_proj(_with_mqa)?\.weight$"
_LARGEST_FP8 = 448


def int4_config(group=32):
    """As Kimi K2 Thinking spells it."""
    weights = {
        "actorder": None,
        "block_structure": None,
        "dynamic": False,
        "group_size": group,
        "num_bits": 4,
        "observer": "minmax",
        "observer_kwargs": {},
        "strategy": "group",
        "symmetric": True,
        "type": "int",
    }
    scheme = {
        "input_activations": None,
        "output_activations": None,
        "targets": ["Linear"],
        "weights": weights,
    }
    return {
        "config_groups": {"group_0": scheme},
        "format": "pack-quantized",
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        ],
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def fp8_config(block=(128, 128)):
    return {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": list(block),
    }


def write_int4_checkpoint(folder, config, *, group=32, packed=ROUTED_EXPERTS, **options):
    """Packs the weights whose names match `packed`. Other options: `unpacked`, `seed` and `change`."""

    def pack(weight):
        groups = weight.reshape(len(weight), -1, group)
        scales = (np.abs(groups).max(-1) / 7.5).astype(ml_dtypes.bfloat16)
        steps = scales.astype(np.float32)[..., None]
        integers = np.clip(np.round(groups / steps), -8, 7)
        nibbles = (integers + 8).astype(np.uint8).reshape(weight.shape)
        words = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view("<i4")
        parts = {"_packed": words, "_scale": scales, "_shape": np.array(weight.shape, np.int32)}
        return parts, (integers * steps).reshape(weight.shape)

    return write_packed_checkpoint(folder, config, int4_config(group), packed, pack, **options)


def write_fp8_checkpoint(folder, config, *, block=(16, 16), packed=PROJECTIONS, **options):
    """By default a tiny config's `kv_a_proj_with_mqa` ends on a short block, as the real ones do."""

    def pack(weight):
        rows, columns = (np.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
        scales = np.zeros((rows[-1] + 1, columns[-1] + 1), np.float32)
        np.maximum.at(scales, np.ix_(rows, columns), np.abs(weight) / _LARGEST_FP8)
        steps = scales[np.ix_(rows, columns)]
        values = (weight / steps).astype(ml_dtypes.float8_e4m3fn)
        return {"": values, "_scale_inv": scales}, values.astype(np.float32) * steps

    return write_packed_checkpoint(folder, config, fp8_config(block), packed, pack, **options)


def write_packed_checkpoint(
    folder, config, quantization, packed, pack, *, unpacked=False, seed=0, change=None
):
    """`pack(weight)` gives the stored tensors by suffix, and the float32 weight that they stand for."""

    def pack_all(stored):
        for name in [name for name in stored if re.search(packed, name)]:
            parts, exact = pack(stored.pop(name))
            stored |= {name: exact} if unpacked else {name + suffix: part for suffix, part in parts.items()}
        if change:
            change(stored)

    write_checkpoint(folder, config, seed=seed, change=pack_all)
    if not unpacked:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder
