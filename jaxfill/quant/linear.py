"""A linear layer's product, for a weight of any format."""

import jax
from jax import lax

from jaxfill.quant.weights import Weight, dequantize


def matmul(x: jax.Array, weight: Weight) -> jax.Array:
    """`x[..., in]` times `weight[out, in]`, giving `[..., out]` in the dtype of `x`.

    It uses only XLA's own operations, so `jit` can partition it.
    """
    if isinstance(weight, jax.Array) and weight.dtype == x.dtype:
        return contract(x, weight)
    # The backward pass dequantizes again, so that it need not keep every layer's float weights.
    return jax.checkpoint(_dequantize_and_contract)(x, weight)


def _dequantize_and_contract(x: jax.Array, weight: Weight) -> jax.Array:
    return contract(x, dequantize(weight, x.dtype))


def contract(x: jax.Array, matrix: jax.Array, axis: int = 1) -> jax.Array:
    """Contracts the last axis of `x` with `axis` of `matrix`, never in TF32."""
    # XLA accumulates 16-bit products in float32 as it is. Asking for a float32 result would make the
    # cotangent float32, and so move the backward product off a GPU's tensor cores.
    return lax.dot_general(x, matrix, (((x.ndim - 1,), (axis,)), ((), ())), precision=lax.Precision.HIGHEST)
