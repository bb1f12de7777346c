"""Pulling every row of a Jacobian back through one block.

`G[row, position]` is the gradient of one output coordinate, summed over target positions, with respect to the
residual at one position. Two exact savings halve the cost of backpropagating all `d` rows:

1. Gradients flow only to earlier positions, so those before `skip_first` need none.
2. An MLP acts on one position at a time, with the Jacobian `W_down (diag(a) W_gate + diag(b) W_up)`. Forming
   and applying that costs `d^2 (f + d)` multiply-adds a position, where backpropagation costs `3 d^2 f`.

The MLP step is chunked by position, so that each Jacobian is formed once, and the attention step by row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxfill import quant
from jaxfill.lens.attention_pullback import attention_pullback
from jaxfill.models.block import Block, Hidden
from jaxfill.models.layers import Frame, Linear, Norm, einsum
from jaxfill.models.mesh import MODEL_AXES, constrain, on_cpu
from jaxfill.models.mlp import Mlp, activate
from jaxfill.models.moe import Moe, Shard

# Rows are cut into chunks, and each chunk's rows are spread over the devices that share the weights.
Gradients = Float[Array, "chunk row batch position embed"]


class Trace(struct.PyTreeNode):
    """What the forward pass leaves for one block's pullback, at all positions."""

    inputs: Hidden
    mlp_inputs: Hidden
    experts: Int[Array, "batch seq choice"] | None  # Choosing again could break a near-tie otherwise.


def pull_back(block: Block, trace: Trace, gradients: Gradients, position_chunk: int, mesh: Mesh) -> Gradients:
    """From the block's output to its input. `gradients` covers the last positions of the trace."""
    block = _dequantized(block, gradients.dtype)
    skipped = trace.inputs.shape[1] - gradients.shape[3]
    live = jax.tree.map(lambda array: array[:, skipped:], trace)
    attention = attention_pullback(block, trace.inputs, skipped)
    through_mlp = _mlp_pullback(block, live, position_chunk, mesh)

    def through_attention(chunk: Gradients, index: Array) -> Gradients:
        # In a parallel block, both branches see the gradient as it came in.
        return attention(quant.pick(gradients, index) if block.parallel else chunk[0])[None]

    total = _add_by_chunk(through_mlp, gradients, position_chunk, 3, mesh)
    return _add_by_chunk(through_attention, total, 1, 0, mesh)


def _add_by_chunk(
    branch: Callable[[Gradients, Array], Gradients], gradients: Gradients, size: int, axis: int, mesh: Mesh
) -> Gradients:
    """Adds `branch(chunk, start)` to each chunk along `axis`, in place."""
    dtype = gradients.dtype
    # A CPU would widen all of a bfloat16 array for every chunk, so there the loop carries its bits.
    carried = jnp.uint16 if on_cpu(mesh) and dtype == jnp.bfloat16 else dtype

    def step(index: Array, total: Gradients) -> Gradients:
        start = index * size
        before = _row_major(jax.lax.dynamic_slice_in_dim(total, start, size, axis), mesh).view(dtype)
        after = _row_major(before + branch(before, start), mesh).view(carried)
        return split_rows(jax.lax.dynamic_update_slice_in_dim(total, after, start, axis), mesh)

    return jax.lax.fori_loop(0, gradients.shape[axis] // size, step, gradients.view(carried)).view(dtype)


def sum_positions(gradients: Gradients, mesh: Mesh) -> Float[Array, "chunk row batch embed"]:
    def chunk_sum(index: Array) -> Array:
        return _row_major(quant.pick(gradients, index), mesh).sum(2, dtype=jnp.float32)

    return jax.lax.map(chunk_sum, jnp.arange(len(gradients)))


def _row_major(chunk: Array, mesh: Mesh) -> Array:
    """Or XLA on a GPU keeps a second, transposed copy of all the gradients to suit the work on one chunk."""
    return chunk if on_cpu(mesh) else with_layout_constraint(chunk, Layout(tuple(range(chunk.ndim))))


def split_rows(gradients: Gradients, mesh: Mesh) -> Gradients:
    return constrain(gradients, mesh, None, MODEL_AXES, "data")


def _mlp_pullback(block: Block, trace: Trace, size: int, mesh: Mesh) -> Callable[[Array, Array], Array]:
    mlp, x = block.mlp, block.mlp_norm(trace.mlp_inputs)
    dense = mlp.shared if isinstance(mlp, Moe) else mlp
    slopes = None if dense is None else _slopes(dense.activation, [linear(x) for linear in dense.inputs])
    output = None
    if block.mlp_output_norm is not None:
        frame = Frame(jnp.zeros(x.shape[:2], int), jnp.ones(x.shape[:2], bool), mesh)
        output = mlp(x, frame)[0] if isinstance(mlp, Moe) else mlp(x)

    def pull(gradients: Gradients, start: Array) -> Gradients:
        def cut(tree: Any) -> Any:
            return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size, axis=1), tree)

        terms = [] if dense is None else [_dense_jacobian(dense, cut(slopes))]
        if isinstance(mlp, Moe):
            terms.append(_routed_jacobian(mlp, cut(x), cut(trace.experts), mesh))
        jacobian = constrain(functools.reduce(jnp.add, terms).astype(x.dtype), mesh, "data")
        gradients = _through_norm(block.mlp_output_norm, cut(output), gradients)
        gradients = einsum("crbpo,bpoi->bpcri", gradients, jacobian).astype(x.dtype).transpose(2, 3, 0, 1, 4)
        return _through_norm(block.mlp_norm, cut(trace.mlp_inputs), gradients)

    return pull


def _through_norm(norm: Norm | None, at: Hidden | None, gradients: Gradients) -> Gradients:
    return gradients if norm is None else jax.vmap(jax.vmap(jax.vjp(norm, at)[1]))(gradients)[0]


def _slopes(activation: str, preactivations: Sequence[Array]) -> list[Array]:
    """Each neuron's derivative with respect to each of its pre-activations."""
    floats = [each.astype(jnp.float32) for each in preactivations]
    return jax.grad(lambda inputs: activate(activation, *inputs).sum())(floats)


def _neuron_gradients(
    slopes: Sequence[Array], weights: Sequence[Array]
) -> Float[Array, "*lead neuron embed"]:
    return functools.reduce(
        jnp.add, (slope[..., None] * weight for slope, weight in zip(slopes, weights, strict=True))
    )


def _dense_jacobian(mlp: Mlp, slopes: Sequence[Array]) -> Float[Array, "batch position embed embed"]:
    down: Any = mlp.down.weight
    neurons = _neuron_gradients(slopes, [linear.weight for linear in mlp.inputs])  # type: ignore[misc]
    # In this order of axes the largest operand is used as it is built. Otherwise XLA transposes it.
    return jnp.moveaxis(einsum("of,fbpi->obpi", down, jnp.moveaxis(neurons, 2, 0).astype(down.dtype)), 0, 2)


def _routed_jacobian(
    moe: Moe, x: Hidden, chosen: Array, mesh: Mesh
) -> Float[Array, "batch position embed embed"]:
    """Sums `weight * d expert + expert * d weight` over each position's experts."""

    def weigh(token: Array, choice: Array) -> tuple[Array, Array]:
        weights = moe.router.weigh(moe.router.scores(token), choice)
        return weights, weights

    def serve(shard: Shard, tokens: Array, weights: Array, weight_gradients: Array) -> Array:
        preactivations = [each.astype(jnp.float32) for each in shard.preactivations(tokens)]
        slopes, outputs = (
            _slopes(shard.activation, preactivations),
            activate(shard.activation, *preactivations),
        )
        places = jnp.argsort(shard.order).reshape(weights.shape)
        choices = jnp.argsort(places)  # Each token's, with those that fall to this device first.

        def of_token(token: Array) -> Array:
            # A sum that is carried, and not scattered, lets a GPU add in the matmul itself.
            def add_expert(index: Array, total: Array) -> Array:
                choice = choices[token, index]
                place, weight = places[token, choice], weights[token, choice]
                *inputs, down = (quant.dequantize(each, x.dtype) for each in shard.expert(shard.slots[place]))
                neurons = _neuron_gradients(
                    [*(weight * slope[place] for slope in slopes), outputs[place]],
                    [*inputs, weight_gradients[token, choice]],
                )
                return total + einsum("of,fi->oi", down, neurons.astype(x.dtype))

            zeros = jnp.zeros((tokens.shape[1],) * 2, jnp.float32)
            return jax.lax.fori_loop(0, (places[token] < shard.sizes.sum()).sum(), add_expert, zeros)

        return jax.lax.map(of_token, jnp.arange(len(tokens)))

    tokens, chosen = x.reshape(-1, x.shape[-1]), chosen.reshape(-1, chosen.shape[-1])
    weight_gradients, weights = jax.vmap(jax.jacrev(weigh, has_aux=True))(tokens.astype(jnp.float32), chosen)
    return moe.experts.sum_over_devices(serve, mesh, chosen, tokens, weights, weight_gradients).reshape(
        *x.shape, -1
    )


def _dequantized(block: Block, dtype: Any) -> Block:
    """Every chunk uses the dense weights, so they are unpacked once. Routed experts stay packed."""

    def unpack(part: Any) -> Any:
        return part.replace(weight=quant.dequantize(part.weight, dtype)) if isinstance(part, Linear) else part

    return jax.tree.map(unpack, block, is_leaf=lambda part: isinstance(part, Linear))
