"""The grouped int4 matmul as Pallas Mosaic GPU kernels for Hopper. Needs jax 0.11.2 or later.

One warpgroup computes one tile of one block of rows. It streams packed weights into shared memory and
dequantizes them in registers, so float weights never reach the GPU's main memory.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from jaxfill.quant.tiling import GROUP_SIZE, ROW_ALIGNMENT, Tiles, choose_tiles, schedule_blocks
from jaxfill.quant.weights import KernelInt4, shape_of

Ref = Any
# Untyped, because the type checker may see an earlier jax, whose signatures differ.
plgpu: Any = mosaic_gpu


def grouped_matmul_hopper(
    x: jax.Array,
    weight: KernelInt4,
    group_sizes: jax.Array,
    first_group: jax.Array,
    *,
    transposed: bool,
    interpret: Any = None,
) -> jax.Array:
    """`grouped_matmul_xla` for bfloat16 rows and a weight that `kernel_takes`."""
    _, out_width, in_width = shape_of(weight)
    tiles = choose_tiles(len(x) / len(group_sizes), in_width, transposed=transposed)
    schedule = schedule_blocks(group_sizes, len(x), tiles.rows)
    blocks = len(schedule.group)
    if transposed:
        body, columns, shape = _backward_tile, in_width // tiles.inputs, (blocks, tiles.rows, in_width)
    else:
        body, columns, shape = _forward_tile, out_width // tiles.outputs, (blocks, out_width, tiles.rows)

    def grouped_int4(x: Ref, experts: Ref, strips: Ref, values: Ref, scales: Ref, out: Ref) -> None:
        block, column = lax.axis_index("block"), lax.axis_index("column")
        expert, rows = experts[block], pl.ds(strips[block] * ROW_ALIGNMENT, tiles.rows)

        @pl.when(expert >= 0)
        def _() -> None:
            body(tiles, column, x.at[rows], values.at[expert], scales.at[expert], out.at[block])

    products = plgpu.kernel(
        grouped_int4,
        # Stored straight from registers, a narrower type would not fill whole memory sectors.
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        grid=(blocks, columns),
        grid_names=("block", "column"),
        interpret=interpret,
    )(
        jnp.pad(x, ((0, schedule.padded_rows - len(x)), (0, 0))),
        jnp.where(schedule.group < 0, -1, first_group + schedule.group),
        schedule.top // ROW_ALIGNMENT,  # multiplied back in the kernel, where the compiler sees the alignment
        weight.values,
        weight.scales,
    )
    products = (products if transposed else products.mT).astype(x.dtype).reshape(blocks * tiles.rows, -1)
    return products.at[schedule.slot].get(mode="fill", fill_value=0)


def _forward_tile(tiles: Tiles, column: jax.Array, x: Ref, values: Ref, scales: Ref, out: Ref) -> None:
    """Computes `weight @ x.T`, because only wgmma's left operand can come from registers."""
    outputs = pl.ds(column * tiles.outputs, tiles.outputs)

    def accumulate(total: Ref) -> jax.Array:
        def step(_: Any, x_tile: Ref, value_tile: Ref, scale_tile: Ref) -> None:
            for inputs, part in _dequantized_groups(value_tile, scale_tile):
                plgpu.wgmma(total, part, x_tile.at[:, inputs].T)
            plgpu.wgmma_wait(0)

        plgpu.emit_pipeline(
            step,
            grid=(x.shape[1] // tiles.inputs,),
            max_concurrent_steps=tiles.stages,
            in_specs=[
                plgpu.BlockSpec((tiles.rows, tiles.inputs), lambda k: (0, k), transforms=_float_layout()),
                _value_spec(tiles, lambda k: (0, k)),
                _scale_spec(tiles, lambda k: (k, 0)),
            ],
        )(x, values.at[outputs], scales.at[:, outputs])
        return total[...]

    out[outputs] = pl.run_scoped(accumulate, plgpu.ACC((tiles.outputs, tiles.rows), jnp.float32))


def _backward_tile(tiles: Tiles, column: jax.Array, x: Ref, values: Ref, scales: Ref, out: Ref) -> None:
    """Computes `x @ weight`. The weight is the right operand, so it passes through shared memory."""

    def accumulate(total: Ref, matrix: Ref) -> jax.Array:
        def step(_: Any, x_tile: Ref, value_tile: Ref, scale_tile: Ref) -> None:
            for inputs, part in _dequantized_groups(value_tile, scale_tile):
                matrix[:, inputs] = part
            plgpu.commit_smem()
            plgpu.wgmma(total, x_tile, matrix)
            plgpu.wgmma_wait(0)

        plgpu.emit_pipeline(
            step,
            grid=(x.shape[1] // tiles.outputs,),
            max_concurrent_steps=tiles.stages,
            in_specs=[
                plgpu.BlockSpec((tiles.rows, tiles.outputs), lambda n: (0, n), transforms=_float_layout()),
                _value_spec(tiles, lambda n: (n, column)),
                _scale_spec(tiles, lambda n: (column, n)),
            ],
        )(x, values, scales)
        return total[...]

    total_type = plgpu.ACC((tiles.rows, tiles.inputs), jnp.float32)
    matrix_type = plgpu.SMEM((tiles.outputs, tiles.inputs), jnp.bfloat16, transforms=_float_layout())
    # Registers and shared memory cannot share a scope.
    out[:, pl.ds(column * tiles.inputs, tiles.inputs)] = pl.run_scoped(
        lambda matrix: pl.run_scoped(lambda total: accumulate(total, matrix), total_type), matrix_type
    )


def _dequantized_groups(value_tile: Ref, scale_tile: Ref) -> Iterator[tuple[slice, jax.Array]]:
    """Yields the columns of each scale group of a tile, and their bfloat16 weights in registers."""
    integers = plgpu.load(value_tile, layout=plgpu.Layout.WGMMA_UPCAST_4X)
    integers = plgpu.layout_cast(integers, plgpu.Layout.WGMMA).astype(jnp.bfloat16)
    for group in range(scale_tile.shape[0]):
        inputs = slice(group * GROUP_SIZE, (group + 1) * GROUP_SIZE)
        scale = plgpu.load(scale_tile.at[group], layout=plgpu.Layout.WGMMA.reduce(1))
        yield inputs, integers[:, inputs] * lax.broadcast_in_dim(scale, (len(integers), GROUP_SIZE), [0])


def _swizzled(width: int, bits: int) -> tuple[Any, Any]:
    return plgpu.TilingTransform((ROW_ALIGNMENT, width)), plgpu.SwizzleTransform(width * bits // 8)


# Strips one scale group wide, so that a group's columns can be sliced out.
_float_layout = functools.partial(_swizzled, GROUP_SIZE, bits=16)


def _value_spec(tiles: Tiles, index_map: Any) -> Any:
    return plgpu.BlockSpec(
        (tiles.outputs, tiles.inputs), index_map, transforms=_swizzled(tiles.inputs, bits=4)
    )


def _scale_spec(tiles: Tiles, index_map: Any) -> Any:
    return plgpu.BlockSpec((tiles.inputs // GROUP_SIZE, tiles.outputs), index_map)
