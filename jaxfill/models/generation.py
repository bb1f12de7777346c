"""The decoding loop. With resident weights it is one program that never returns to the host."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxfill.models.cache import Cache, Entries
from jaxfill.models.decoder import Decoder, Pass, begin, compiled
from jaxfill.models.edit_map import PlacedEdit
from jaxfill.models.layers import Frame


@dataclass(frozen=True)
class Generation:
    tokens: list[list[int]]  # Per row, up to and including a stop token.
    cache: Cache  # Holds every generated token, so the next stage continues from it.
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


@compiled
def decode(
    decoder: Decoder, start: Progress, steps: Array, sampler: Sampler, edits: tuple[PlacedEdit, ...]
) -> Progress:
    def unfinished(progress: Progress) -> Array:
        return (progress.step < steps) & progress.running.any()

    def step(progress: Progress) -> Progress:
        token, finite = _choose(decoder.ends, progress.last_residual, progress.lengths, sampler)
        running = progress.running
        the_pass = Pass(Frame(progress.lengths[:, None], running[:, None], decoder.mesh), edits, None)
        state = begin(decoder.ends, token[:, None], the_pass, None, None).replace(cache=progress.cache)
        state = decoder.layers.run(state, the_pass)
        assert state.cache is not None
        return Progress(
            progress.step + 1,
            progress.tokens.at[:, progress.step].set(token),
            progress.lengths + running,
            running & ~sampler.stop[token],
            progress.finite & finite,
            jnp.where(running[:, None], state.hidden[:, 0], progress.last_residual),
            state.cache,
        )

    if decoder.layers.resident:
        return jax.lax.while_loop(unfinished, step, start)
    progress = jax.tree.map(jnp.asarray, start)
    sampler = jax.tree.map(jnp.asarray, sampler)
    while unfinished(progress):
        progress = step(progress)
    return progress


@jax.jit
def _choose(decoder: Decoder, residual: Array, positions: Array, sampler: Sampler) -> tuple[Array, Array]:
    logits = decoder.unembedding(residual)
    return sampler(logits, positions), jnp.isfinite(logits).all()
