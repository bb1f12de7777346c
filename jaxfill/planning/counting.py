"""Counting a model's parameters, stored bytes and operations from its shapes."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfill import quant
from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.checkpoint import describe
from jaxfill.checkpoints.families import text_settings
from jaxfill.checkpoints.quantization import Quantization
from jaxfill.checkpoints.settings import Settings
from jaxfill.checkpoints.tensors import Tensors
from jaxfill.files import read_json
from jaxfill.models.block import Block
from jaxfill.models.config import ModelConfig
from jaxfill.models.host import HostModel
from jaxfill.models.moe import Moe

_STORED_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16, "float16": jnp.float16}


class _TensorsOfDtype(Tensors):
    def __init__(self, quantization: Quantization, dtype: Any) -> None:
        super().__init__(quantization)
        self._dtype = dtype

    def array(self, name: str, *args: Any, **kwargs: Any) -> Any:
        shape = super().array(name, *args, **kwargs)
        plain = shape.dtype == jnp.bfloat16 and not name.endswith("_scale")
        return shape.update(dtype=self._dtype) if plain else shape


def shapes_from_config(path: Path) -> HostModel:
    """The model with shapes for weights, in the dtype that its config states or else float32."""
    config, _, quantization = describe(path)
    settings = text_settings(Settings(read_json(path), str(path)))
    dtype = settings.choice("dtype" if "dtype" in settings else "torch_dtype", _STORED_DTYPES, "float32")
    return assemble(config, _TensorsOfDtype(quantization, dtype))


def all_weights(host: HostModel) -> Any:
    """With a tied table once."""
    unembedding = host.unembedding.replace(head=None) if host.config.tied else host.unembedding
    return host.embedding, host.blocks, unembedding


def parameters(tree: Any) -> int:
    """Scales of packed weights are not parameters, and neither are integer settings such as a window."""
    weights = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, quant.Int4 | quant.Fp8))
    return sum(
        math.prod(quant.shape_of(weight)) for weight in weights if getattr(weight, "dtype", None) != np.int32
    )


def stored_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(tree))


def active(block: Block, measure: Callable[[Any], int]) -> int:
    """`measure(block)`, less the experts that one token does not choose."""
    if not isinstance(block.mlp, Moe):
        return measure(block)
    router = block.mlp.router.config
    return measure(block) - measure(block.mlp.experts) * (router.experts - router.top_k) // router.experts


def active_parameters(host: HostModel) -> int:
    idle = sum(parameters(block) - active(block, parameters) for block in host.blocks)
    return parameters(all_weights(host)) - idle


def pullback_operations(config: ModelConfig, block: Block, live: int, skip_first: int) -> int:
    """Floating-point operations that take one prompt's gradients back through one block."""
    attention, embed, moe = config.attention, config.embed, config.moe
    routed = moe and isinstance(block.mlp, Moe)
    neurons = moe.router.top_k * moe.width + moe.shared_width if moe and routed else config.mlp.width
    value_dim = attention.latent.value_dim if attention.latent else attention.head_dim
    mixing = 2 * attention.heads * (live + skip_first) * (attention.head_dim + value_dim)
    return 2 * live * embed * (embed * (neurons + embed) + parameters(block.attention) + mixing)
