"""The product of each expert with its own rows, as a JAX primitive.

Both back ends loop a data-dependent number of times, which JAX cannot differentiate in reverse. The
product is linear in the rows, so a primitive whose transpose is its own twin gives every derivative,
and the backward pass keeps nothing but the packed weights.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxfill.errors import JaxfillError
from jaxfill.quant.grouped_xla import grouped_matmul_xla
from jaxfill.quant.tiling import kernel_takes
from jaxfill.quant.weights import KernelInt4, Weight, shape_of


def grouped_matmul(x: jax.Array, weight: Weight, group_sizes: ArrayLike, first_group: ArrayLike) -> jax.Array:
    """Multiplies consecutive groups of rows, each by its own matrix. Differentiable in `x` only.

    Args:
      x: `[rows, in]`, sorted by group.
      weight: `[groups, out, in]`. Only the matrices of groups that have rows are read.
      group_sizes: `[n]` row counts. Rows beyond their sum give zeros.
      first_group: group `i` uses `weight[first_group + i]`, so one stack can serve every layer.

    Returns:
      `[rows, out]` in the dtype of `x`.
    """
    group_sizes, first_group = jnp.asarray(group_sizes, jnp.int32), jnp.asarray(first_group, jnp.int32)
    shape = shape_of(weight)
    if len(shape) != 3 or x.shape[1:] != shape[2:] or group_sizes.ndim != 1 or len(group_sizes) > shape[0]:
        raise ValueError(f"Rows {x.shape} in groups {group_sizes.shape} do not match the weights {shape}.")
    if not len(x):
        return jnp.zeros((0, shape[1]), x.dtype)
    leaves, tree = jax.tree.flatten(weight)
    return _grouped_p.bind(x, group_sizes, first_group, *leaves, tree=tree, transposed=False)


def _compute(
    x: jax.Array,
    sizes: jax.Array,
    first: jax.Array,
    *leaves: Any,
    tree: Any,
    transposed: bool,
    platform: str | None,
) -> jax.Array:
    weight = tree.unflatten(leaves)
    # Sharding may have cut a weight in the kernel's layout to a shape that the kernel cannot take.
    if (
        platform == "cuda"
        and isinstance(weight, KernelInt4)
        and kernel_takes(weight)
        and x.dtype == jnp.bfloat16
    ):
        from jaxfill.quant.grouped_hopper import grouped_matmul_hopper

        return grouped_matmul_hopper(x, weight, sizes, first, transposed=transposed)
    return grouped_matmul_xla(x, weight, sizes, first, transposed=transposed, cpu=platform == "cpu")


def _result_type(
    x: Any, group_sizes: Any, first_group: Any, *leaves: Any, tree: Any, transposed: bool
) -> Any:
    _, out_width, in_width = shape_of(tree.unflatten(leaves))
    return x.update(shape=(x.shape[0], in_width if transposed else out_width), weak_type=False)


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[3:]):
        raise JaxfillError(
            "Routed experts have gradients for their inputs only. "
            "Leave their weights out of the derivative, or wrap them in jax.lax.stop_gradient."
        )
    tangent = ad.instantiate_zeros(tangents[0])
    return _grouped_p.bind(*primals, **params), _grouped_p.bind(tangent, *primals[1:], **params)


def _transpose(cotangent: Any, x: Any, *operands: Any, tree: Any, transposed: bool) -> list[Any]:
    pulled = _grouped_p.bind(ad.instantiate_zeros(cotangent), *operands, tree=tree, transposed=not transposed)
    return [pulled, *(None for _ in operands)]


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    bind = functools.partial(_grouped_p.bind, **params)
    if all(axis is None for axis in axes[1:]):
        # With shared routing a batch is only more rows in each group, so each expert is still read once.
        x, group_sizes, *rest = operands
        x = jnp.moveaxis(x, axes[0], 1)
        rows, batch, width = x.shape
        return bind(x.reshape(rows * batch, width), group_sizes * batch, *rest).reshape(rows, batch, -1), 1

    def bind_one(index: jax.Array) -> jax.Array:
        pairs = zip(operands, axes, strict=True)
        return bind(
            *(a if axis is None else lax.dynamic_index_in_dim(a, index, axis, False) for a, axis in pairs)
        )

    batch = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    return lax.map(bind_one, jnp.arange(batch)), 0


_grouped_p = Primitive("grouped_matmul")
_grouped_p.def_impl(jax.jit(_grouped_p.bind, static_argnames=("tree", "transposed")))
_grouped_p.def_abstract_eval(_result_type)
for _platform in (None, "cpu", "cuda"):
    _lowering = mlir.lower_fun(functools.partial(_compute, platform=_platform), multiple_results=False)
    mlir.register_lowering(_grouped_p, _lowering, platform=_platform)
ad.primitive_jvps[_grouped_p] = _jvp
ad.primitive_transposes[_grouped_p] = _transpose
batching.primitive_batchers[_grouped_p] = _batch
