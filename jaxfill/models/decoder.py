"""The forward pass as pure functions of arrays. `Model` prepares their inputs."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxfill.models.attention import entry_shapes
from jaxfill.models.block import Block, Hidden
from jaxfill.models.cache import Entries, LayerCache, resized
from jaxfill.models.config import ModelConfig
from jaxfill.models.edit_map import PlacedEdit
from jaxfill.models.layers import Embedding, Frame, Unembedding
from jaxfill.models.mesh import split_batch, split_cache
from jaxfill.models.moe import ABSENT


class Taps(struct.PyTreeNode):
    """What to keep from each layer. Only the names and counts are static."""

    names: tuple[str, ...] = struct.field(pytree_node=False)
    count: int = struct.field(pytree_node=False)
    slots: Int[Array, " layer"]  # Each layer's place among the `count` kept; `count` for none.
    index: Int[Array, "batch kept"]  # Into this pass's tokens; negative for padding.

    def select(self, value: Array, axis: int = 1) -> Array:
        shape = [1] * value.ndim
        shape[0], shape[axis] = self.index.shape
        index = self.index.reshape(shape)
        return jnp.where(
            index >= 0, jnp.take_along_axis(value, index, axis, mode="clip"), _blank(value.dtype)
        )


class Pass(struct.PyTreeNode):
    """What stays fixed while tokens go through the layers."""

    frame: Frame
    edits: tuple[PlacedEdit, ...]
    taps: Taps | None


class State(struct.PyTreeNode):
    hidden: Hidden
    cache: Entries | None
    tapped: dict[str, Array]


class Layers(Protocol):
    """Where the blocks' weights live: on the devices, or streamed to them."""

    resident: bool
    fused: bool  # Whether a whole pass, or all of decoding, is one program.
    passing_bytes: int  # What each device must keep free for weights on their way through.

    def run(self, state: State, the_pass: Pass) -> State: ...

    def walk(self, layers: Iterable[int]) -> Iterator[tuple[int, Block, int]]:
        """Yields each layer, a stack that holds it until the next is asked for, and its index there."""


class ResidentLayers(struct.PyTreeNode):
    stacks: tuple[Block, ...]
    resident = True
    fused = True
    passing_bytes = 0

    def run(self, state: State, the_pass: Pass) -> State:
        first = 0
        for stack in self.stacks:
            state, _ = run_stack(stack, first, state, the_pass)
            first += stack.depth
        return state

    def walk(self, layers: Iterable[int]) -> Iterator[tuple[int, Block, int]]:
        places = [(stack, index) for stack in self.stacks for index in range(stack.depth)]
        return ((layer, *places[layer]) for layer in layers)


class Decoder(struct.PyTreeNode):
    embedding: Embedding
    layers: Layers
    unembedding: Unembedding
    config: ModelConfig = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)

    @property
    def ends(self) -> "Decoder":
        """Without the blocks, so that it can enter `jit` even when they are streamed."""
        return self.replace(layers=ResidentLayers(()))


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Makes `function(decoder, ...)` one program or, for layers that are not fused, a Python driver."""
    jitted = jax.jit(function, **options)

    @functools.wraps(function)
    def call(decoder: Decoder, *args: Any, **kwargs: Any) -> Any:
        return (jitted if decoder.layers.fused else function)(decoder, *args, **kwargs)

    return call


@jax.jit
def run_stack(stack: Block, first: Array | int, state: State, the_pass: Pass) -> tuple[State, Array | None]:
    """Runs a stack whose first block is layer `first`. Also returns the experts that each block chose."""
    frame, taps = the_pass.frame, the_pass.taps

    def step(state: State, index: Array) -> tuple[State, Array | None]:
        layer = first + index
        cache = None if state.cache is None else LayerCache(state.cache, layer)
        hidden, seen, cache = stack.pick(index)(state.hidden, frame, cache)
        edited = unedited = hidden.astype(jnp.float32)
        for edit in the_pass.edits:
            edited += edit.delta(edited, layer, frame)
        seen["residuals"] = hidden = split_batch(edited.astype(hidden.dtype), frame.mesh)
        seen["edit_norms"] = jnp.linalg.norm(jax.lax.stop_gradient(edited - unedited), axis=-1)
        tapped = dict(state.tapped)
        for name in tapped.keys() & seen.keys():
            assert taps is not None
            kept = taps.select(seen[name], axis=2 if name == "attention" else 1)
            tapped[name] = tapped[name].at[taps.slots[layer]].set(kept, mode="drop")
        return State(hidden, None if cache is None else cache.entries, tapped), seen.get("experts")

    return jax.lax.scan(step, state, jnp.arange(stack.depth))


def run_stack_in_place(stack: Block, first: int, state: State, the_pass: Pass) -> State:
    """Takes over the state's cache and taps, which a separate call would otherwise copy whole."""
    return _run_donating(stack, first, state.hidden, state.replace(hidden=None), the_pass)


@functools.partial(jax.jit, donate_argnames="stores")
def _run_donating(stack: Block, first: int, hidden: Hidden, stores: State, the_pass: Pass) -> State:
    return run_stack(stack, first, stores.replace(hidden=hidden), the_pass)[0]


@functools.partial(compiled, static_argnames=("capacity", "logits"))
def forward(
    decoder: Decoder, ids: Array, the_pass: Pass, cache: Entries | None, capacity: int | None, logits: bool
) -> tuple[dict[str, Array], Entries | None, Array]:
    """Returns the taps, the cache grown to `capacity` (None: no cache), and each row's last residual."""
    start = begin(decoder.ends, ids, the_pass, cache, capacity)
    state = decoder.layers.run(start, the_pass)
    tapped, last = _finish(decoder.ends, start.hidden, state.hidden, the_pass, logits)
    return state.tapped | tapped, state.cache, last


@functools.partial(jax.jit, static_argnames="capacity")
def begin(decoder: Decoder, ids: Array, the_pass: Pass, cache: Entries | None, capacity: int | None) -> State:
    config, dtype, (batch, seq) = decoder.config, decoder.dtype, ids.shape
    hidden = split_batch(decoder.embedding(ids, the_pass.frame, dtype), decoder.mesh)
    if capacity is not None:
        shapes = entry_shapes(config.attention)
        empty = {name: jnp.zeros((config.layers, batch, 0, *shape), dtype) for name, shape in shapes.items()}
        cache = {
            name: split_cache(stored, decoder.mesh)
            for name, stored in resized(cache or empty, capacity).items()
        }
    if (taps := the_pass.taps) is None:
        return State(hidden, cache, {})

    kept, choices = taps.index.shape[1], config.moe.router.top_k if config.moe else 0
    layouts = {
        **dict.fromkeys(("residuals", "attention_outputs", "mlp_outputs"), ((kept, config.embed), dtype)),
        "attention": ((config.attention.heads, kept, capacity or seq), jnp.float32),
        "experts": ((kept, choices), jnp.int32),
        "expert_weights": ((kept, choices), jnp.float32),
        "edit_norms": ((kept,), jnp.float32),
    }
    tapped = {
        name: jnp.full((taps.count, batch, *shape), _blank(kind), kind)
        for name, (shape, kind) in layouts.items()
        if name in taps.names
    }
    return State(hidden, cache, tapped)


@functools.partial(jax.jit, static_argnames="logits")
def _finish(
    decoder: Decoder, first: Hidden, final: Hidden, the_pass: Pass, logits: bool
) -> tuple[dict, Array]:
    taps, tapped = the_pass.taps, {}
    assert taps is not None
    if "embeddings" in taps.names:
        tapped["embeddings"] = taps.select(first)
    if logits:
        # Blanking comes last, since a NaN that passed through the head would poison gradients.
        kept = jnp.take_along_axis(final, taps.index[..., None], 1, mode="clip")
        tapped["logits"] = jnp.where(taps.index[..., None] >= 0, decoder.unembedding(kept), jnp.nan)
    return tapped, final[jnp.arange(len(final)), the_pass.frame.valid.sum(1) - 1]


def _blank(dtype: Any) -> float:
    return jnp.nan if jnp.issubdtype(dtype, jnp.floating) else ABSENT
