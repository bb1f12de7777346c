"""Training translators: affine maps of one layer's residual, whose readout should equal the model's own.

A step costs two products with the unembedding, for each token and layer. The model itself is not run.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxfill.models.layers import Unembedding, einsum
from jaxfill.models.mesh import constrain, free_memory_each
from jaxfill.models.model import Model

_WARMUP_SHARE = 0.1
_SMALLEST_SPREAD = 1e-2  # Of a typical entry, so that a nearly constant feature is not blown up.
_LAYERS_A_STEP = 6  # Their tokens share one reading of the unembedding.
_COPIES_OF_LOGITS = 4
_ADAM = optax.scale_by_adam()

Residuals = Float[np.ndarray, "token embed"]


class Translator(NamedTuple):
    """`h + size * (matrix @ ((h - mean) / spread) + bias)`, which starts as the identity.

    Residuals differ in scale a hundredfold between layers and features. In these units one learning rate suits all.
    """

    trained: tuple[Any, Any]  # The matrix and the bias.
    mean: Any
    spread: Any
    size: Any

    @classmethod
    def identity(cls, residuals: Residuals) -> "Translator":
        residuals, embed = np.asarray(residuals, np.float32), residuals.shape[1]
        size = np.median(np.sqrt(np.square(residuals).mean(1)))
        spread = np.maximum(residuals.std(0), _SMALLEST_SPREAD * size) * np.float32(embed**0.5)
        zeros = np.zeros((embed, embed), np.float32), np.zeros(embed, np.float32)
        return cls(zeros, residuals.mean(0), spread, size)

    def __call__(self, residuals: Array) -> Array:
        matrix, bias = self.trained
        change = einsum("ti,oi->to", (residuals - self.mean) / self.spread, matrix) + bias
        return residuals + self.size * change

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The same map as `A h + b`."""
        (matrix, bias), mean, spread, size = jax.device_get(self)
        change = size * matrix / spread
        return np.eye(len(mean), dtype=np.float32) + change, size * bias - change @ mean


State = tuple[Translator, Any]  # With Adam's moments.


def train(
    model: Model,
    sources: Sequence[Residuals],
    final: Residuals,
    batches: Int[np.ndarray, "step token"],
    learning_rate: float,
    advance: Callable[[int], Any],
) -> list[Translator]:
    """One translator for each source. They share only the target distribution, which is computed once a step."""
    unembedding, everywhere = model.decoder.unembedding, NamedSharding(model.mesh, PartitionSpec())
    translators = [Translator.identity(source) for source in sources]
    states = [jax.device_put((each, _ADAM.init(each.trained)), everywhere) for each in translators]
    warmup = max(round(_WARMUP_SHARE * len(batches)), 1)
    rates = np.interp(np.arange(len(batches)), [-1, warmup - 1, len(batches)], [0, learning_rate, 0])
    held = _COPIES_OF_LOGITS * 4 * batches.shape[1] * model.config.vocab
    together = int(np.clip(free_memory_each(model.mesh) // 2 // held, 1, _LAYERS_A_STEP))
    for batch, rate in zip(batches, rates.astype(np.float32), strict=True):
        target = _log_probabilities(unembedding, final[batch])
        for start in range(0, len(sources), together):
            some = slice(start, start + together)
            residuals = [source[batch] for source in sources[some]]
            states[some] = jax.block_until_ready(
                _step(states[some], unembedding, residuals, target, rate, mesh=model.mesh)
            )
        advance(len(sources))
    return [translator for translator, _ in states]


def mean_divergences(model: Model, vectors: Sequence[Residuals], final: Residuals, batch: int) -> list[float]:
    """For each array of `vectors`, the mean KL in nats from the model's distribution to its readout."""
    unembedding, totals = model.decoder.unembedding, np.zeros(len(vectors))
    for start in range(0, len(final), batch):
        rows = np.arange(start, start + batch) % len(final)
        target = _log_probabilities(unembedding, final[rows])
        for index, each in enumerate(vectors):
            divergences = _divergences(unembedding, each[rows], target, mesh=model.mesh)
            totals[index] += np.asarray(divergences)[: len(final) - start].sum()
    return (totals / len(final)).tolist()


@jax.jit
def _log_probabilities(unembedding: Unembedding, residuals: Any) -> Array:
    return jax.nn.log_softmax(unembedding(residuals))


@functools.partial(jax.jit, static_argnames="mesh")
def _divergences(unembedding: Unembedding, vectors: Any, target: Array, mesh: Mesh) -> Array:
    read = _log_probabilities(unembedding, vectors)
    return constrain(optax.losses.kl_divergence_with_log_targets(read, target), mesh)


@functools.partial(jax.jit, static_argnames="mesh")
def _step(
    states: list[State], unembedding: Unembedding, residuals: list[Any], target: Array, rate: Any, mesh: Mesh
) -> list[State]:
    translators = [translator for translator, _ in states]

    def loss(trained: list[tuple[Array, Array]]) -> Array:
        parts = zip(translators, trained, residuals, strict=True)
        translated = [each._replace(trained=own)(rows.astype(jnp.float32)) for each, own, rows in parts]
        logits = unembedding(jnp.stack(translated))
        # The KL, less the target's entropy, which has no gradient.
        return (jax.nn.logsumexp(logits, -1) - (jnp.exp(target) * logits).sum(-1)).mean(1).sum()

    def update(state: State, gradient: Any) -> State:
        translator, (directions, moments) = state[0], _ADAM.update(gradient, state[1])
        trained = optax.apply_updates(translator.trained, jax.tree.map(lambda step: -rate * step, directions))
        return translator._replace(trained=trained), moments

    updated = list(map(update, states, jax.grad(loss)([each.trained for each in translators])))
    return jax.tree.map(lambda leaf: constrain(leaf, mesh), updated)
