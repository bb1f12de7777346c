"""The bytes that each device holds besides weights, from a config alone.

The fit cuts its chunks by these figures, and the loader and `jaxfill plan` choose a mesh by them.
`live` counts the positions that carry gradients: all but the first `skip_first` and the last.
"""

import math

from jaxfill.models.attention import entry_shapes
from jaxfill.models.config import ModelConfig
from jaxfill.models.mesh import MeshShape, dividing_axes, model_devices


def cache_bytes(config: ModelConfig, mesh: MeshShape, itemsize: int) -> int:
    """For one token. Latents have no head axis to split, so every device of a replica holds them."""
    attention = config.attention
    parts = (
        1 if attention.latent else math.prod(mesh[axis] for axis in dividing_axes(attention.kv_heads, mesh))
    )
    return config.layers * itemsize * sum(map(math.prod, entry_shapes(attention).values())) // parts


def row_bytes(config: ModelConfig, live: int, skip_first: int) -> int:
    """Scratch memory for one row of the fit's attention step."""
    attention = config.attention
    return 4 * live * (3 * attention.heads * (live + skip_first + attention.head_dim) + 4 * config.embed)


def position_bytes(config: ModelConfig, mesh: MeshShape) -> int:
    """Scratch memory for one position of the fit's MLP step."""
    width = max(config.mlp.width, config.moe.shared_width if config.moe else 0)
    return 4 * config.embed * ((width + 3 * config.embed) // model_devices(mesh) + 3 * config.embed)


def gradient_bytes(config: ModelConfig, live: int, mesh: MeshShape, itemsize: int) -> int:
    return itemsize * live * config.embed**2 // model_devices(mesh)


def prompt_bytes(config: ModelConfig, live: int, skip_first: int, mesh: MeshShape, itemsize: int) -> int:
    """What one prompt holds throughout a sweep: its gradients and its forward trace."""
    trace = 2 * itemsize * config.layers * (live + skip_first) * config.embed
    return (1 + config.parallel) * gradient_bytes(config, live, mesh, itemsize) + trace


def mean_bytes(config: ModelConfig, mesh: MeshShape) -> int:
    """A fit's running means: each layer's Jacobian and its split-half contrast, in float32."""
    return 2 * 4 * (config.layers - 1) * config.embed**2 // model_devices(mesh)
