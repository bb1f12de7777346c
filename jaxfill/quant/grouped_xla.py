"""The grouped matmul in plain XLA, for any device and weight format.

`lax.ragged_dot` costs a dense product per group on a CPU and needs float weights. This loops on the
device over the groups that have rows, dequantizes each once, and multiplies its rows a tile at a time.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfill.quant.linear import contract
from jaxfill.quant.weights import (
    NIBBLES_PER_WORD,
    Int4,
    KernelInt4,
    Weight,
    dequantize,
    pick,
    round_to,
    shape_of,
    unpack,
)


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
    if cpu:
        # A CPU computes in float32 anyway, and would convert all of a narrower buffer for each tile.
        x = x.astype(jnp.promote_types(dtype, jnp.float32))
        if rows <= groups and not transposed and not isinstance(weight, jax.Array):
            return _multiply_row_by_row(x, weight, group_sizes, first_group, dtype).astype(dtype)

    # Each tile reads the whole matrix, so a tile shorter than about this would be no quicker.
    free_rows = 4 if cpu else 256
    tile_rows = min(rows, max(free_rows, min(-(-rows // groups), 1024)))
    ends = jnp.cumsum(group_sizes)
    (active,) = jnp.nonzero(group_sizes, size=groups)

    def multiply_group(index: jax.Array, out: jax.Array) -> jax.Array:
        group = active[index]
        start, end = ends[group] - group_sizes[group], ends[group]
        matrix = dequantize(_pin(pick(weight, first_group + group)), dtype).astype(x.dtype)

        def multiply_tile(tile: jax.Array, out: jax.Array) -> jax.Array:
            top = jnp.minimum(start + tile * tile_rows, rows - tile_rows)
            product = contract(lax.dynamic_slice_in_dim(x, top, tile_rows), matrix, 0 if transposed else 1)
            row = top + jnp.arange(tile_rows)[:, None]
            kept = lax.dynamic_slice_in_dim(out, top, tile_rows)
            product = jnp.where((start <= row) & (row < end), product, kept)
            return lax.dynamic_update_slice_in_dim(out, product, top, 0)

        return lax.fori_loop(0, -(-group_sizes[group] // tile_rows), multiply_tile, out)

    out = jnp.zeros((rows, shape_of(weight)[2 if transposed else 1]), x.dtype)
    return lax.fori_loop(0, jnp.count_nonzero(group_sizes), multiply_group, out).astype(dtype)


def _pin(expert: Weight) -> Weight:
    """Keeps XLA from transposing the whole stack of kernel-layout scales to suit one expert's product."""
    if not isinstance(expert, KernelInt4):
        return expert
    return expert.replace(scales=lax.optimization_barrier(expert.scales.ravel()).reshape(expert.scales.shape))


def _multiply_row_by_row(
    x: jax.Array, weight: Weight, group_sizes: jax.Array, first_group: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """For decoding on a CPU, where writing out a float matrix costs several times a row's product."""
    experts = first_group + jnp.repeat(jnp.arange(len(group_sizes)), group_sizes, total_repeat_length=len(x))

    def multiply_row(row: jax.Array, out: jax.Array) -> jax.Array:
        return out.at[row].set(_fused_matvec(pick(weight, experts[row]), x[row], dtype))

    return lax.fori_loop(
        0, jnp.sum(group_sizes), multiply_row, jnp.zeros((len(x), shape_of(weight)[1]), x.dtype)
    )


def _fused_matvec(matrix: Weight, vector: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if not isinstance(matrix, Int4):
        return jnp.sum(round_to(dequantize(matrix, jnp.float32), dtype) * vector, axis=-1)
    # Taking one nibble of every word at a time vectorizes. The barrier keeps the reordering out of that loop.
    scales = jnp.repeat(matrix.scales.astype(jnp.float32), matrix.group_size // NIBBLES_PER_WORD, axis=-1)
    scales, lanes = lax.optimization_barrier((scales, vector.reshape(-1, NIBBLES_PER_WORD).T))
    terms = [
        round_to(unpack(matrix.packed, nibble) * scales, dtype) * lane for nibble, lane in enumerate(lanes)
    ]
    return jnp.sum(sum(terms[1:], start=terms[0]), axis=-1)
