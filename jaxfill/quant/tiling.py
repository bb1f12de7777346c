"""Which products the fused kernel takes, and how it cuts them into tiles. Needs no Pallas."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfill.quant.weights import Int4, KernelInt4, Weight, shape_of

GROUP_SIZE = 32
# Shared memory is laid out in strips of 8 rows, and a copy into it must start on a strip.
ROW_ALIGNMENT = 8
_WIDTH_MULTIPLE = 128


class Tiles(NamedTuple):
    rows: int
    outputs: int  # along the weight's `out` axis
    inputs: int  # along the weight's `in` axis
    stages: int  # copies in flight


def kernel_takes(weight: Weight) -> bool:
    """Whether the kernel can read a weight of this format and shape."""
    return (
        isinstance(weight, Int4 | KernelInt4)
        and weight.group_size == GROUP_SIZE
        and weight.scales.dtype == jnp.bfloat16
        and all(width % _WIDTH_MULTIPLE == 0 for width in shape_of(weight)[-2:])
    )


def choose_tiles(rows_per_group: float, in_width: int, *, transposed: bool) -> Tiles:
    """Small row tiles for decoding and large ones for prefill, each leaving room for two on an SM."""
    large = rows_per_group > 48
    if transposed:
        return Tiles(128 if large else 64, 64, 128, 3)
    if rows_per_group <= 8:
        return Tiles(16, 64, 256 if in_width % 256 == 0 else 128, 4)
    return Tiles(128, 128, 128, 2) if large else Tiles(64, 128, 128, 3)


class Schedule(NamedTuple):
    """Covers each group's rows with blocks of equal height. A block may overlap its neighbours' rows."""

    group: jax.Array  # [blocks]; -1 for a spare block
    top: jax.Array  # [blocks]; the block's first row, a multiple of ROW_ALIGNMENT
    slot: jax.Array  # [rows]; where the row's product is among all blocks' rows; past the end if it has none
    padded_rows: int  # no block reaches beyond this


def schedule_blocks(group_sizes: jax.Array, rows: int, height: int) -> Schedule:
    """Plans enough blocks for the worst imbalance, since a grid's size is static."""
    padded_rows = max(height, -(-rows // ROW_ALIGNMENT) * ROW_ALIGNMENT)
    # A group wastes less than a strip before its first row and less than a block after its last.
    waste = min(rows, len(group_sizes)) * (ROW_ALIGNMENT - 1 + height - 1)
    blocks = min(rows, (rows + waste) // height)

    ends = jnp.cumsum(group_sizes)
    group_tops = (ends - group_sizes) // ROW_ALIGNMENT * ROW_ALIGNMENT
    counts = jnp.where(group_sizes > 0, -(-(ends - group_tops) // height), 0)
    block_ends = jnp.cumsum(counts)
    first_blocks = block_ends - counts

    block = jnp.arange(blocks)
    group = _interval_of(block, block_ends)
    top = jnp.minimum(group_tops[group] + (block - first_blocks[group]) * height, padded_rows - height)

    row = jnp.arange(rows)
    row_group = _interval_of(row, ends)
    row_block = first_blocks[row_group] + (row - group_tops[row_group]) // height
    slot = jnp.where(row < ends[-1], row_block * height + row - top[row_block], blocks * height)
    return Schedule(jnp.where(block < block_ends[-1], group, -1), top, slot, padded_rows)


def _interval_of(index: jax.Array, ends: jax.Array) -> jax.Array:
    # A binary search would be a loop of small GPU launches; this is one.
    return jnp.searchsorted(ends[:-1], index, side="right", method="compare_all")
