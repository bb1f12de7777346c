"""The decoding loop. With fused layers it is one program that never returns to the host."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxfill.models.block import Hidden
from jaxfill.models.cache import Cache, Entries
from jaxfill.models.decoder import Decoder, Pass, State, begin, compiled
from jaxfill.models.edit_map import PlacedEdit
from jaxfill.models.layers import Frame


@dataclass(frozen=True)
class Generation:
    tokens: list[list[int]]  # Per row, up to and including a stop token.
    cache: Cache  # Holds every generated token, so the next stage continues from it. None with `cache=False`.
    decode: Callable[[list[int]], str]

    @property
    def texts(self) -> list[str]:
        return [self.decode(row) for row in self.tokens]


class Sampler(struct.PyTreeNode):
    temperature: Float[Array, ""]
    streams: UInt32[Array, "batch 2"]  # Each row's seed and stream number.
    stop: Bool[Array, " vocab"]

    def __call__(self, logits: Float[Array, "batch vocab"], positions: Int[Array, " batch"]) -> Array:
        def draw(logits: Array, stream: Array, position: Array) -> Array:
            # Keyed by position, so that generating in stages draws what one long stage would.
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(stream[0]), stream[1]), position)
            return jax.random.categorical(key, logits / self.temperature)

        return jax.lax.cond(
            self.temperature > 0,
            lambda: jax.vmap(draw)(logits, self.streams, positions),
            lambda: logits.argmax(-1),
        )


class Progress(struct.PyTreeNode):
    step: Int[Array, ""]
    tokens: Int[Array, "batch step"]
    lengths: Int[Array, " batch"]
    running: Bool[Array, " batch"]
    finite: Bool[Array, ""]
    last_residual: Float[Array, "batch embed"]
    cache: Entries


@functools.partial(compiled, static_argnames="keep_cache")
def decode(
    decoder: Decoder,
    start: Progress,
    steps: Array,
    sampler: Sampler,
    edits: tuple[PlacedEdit, ...],
    keep_cache: bool,
) -> Progress:
    """Without `keep_cache`, the last token need not go through the layers."""

    def unfinished(progress: Progress) -> Array:
        return _is_unfinished(progress.replace(cache=None), steps, keep_cache)

    def step(progress: Progress) -> Progress:
        chosen, frame, hidden = _choose(decoder.ends, progress.replace(cache=None), sampler)
        state = decoder.layers.run(State(hidden, progress.cache, {}), Pass(frame, edits, None))
        return chosen.replace(
            last_residual=_last(frame, state.hidden, chosen.last_residual), cache=state.cache
        )

    if decoder.layers.fused:
        progress = jax.lax.while_loop(unfinished, step, start)
    else:
        # Placed as a step leaves them, so that the first step compiles no program of its own.
        progress, sampler, edits = _placed((start.replace(cache=None), sampler, edits), decoder.mesh)
        progress = progress.replace(cache=start.cache)
        while unfinished(progress):
            progress = step(progress)
    return progress if keep_cache else _choose(decoder.ends, progress.replace(cache=None), sampler)[0]


def _placed(tree: Any, mesh: Mesh) -> Any:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


@functools.partial(jax.jit, static_argnames="keep_cache")
def _is_unfinished(progress: Progress, steps: Array, keep_cache: bool) -> Array:
    return (progress.step + (not keep_cache) < steps) & progress.running.any()


@jax.jit
def _choose(decoder: Decoder, progress: Progress, sampler: Sampler) -> tuple[Progress, Frame, Hidden]:
    """Adds each running row's next token. Also returns its place and its embedding."""
    logits, running = decoder.unembedding(progress.last_residual), progress.running
    token = sampler(logits, progress.lengths)
    frame = Frame(progress.lengths[:, None], running[:, None], decoder.mesh)
    chosen = progress.replace(
        step=progress.step + 1,
        tokens=progress.tokens.at[:, progress.step].set(token),
        lengths=progress.lengths + running,
        running=running & ~sampler.stop[token],
        finite=progress.finite & jnp.isfinite(logits).all(),
    )
    return chosen, frame, begin(decoder, token[:, None], Pass(frame, (), None), None, None).hidden


@jax.jit
def _last(frame: Frame, hidden: Hidden, earlier: Array) -> Array:
    return jnp.where(frame.valid, hidden[:, 0], earlier)
