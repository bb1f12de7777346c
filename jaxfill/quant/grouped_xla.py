"""The grouped matmul in plain XLA, for any device and weight format.

`lax.ragged_dot` costs a dense product per group on a CPU and needs float weights. This loops on the
device over the groups that have rows, dequantizes each once, and multiplies its rows a tile at a time.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfill.quant.linear import contract
from jaxfill.quant.weights import Weight, dequantize, shape_of

_MAX_TILE_ROWS = 512


def grouped_matmul_xla(
    x: jax.Array, weight: Weight, group_sizes: jax.Array, first_group: jax.Array, *, transposed: bool
) -> jax.Array:
    """See `grouped_matmul`. If `transposed`, maps `[rows, out]` to `[rows, in]` instead."""
    rows, groups = len(x), len(group_sizes)
    tile_rows = min(-(-rows // groups), _MAX_TILE_ROWS)
    ends = jnp.cumsum(group_sizes)
    (active,) = jnp.nonzero(group_sizes, size=groups)

    def multiply_group(index: jax.Array, out: jax.Array) -> jax.Array:
        group = active[index]
        start, end = ends[group] - group_sizes[group], ends[group]
        expert = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, first_group + group, 0, False), weight)
        matrix = dequantize(expert, x.dtype)

        def multiply_tile(tile: jax.Array, out: jax.Array) -> jax.Array:
            top = jnp.minimum(start + tile * tile_rows, rows - tile_rows)
            product = contract(lax.dynamic_slice_in_dim(x, top, tile_rows), matrix, 0 if transposed else 1)
            row = top + jnp.arange(tile_rows)[:, None]
            kept = lax.dynamic_slice_in_dim(out, top, tile_rows)
            product = jnp.where((start <= row) & (row < end), product, kept)
            return lax.dynamic_update_slice_in_dim(out, product, top, 0)

        return lax.fori_loop(0, -(-group_sizes[group] // tile_rows), multiply_tile, out)

    out = jnp.zeros((rows, shape_of(weight)[2 if transposed else 1]), x.dtype)
    return lax.fori_loop(0, jnp.count_nonzero(group_sizes), multiply_group, out)
