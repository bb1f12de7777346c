"""`--quantize int4`: which weights are packed, and what packing does to them."""

import dataclasses
import logging
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfill import quant
from jaxfill.checkpoints.checkpoint import Checkpoint
from jaxfill.checkpoints.manifest import Rounding
from jaxfill.checkpoints.quantization import Quantization
from jaxfill.errors import JaxfillError

logger = logging.getLogger(__name__)

GROUP = 32  # Kimi's, and the one that the fused kernel is built for.


def choose_weights(source: Checkpoint) -> tuple[set[str], Quantization]:
    """The weights to pack, and the result's packing: routed experts as in Kimi, or else every projection."""
    weights = source.weights
    if any(isinstance(weight, quant.Int4) for weight in weights.values()):
        logger.info("%s is int4 already, so its integers are kept as they are.", source.name)
        return set(), source.quantization
    experts = {name for name in weights if ".experts." in name}
    wanted = experts or {name for name in weights if name.endswith(("_proj", "_proj_with_mqa"))}
    uneven = sorted(name for name in wanted if quant.shape_of(weights[name])[-1] % GROUP)
    if len(uneven) == len(wanted):
        raise JaxfillError(
            f"{source.name} cannot be int4: groups of {GROUP} divide the columns of no weight."
        )
    if uneven:
        logger.warning(
            "%d weights stay as they are, since groups of %d do not divide their columns. One is %s.",
            *(len(uneven), GROUP, uneven[0]),
        )
    unpacked = (r"re:(?!.*\.experts\.)",) if experts else ()
    packing = dataclasses.replace(source.quantization, int4_group=GROUP, unpacked=(*unpacked, *uneven))
    return wanted - set(uneven), packing


def packed_shapes(weight: Any) -> quant.Int4:
    *leading, columns = quant.shape_of(weight)
    return quant.Int4(
        jax.ShapeDtypeStruct((*leading, columns // 8), jnp.int32),
        jax.ShapeDtypeStruct((*leading, columns // GROUP), jnp.bfloat16),
        GROUP,
    )


def quantize_weight(name: str, weight: Any) -> tuple[quant.Int4, Rounding]:
    """Widens one expert at a time."""
    result = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), packed_shapes(weight))
    rounding = Rounding(squared_error=0, squared_norm=0)
    for expert in np.ndindex(quant.shape_of(weight)[:-2]):
        index = tuple(slice(place, place + 1) for place in expert)
        packed, errors, norms = jax.device_get(_quantize(_sliced(weight, index)))
        if not np.isfinite(norms).all():
            where = f"expert {expert[0]} of {name}" if expert else name
            raise JaxfillError(f"Cannot quantize {where}: it holds a NaN, an infinity or a number near one.")
        result.packed[index], result.scales[index] = packed.packed, packed.scales
        rounding.squared_error += float(errors.sum(dtype=np.float64))
        rounding.squared_norm += float(norms.sum(dtype=np.float64))
    return result, rounding


def relative_error(roundings: Iterable[Rounding]) -> float:
    """The Frobenius norm of the change over that of the weights, taken together."""
    error, norm = map(sum, zip(*((each.squared_error, each.squared_norm) for each in roundings), strict=True))
    return math.sqrt(error / norm) if norm else 0.0


def _sliced(weight: Any, index: tuple[slice, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], weight)


@jax.jit
def _quantize(weight: Any) -> tuple[quant.Int4, jax.Array, jax.Array]:
    """The packed weight, and each row's squared error and squared norm."""
    exact = quant.dequantize(weight, jnp.float32)
    packed = quant.quantize_int4(exact if isinstance(weight, quant.Fp8) else weight, GROUP)
    return packed, jnp.sum((quant.dequantize(packed, jnp.float32) - exact) ** 2, -1), jnp.sum(exact**2, -1)
