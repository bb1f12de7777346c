"""Decides whether a device runs the fused int4 kernel, and lays weights out for it."""

import functools
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfill.quant.grouped import grouped_matmul
from jaxfill.quant.tiling import GROUP_SIZE, kernel_takes
from jaxfill.quant.weights import Int4, KernelInt4, Weight, quantize_int4, shape_of

logger = logging.getLogger(__name__)

# The order of summation may move a result by one step of bfloat16, which is at most 2**-7 of it.
_TOLERANCE = 1e-2


class Trial(NamedTuple):
    rows: int
    sizes: tuple[int, ...]
    in_width: int


# Between them these reach every choice of `choose_tiles`, with empty and oversized groups and spare rows.
TRIALS = (
    Trial(27, (1, 0, 19, 2), 1280),
    Trial(27, (1, 0, 19, 2), 640),
    Trial(121, (9, 0, 77, 30), 640),
    Trial(409, (131, 0, 3, 270), 640),
)


def for_device(weight: Weight, *, kernel: bool) -> Weight:
    """With `kernel`, turns an `Int4` that the kernel can take into its layout. No number changes."""
    if not (kernel and isinstance(weight, Int4) and kernel_takes(weight)):
        return weight
    # Flipping a nibble's top bit turns "the integer plus 8" into two's complement.
    words = lax.bitcast_convert_type(weight.packed, jnp.uint32) ^ np.uint32(0x88888888)
    values = lax.bitcast_convert_type(words, jnp.int4).reshape(shape_of(weight))
    return KernelInt4(values, jnp.asarray(weight.scales).mT, weight.group_size)


@functools.cache
def use_kernel(device: jax.Device) -> bool:
    """Whether the fused kernel runs on this local device and agrees there with the XLA path.

    On a Hopper GPU the first call compiles every variant of the kernel, so ask only for int4 models.
    """
    if device.platform != "gpu" or getattr(device, "compute_capability", None) != "9.0":
        logger.info(
            "int4 experts use plain XLA: the fused kernel needs a Hopper GPU, not %s.", device.device_kind
        )
        return False
    if jax.__version_info__ < (0, 11, 2):
        logger.warning(
            "int4 experts use plain XLA: the fused kernel needs jax 0.11.2, not %s.", jax.__version__
        )
        return False
    try:
        error = kernel_error(device)
    except Exception as failure:  # Pallas is experimental, and raises errors of many types.
        logger.warning(
            "int4 experts use plain XLA: the fused kernel failed on %s: %s", device.device_kind, failure
        )
        return False
    if error <= _TOLERANCE:
        logger.info(
            "int4 experts use the fused kernel, which is within %.1e of plain XLA on %s.",
            error,
            device.device_kind,
        )
        return True
    logger.warning(
        "int4 experts use plain XLA: the fused kernel differs from it by %.1e on %s.",
        error,
        device.device_kind,
    )
    return False


def kernel_error(device: jax.Device) -> float:
    """The largest difference between the two paths' products and gradients, relative to their peak."""
    errors, compare = [], jax.jit(_compare_paths)
    for rows, sizes, in_width in TRIALS:
        rng = np.random.default_rng(0)
        # Uneven scales, so that one applied to the wrong group shows.
        gains = rng.uniform(0.5, 2, (2, len(sizes), 384, in_width // GROUP_SIZE)).repeat(GROUP_SIZE, axis=-1)
        layers = gains * rng.standard_normal(gains.shape)
        x, cotangent = (rng.standard_normal((rows, width)) for width in (in_width, 384))
        floats = [a.astype(jnp.bfloat16) for a in (layers, x, cotangent)]
        errors.append(compare(*jax.device_put((*floats, np.array(sizes), len(sizes)), device)))
    return float(np.max(errors))


def _compare_paths(
    layers: jax.Array, x: jax.Array, cotangent: jax.Array, sizes: jax.Array, first_group: jax.Array
) -> jax.Array:
    def results(kernel: bool) -> jax.Array:
        # Stacking a layer at a time, as a model's loader does, also tries XLA's handling of packed int4.
        stack = lax.map(lambda layer: for_device(quantize_int4(layer, GROUP_SIZE), kernel=kernel), layers)
        stack = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), stack)
        out, pull = jax.vjp(lambda x: grouped_matmul(x, stack, sizes, first_group), x)
        return jnp.hstack([out, pull(cotangent)[0]]).astype(jnp.float32)

    fused, plain = results(kernel=True), results(kernel=False)
    return jnp.max(jnp.nan_to_num(jnp.abs(fused - plain), nan=jnp.inf)) / jnp.max(jnp.abs(plain))
