"""The grouped matmul in plain XLA, for any device and weight format.

`lax.ragged_dot` costs a dense product per group on a CPU and needs float weights. This loops on the
device over the groups that have rows, dequantizes each once, and multiplies its rows a tile at a time.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxfill.quant import lanes
from jaxfill.quant.linear import contract
from jaxfill.quant.weights import Int4, KernelInt4, Weight, dequantize, pick, round_to, shape_of

# On a CPU, unpacking a matrix and multiplying one tile takes as long as this many fused products with a row.
_FUSED_ROWS = 4


def grouped_matmul_xla(
    x: jax.Array,
    weight: Weight,
    group_sizes: jax.Array,
    first_group: jax.Array,
    *,
    transposed: bool,
    cpu: bool,
) -> jax.Array:
    """See `grouped_matmul`. If `transposed`, maps `[rows, out]` to `[rows, in]` instead."""
    rows, groups, dtype = len(x), len(group_sizes), x.dtype
    in_lanes = cpu and isinstance(weight, Int4)
    # XLA on a CPU repacks a product's right operand each time, so the matrix goes on the left where it can.
    matrix_first = cpu and not transposed
    if cpu:
        # A CPU computes in float32 anyway, and would convert all of a narrower buffer for each tile.
        x = x.astype(jnp.promote_types(dtype, jnp.float32))
    out = jnp.zeros((rows, shape_of(weight)[2 if transposed else 1]), x.dtype)
    tiled = group_sizes > 0
    if isinstance(weight, Int4) and matrix_first:
        if dtype == jnp.float32 and rows <= 4 * _FUSED_ROWS * groups:
            tiled = group_sizes > _FUSED_ROWS
            out = _multiply_row_by_row(x, weight, group_sizes, first_group, ~tiled)
        x = lanes.to_lane_order(x)

    tile_rows = min(rows, _tile_rows(-(-rows // groups), cpu, matrix_first))
    ends = jnp.cumsum(group_sizes)
    (active,) = jnp.nonzero(tiled, size=groups)

    def multiply_group(index: jax.Array, out: jax.Array) -> jax.Array:
        group = active[index]
        start, end = ends[group] - group_sizes[group], ends[group]
        expert = _pin(pick(weight, first_group + group))
        if in_lanes and isinstance(expert, Int4):
            unpacked = lanes.lanes(expert)
            unpacked = (unpacked if dtype == x.dtype else round_to(unpacked, dtype)).astype(x.dtype)
        else:
            unpacked = dequantize(expert, dtype).astype(x.dtype)

        def multiply_tile(tile: jax.Array, out: jax.Array) -> jax.Array:
            top = jnp.minimum(start + tile * tile_rows, rows - tile_rows)
            own, kept = (lax.dynamic_slice_in_dim(each, top, tile_rows) for each in (x, out))
            row, matrix = top + jnp.arange(tile_rows), unpacked.reshape(len(unpacked), -1)
            in_group = (start <= row) & (row < end)
            if matrix_first:
                # Transposing the product itself would let XLA swap the operands back.
                product = jnp.where(in_group, contract(matrix, own), kept.T).T
            else:
                product = jnp.where(in_group[:, None], contract(own, matrix, 0 if transposed else 1), kept)
            return lax.dynamic_update_slice_in_dim(out, product, top, 0)

        return lax.fori_loop(0, -(-group_sizes[group] // tile_rows), multiply_tile, out)

    out = lax.fori_loop(0, jnp.count_nonzero(tiled), multiply_group, out)
    return (lanes.from_lane_order(out) if in_lanes and transposed else out).astype(dtype)


def _tile_rows(mean_rows: int, cpu: bool, matrix_first: bool) -> int:
    if matrix_first:  # Short tiles run at nearly the full rate, and waste little on a group's last rows.
        return 2 ** min(max(int(math.log2(mean_rows / 3)), 3), 8)
    # Each tile reads the whole matrix, so a tile shorter than about this would be no quicker.
    return max(4 if cpu else 256, min(mean_rows, 1024))


def _pin(expert: Weight) -> Weight:
    """Keeps XLA from transposing the whole stack of kernel-layout scales to suit one expert's product."""
    if not isinstance(expert, KernelInt4):
        return expert
    return expert.replace(scales=lax.optimization_barrier(expert.scales.ravel()).reshape(expert.scales.shape))


def _multiply_row_by_row(
    x: jax.Array, weight: Int4, group_sizes: jax.Array, first_group: jax.Array, wanted: jax.Array
) -> jax.Array:
    """The rows of the `wanted` groups, and zeros. In a loop for each group, XLA would write the weights out."""
    groups = jnp.repeat(jnp.arange(len(group_sizes)), group_sizes, total_repeat_length=len(x))
    (rows,) = jnp.nonzero(wanted[groups], size=len(x))
    terms = lanes.for_matvec(x, weight.group_size)

    def multiply_row(index: jax.Array, out: jax.Array) -> jax.Array:
        row = rows[index]
        return out.at[row].set(lanes.matvec(pick(weight, first_group + groups[row]), terms[row]))

    out = jnp.zeros((len(x), shape_of(weight)[1]), x.dtype)
    return lax.fori_loop(0, jnp.sum(group_sizes * wanted), multiply_row, out)
