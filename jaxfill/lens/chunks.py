"""How a sweep is cut up to fit in memory. The Jacobians do not depend on it."""

from dataclasses import dataclass

from jaxfill.models.config import ModelConfig
from jaxfill.models.footprint import position_bytes, row_bytes
from jaxfill.models.mesh import MeshShape, model_devices

# A CPU is fastest when a chunk stays in its cache, so long as each product still has enough rows.
_CPU_CHUNK_BYTES = 16 * 2**20
_CPU_PRODUCT_ROWS = 800
_ACCELERATOR_CHUNK_BYTES = 8 * 2**30
# By this many prompts a layer's load costs little beside its work, and a kill should not lose more.
_MOST_STREAMED_GROUPS = 8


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
    return Chunks(row_chunks, rows * devices, *_even_split(live, budget // position_bytes(config, mesh)))


def scratch_bytes(config: ModelConfig, chunks: Chunks, skip_first: int, mesh: MeshShape) -> int:
    """What the larger of the two steps needs on each device."""
    rows = chunks.rows // model_devices(mesh) * row_bytes(config, chunks.live, skip_first)
    return max(rows, chunks.positions * position_bytes(config, mesh))


def streamed_groups(prompt_bytes: int, free: int) -> int:
    """How many prompts each replica takes through a streamed layer while it is loaded."""
    return max(min(free // 3 // prompt_bytes, _MOST_STREAMED_GROUPS), 1)


def _even_split(total: int, most: int) -> tuple[int, int]:
    """The count and size of equal chunks, each over half of `most`, that cover `total` with least padding."""
    most = max(min(most, total), 1)
    size = min(range(most, most // 2, -1), key=lambda size: -total % size)
    return -(-total // size), size
