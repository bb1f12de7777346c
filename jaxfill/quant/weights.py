"""The formats of a weight, each logically `[..., out, in]`.

The leaves of a format share their leading axes, so `jax.tree.map(lambda a: a[i], weight)` picks a
layer or an expert. Constructors check nothing: a leaf may be a shape, a lazy reader or a sharding.
"""

from typing import Any, TypeAlias

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxfill.errors import JaxfillError

NIBBLES_PER_WORD = 8
_NIBBLES = np.arange(NIBBLES_PER_WORD, dtype=np.int32)
NIBBLE_OFFSET = 8


class Int4(flax.struct.PyTreeNode):
    """Symmetric 4-bit integers with a scale per group of columns, as compressed-tensors stores them."""

    packed: Any  # int32 [..., out, in / 8]; a nibble holds the integer plus 8, lowest nibble first
    scales: Any  # [..., out, in / group_size]
    group_size: int = flax.struct.field(pytree_node=False)


class KernelInt4(flax.struct.PyTreeNode):
    """The numbers of an `Int4`, laid out for the fused GPU kernel. `for_device` makes it."""

    values: Any  # int4 [..., out, in]; a GPU stores two to a byte
    scales: Any  # bfloat16 [..., in / group_size, out]
    group_size: int = flax.struct.field(pytree_node=False)


class Fp8(flax.struct.PyTreeNode):
    """8-bit floats with a scale per block. The last block of each axis may be short."""

    values: Any  # float8_e4m3fn [..., out, in]
    scales: Any  # float32 [..., ceil(out / block[0]), ceil(in / block[1])]
    block: tuple[int, int] = flax.struct.field(pytree_node=False)


Weight: TypeAlias = jax.Array | Int4 | KernelInt4 | Fp8


def shape_of(weight: Weight) -> tuple[int, ...]:
    """The logical shape, `[..., out, in]`."""
    if isinstance(weight, Int4):
        *leading, words = weight.packed.shape
        return (*leading, words * NIBBLES_PER_WORD)
    return tuple(weight.values.shape if isinstance(weight, KernelInt4 | Fp8) else weight.shape)


def granule(weight: Weight) -> tuple[int, int]:
    """The multiples of rows and columns at which the weight can be cut without splitting a scale."""
    if isinstance(weight, Int4 | KernelInt4):
        return 1, weight.group_size
    return weight.block if isinstance(weight, Fp8) else (1, 1)


def partition_specs(weight: Weight, spec: PartitionSpec) -> Any:
    """The weight's tree with a `PartitionSpec` at each leaf, from a full-rank spec of its logical axes."""
    if isinstance(weight, KernelInt4):
        *leading, rows, columns = spec
        return KernelInt4(spec, PartitionSpec(*leading, columns, rows), weight.group_size)
    return jax.tree.map(lambda _: spec, weight)


def pick(stack: Any, index: ArrayLike) -> Any:
    """Entry `index` of every array in a tree of weights, for use in a loop over layers or experts.

    To slice bfloat16 or FP8, XLA on a CPU first widens the whole stack. This slices their bits
    instead, so no gradient flows back to the stack.
    """

    def slice_entry(array: jax.Array, index: ArrayLike) -> jax.Array:
        return lax.dynamic_index_in_dim(array, index, keepdims=False)

    def slice_bits(array: jax.Array, index: jax.Array) -> jax.Array:
        # Tied to the index, the cast stays in the loop and fuses with the slice rather than copy the stack.
        array, index = lax.optimization_barrier((array, index))
        bits = lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
        return lax.bitcast_convert_type(slice_entry(bits, index), array.dtype)

    def pick_leaf(array: jax.Array) -> jax.Array:
        if array.dtype in (jnp.bfloat16, jnp.float8_e4m3fn):
            return lax.platform_dependent(array, index, cpu=slice_bits, default=slice_entry)
        return slice_entry(array, index)

    return jax.tree.map(pick_leaf, stack)


def dequantize(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """Each stored number times its scale in float32, rounded once to `dtype`. A plain array is cast."""
    if isinstance(weight, Int4):
        integers = unpack(jnp.asarray(weight.packed)[..., None], _NIBBLES)
        product = _scale_groups(integers, weight.scales).reshape(shape_of(weight))
    elif isinstance(weight, KernelInt4):
        product = _scale_groups(weight.values, weight.scales.mT).reshape(shape_of(weight))
    elif isinstance(weight, Fp8):
        *_, rows, columns = shape_of(weight)
        scales = jnp.repeat(weight.scales, weight.block[0], axis=-2)[..., :rows, :]
        scales = jnp.repeat(scales, weight.block[1], axis=-1)[..., :columns]
        product = jnp.asarray(weight.values, jnp.float32) * scales
    else:
        product = weight
    return jnp.asarray(product, dtype)


def unpack(words: jax.Array, nibble: ArrayLike) -> jax.Array:
    """The signed integer in the given nibble of each word of `Int4.packed`."""
    return ((words >> 4 * nibble) & 0xF) - NIBBLE_OFFSET


def _scale_groups(integers: jax.Array, scales: jax.Array) -> jax.Array:
    groups = integers.reshape(*scales.shape, -1)
    return jnp.asarray(groups, jnp.float32) * jnp.asarray(scales, jnp.float32)[..., None]


def quantize_int4(array: jax.Array, group_size: int = 32) -> Int4:
    """Symmetric min-max quantization with bfloat16 scales, with the bits of compressed-tensors' own."""
    *leading, columns = array.shape
    if group_size <= 0 or group_size % NIBBLES_PER_WORD or columns % group_size:
        raise JaxfillError(
            f"Cannot quantize {columns} columns to int4 in groups of {group_size}: "
            f"the group size must be a positive multiple of {NIBBLES_PER_WORD} that divides the columns."
        )
    groups = jnp.asarray(array, jnp.float32).reshape(*leading, -1, group_size)
    peaks = jnp.max(jnp.abs(groups), axis=-1)
    scales = round_to(_divide(peaks, jnp.float32(7.5), array.dtype), jnp.bfloat16)
    scales = jnp.where(scales == 0, float(jnp.finfo(jnp.bfloat16).eps), scales)
    integers = jnp.clip(jnp.round(_divide(groups, scales[..., None], array.dtype)), -8, 7).astype(jnp.int32)
    nibbles = (integers + NIBBLE_OFFSET).reshape(*leading, -1, NIBBLES_PER_WORD)
    packed = jnp.sum(nibbles << 4 * _NIBBLES, axis=-1, dtype=jnp.int32)
    return Int4(packed, scales.astype(jnp.bfloat16), group_size)


def _divide(numerator: jax.Array, denominator: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The quotient that torch computes in `dtype`."""
    # Without the barrier XLA multiplies by a reciprocal, which sends some ties the other way.
    denominator = lax.optimization_barrier(jnp.broadcast_to(denominator, numerator.shape))
    return round_to(numerator / denominator, dtype)


def round_to(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 numbers to the precision of `dtype`. XLA may drop a cast there and back."""
    return lax.reduce_precision(array, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
