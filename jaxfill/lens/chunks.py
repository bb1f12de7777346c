"""How a sweep is cut up to fit in memory. The Jacobians do not depend on it."""

import math
from dataclasses import dataclass

from jaxfill.models.config import ModelConfig
from jaxfill.models.mesh import MODEL_AXES, MeshShape

# A CPU is fastest when a chunk stays in its cache, so long as each product still has enough rows.
_CPU_CHUNK_BYTES = 16 * 2**20
_CPU_PRODUCT_ROWS = 400
_ACCELERATOR_CHUNK_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Chunks:
    row_chunks: int
    rows: int  # In each chunk, over all devices.
    position_chunks: int
    positions: int

    @property
    def live(self) -> int:
        """The positions that carry gradients, padding included."""
        return self.position_chunks * self.positions


def choose_chunks(
    config: ModelConfig, live: int, skip_first: int, mesh: MeshShape, free: int, platform: str
) -> Chunks:
    """For `live` positions, with `free` bytes on each device."""
    budget = min(free // 4, _CPU_CHUNK_BYTES if platform == "cpu" else _ACCELERATOR_CHUNK_BYTES)
    devices = model_devices(mesh)
    rows = max(
        budget // row_bytes(config, live, skip_first),
        -(-_CPU_PRODUCT_ROWS // live) if platform == "cpu" else 1,
    )
    row_chunks, rows = _even_split(-(-config.embed // devices), rows)
    return Chunks(row_chunks, rows * devices, *_even_split(live, budget // position_bytes(config, devices)))


def model_devices(mesh: MeshShape) -> int:
    return math.prod(mesh[axis] for axis in MODEL_AXES)


def row_bytes(config: ModelConfig, live: int, skip_first: int) -> int:
    """Scratch memory for one row of the attention step."""
    attention = config.attention
    return 4 * live * (3 * attention.heads * (live + skip_first + attention.head_dim) + 4 * config.embed)


def position_bytes(config: ModelConfig, devices: int) -> int:
    """Scratch memory on each device for one position of the MLP step."""
    width = max(config.mlp.width, config.moe.shared_width if config.moe else 0)
    return 4 * config.embed * ((width + 3 * config.embed) // devices + 3 * config.embed)


def prompt_bytes(config: ModelConfig, live: int, skip_first: int, mesh: MeshShape, itemsize: int) -> int:
    """What one prompt holds on each device throughout a sweep: its gradients and its forward trace."""
    gradients = (1 + config.parallel) * live * config.embed // model_devices(mesh)
    return itemsize * config.embed * (gradients + 2 * config.layers * (live + skip_first))


def _even_split(total: int, most: int) -> tuple[int, int]:
    """A number of equal chunks, each from half of `most` up to it, that cover `total` with the least padding."""
    most = max(min(most, total), 1)
    size = min(range(most, most // 2, -1), key=lambda size: -total % size)
    return -(-total // size), size
