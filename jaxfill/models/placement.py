"""Putting weights on the mesh: how each is split, which dtype it takes, and how layers are stacked."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfill import quant
from jaxfill.errors import JaxfillError
from jaxfill.models.block import Block
from jaxfill.models.decoder import Decoder, Layers, ResidentLayers
from jaxfill.models.host import Deferred, HostModel, copied, stacked
from jaxfill.models.host_memory import keep_freed_pages
from jaxfill.models.layers import Embedding, Linear, Unembedding
from jaxfill.models.mesh import MeshShape, dividing_axes, on_cpu
from jaxfill.models.moe import Experts
from jaxfill.models.stepwise import StepwiseLayers


def _map_weights(linear: Callable, experts: Callable, other: Callable, tree: Any) -> Any:
    def visit(part: Any) -> Any:
        if isinstance(part, Linear):
            return part.replace(weight=linear(part), bias=None if part.bias is None else other(part.bias))
        return experts(part) if isinstance(part, Experts) else other(part)

    return jax.tree.map(visit, tree, is_leaf=lambda part: isinstance(part, Linear | Experts))


def partition_specs(tree: Any, mesh_shape: MeshShape) -> Any:
    """How stacks of blocks, or the two ends, are split. What cannot be split evenly is copied."""

    def linear(module: Linear) -> Any:
        shape = quant.shape_of(module.weight)
        spec: list[Any] = [None] * len(shape)
        if module.split:
            axis = -2 if module.split == "out" else -1
            granules, rest = divmod(shape[axis], quant.granule(module.weight)[axis])
            spec[axis] = () if rest else dividing_axes(granules, mesh_shape)
        return quant.partition_specs(module.weight, PartitionSpec(*spec))

    def experts(module: Experts) -> Experts:
        if (count := quant.shape_of(module.down)[1]) % mesh_shape["expert"]:
            raise JaxfillError(
                f"The mesh has expert={mesh_shape['expert']}, which does not divide {count} experts."
            )
        return module.partition_specs(mesh_shape)

    return _map_weights(linear, experts, lambda _: PartitionSpec(), tree)


def prepare(tree: Any, dtype: Any, kernel: bool = False) -> Any:
    """Matrices take `dtype`, or stay packed. Gains, biases and routers are small and stay in float32."""

    def matrix(weight: Any) -> Any:
        return weight.astype(dtype) if hasattr(weight, "dtype") else weight

    def experts(module: Experts) -> Experts:
        names = ("gate", "up", "down")
        return module.replace(
            **{name: quant.for_device(matrix(getattr(module, name)), kernel=kernel) for name in names}
        )

    def other(array: jax.Array) -> jax.Array:
        return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array

    return _map_weights(lambda module: matrix(module.weight), experts, other, tree)


def shapes_of(tree: Any, depth: int | None = None) -> Any:
    """Shapes in place of arrays, with a leading layer axis of size `depth` if it is given."""
    leading = () if depth is None else (depth,)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leading, *leaf.shape), leaf.dtype), tree)


def table_dtype(host: HostModel, dtype: Any) -> Any:
    """An untied embedding is only ever looked up, so widening it would waste memory."""
    stored = host.embedding.tokens.weight.dtype  # type: ignore[union-attr]
    return stored if not host.config.tied and np.dtype(stored).itemsize < np.dtype(dtype).itemsize else dtype


def bytes_each(tree: Any, dtype: Any, mesh_shape: MeshShape) -> int:
    """What each device would hold of one block, or of an end, that is still on the host."""
    stack = prepare(_as_stack(tree), dtype)

    def held(leaf: Any, spec: PartitionSpec) -> int:
        parts = math.prod(mesh_shape[axis] for axis in jax.tree.leaves(tuple(spec)))
        return math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize // parts

    return sum(jax.tree.leaves(jax.tree.map(held, stack, partition_specs(stack, mesh_shape))))


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    dtype: Any
    kernel: bool = False  # Whether int4 experts take the fused kernel's layout.

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda spec: NamedSharding(self.mesh, spec), partition_specs(tree, self.mesh.shape)
        )

    def abstract(self, shapes: Any) -> Any:
        """What `put` would return, as shapes with shardings."""
        prepared = jax.eval_shape(lambda tree: prepare(tree, self.dtype, self.kernel), shapes)
        return jax.tree.map(
            lambda shape, sharding: shape.update(sharding=sharding), prepared, self.shardings(prepared)
        )

    def put(self, tree: Any) -> Any:
        deferred = jax.tree.map(lambda leaf: Deferred(leaf.shape, leaf.dtype, leaf.__getitem__), tree)
        return self._read(jax.tree.map(copied, prepare(deferred, self.dtype)))

    def put_layer(self, part: Any) -> Any:
        """A block, or its experts, as a stack of one. Converting weight by weight never holds it twice."""
        stack = prepare(_as_stack(part), self.dtype)

        def put(weight: Any, shardings: Any) -> Any:
            placed = jax.tree.map(_read_slices, weight, shardings)
            routed = len(quant.shape_of(weight)) == 4
            return jax.block_until_ready(_for_kernel(placed)) if self.kernel and routed else placed

        return jax.tree.map(
            put, stack, self.shardings(stack), is_leaf=lambda part: isinstance(part, quant.Int4)
        )

    def put_layers(self, host: HostModel, done: Callable[[], Any]) -> ResidentLayers:
        """All of them, in the form that runs fastest on this mesh. Calls `done` after each."""
        if self.mesh.size > 1 or not on_cpu(self.mesh):
            return ResidentLayers(tuple(self.put_stack(run, done) for run in host.runs))
        keep_freed_pages()
        stacks = []
        for block in host.blocks:
            stacks.append(self._read(jax.tree.map(copied, prepare(_as_stack(block), self.dtype))))
            done()
        return StepwiseLayers(tuple(stacks))

    def put_stack(self, blocks: list[Block], done: Callable[[], Any]) -> Block:
        """Fills the stack in place a layer at a time, so that loading needs one layer of spare memory."""
        shapes = self.abstract(shapes_of(blocks[0], len(blocks)))
        stack = jax.jit(lambda: jax.tree.map(jnp.zeros_like, shapes), out_shardings=self.shardings(shapes))()
        for index, block in enumerate(blocks):
            layer = self._read(_as_stack(block))
            stack = _fill(jax.block_until_ready(stack), layer, index, self)
            done()
        return stack

    def put_ends(self, host: HostModel) -> tuple[Embedding, Unembedding]:
        embedding = Placement(self.mesh, table_dtype(host, self.dtype)).put(host.embedding)
        if host.config.tied:
            return embedding, self.put(host.unembedding.replace(head=None)).replace(head=embedding.tokens)
        return embedding, self.put(host.unembedding)

    def decoder(self, host: HostModel, layers: Layers) -> Decoder:
        embedding, unembedding = self.put_ends(host)
        return Decoder(embedding, layers, unembedding, host.config, self.mesh, self.dtype)

    def abstract_decoder(self, host: HostModel) -> Decoder:
        """A resident decoder with no weights allocated, to compile against."""
        stacks = tuple(self.abstract(shapes_of(run[0], len(run))) for run in host.runs)
        embedding = Placement(self.mesh, table_dtype(host, self.dtype)).abstract(shapes_of(host.embedding))
        unembedding = self.abstract(shapes_of(host.unembedding))
        return Decoder(embedding, ResidentLayers(stacks), unembedding, host.config, self.mesh, self.dtype)

    def _read(self, tree: Any) -> Any:
        return jax.tree.map(_read_slices, tree, self.shardings(tree))


def _read_slices(leaf: Any, sharding: NamedSharding) -> jax.Array:
    """Reads only the slices that this process's devices hold, each once however many hold it."""
    slices: dict[str, np.ndarray] = {}

    def read(index: Any) -> np.ndarray:
        if (key := repr(index)) not in slices:
            slices[key] = np.asarray(leaf[index])
        return slices[key]

    return jax.make_array_from_callback(leaf.shape, sharding, read)


def _as_stack(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: stacked([leaf]), tree)


_for_kernel = jax.jit(functools.partial(quant.for_device, kernel=True))


@functools.partial(jax.jit, static_argnames="placement")
def _prepare_in_place(tree: Any, placement: Placement) -> Any:
    prepared = prepare(tree, placement.dtype, placement.kernel)
    return jax.lax.with_sharding_constraint(prepared, placement.shardings(prepared))


@functools.partial(jax.jit, static_argnames="placement", donate_argnames="stack")
def _fill(stack: Block, layer: Block, index: int, placement: Placement) -> Block:
    def insert(whole: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(whole, part, index, 0)

    filled = jax.tree.map(insert, stack, _prepare_in_place(layer, placement))
    return jax.lax.with_sharding_constraint(filled, placement.shardings(filled))
