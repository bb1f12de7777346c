"""Rotary position embeddings."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfill.models.config import LinearScaling, Llama3Scaling, RopeConfig, YarnScaling


def frequencies(rope: RopeConfig) -> np.ndarray:
    """Radians per position for each rotated pair. Every scaling slows some share of them by its factor."""
    pair = np.arange(rope.dim // 2)
    base = rope.theta ** (-2 * pair / rope.dim)
    scaling = rope.scaling
    match scaling:
        case None:
            return base
        case LinearScaling():
            slowed = np.ones_like(base)
        case Llama3Scaling(low_frequency_factor=low, high_frequency_factor=high):
            turns = scaling.original_context * base / (2 * math.pi)
            slowed = np.clip((high - turns) / (high - low), 0, 1)
        case YarnScaling():
            first, last = (
                rope.dim
                * math.log(scaling.original_context / (2 * math.pi * beta))
                / (2 * math.log(rope.theta))
                for beta in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, rope.dim - 1)
            slowed = np.clip((pair - first) / (last - first or 0.001), 0, 1)
    return base * (1 - slowed + slowed / scaling.factor)


def rotate(
    x: Float[Array, "batch seq head dim"], positions: Int[Array, "batch seq"], rope: RopeConfig | None
) -> Float[Array, "batch seq head dim"]:
    """Rotates the first `rope.dim` entries. Interleaved pairs come back as evens then odds, as in transformers."""
    if rope is None:
        return x
    angles = positions[..., None, None].astype(jnp.float32) * frequencies(rope).astype(np.float32)
    magnitude = rope.scaling.magnitude if isinstance(rope.scaling, YarnScaling) else 1.0
    cos, sin = jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude
    rotated, rest = jnp.split(x.astype(jnp.float32), [rope.dim], axis=-1)
    first, second = (
        (rotated[..., 0::2], rotated[..., 1::2]) if rope.interleaved else jnp.split(rotated, 2, axis=-1)
    )
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(x.dtype)
