"""Decides whether a device runs the fused int4 kernel, and lays weights out for it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfill.quant.weights import Int4, KernelInt4, Weight, shape_of


def for_device(weight: Weight, *, kernel: bool) -> Weight:
    """With `kernel`, turns an `Int4` that the kernel can take into its layout. No number changes."""
    if not (kernel and isinstance(weight, Int4) and weight.scales.dtype == jnp.bfloat16):
        return weight
    # Flipping a nibble's top bit turns "the integer plus 8" into two's complement.
    words = lax.bitcast_convert_type(weight.packed, jnp.uint32) ^ np.uint32(0x88888888)
    values = lax.bitcast_convert_type(words, jnp.int4).reshape(shape_of(weight))
    return KernelInt4(values, jnp.asarray(weight.scales).mT, weight.group_size)


def use_kernel(device: jax.Device) -> bool:
    return False
