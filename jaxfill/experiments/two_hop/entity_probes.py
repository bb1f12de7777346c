"""Directions for entities that use no lens. They come from residuals at the end of neutral carrier phrases."""

import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxfill.experiments import journal
from jaxfill.experiments.experiment import Context
from jaxfill.experiments.protocol import Protocol
from jaxfill.models.batching import residuals_at
from jaxfill.progress import progress_bar

MASS_MEAN_CARRIERS = 12
HELD_OUT_CARRIERS = 4
CHECKED_LAYERS = 5  # Evenly spaced. Each takes a second fit.
STEPS, LEARNING_RATE, WEIGHT_DECAY = 300, 0.05, 1e-3
_STD_FLOOR = 1e-6

Residuals = Float[np.ndarray, "layer carrier entity embed"]
OneLayer = Float[np.ndarray, "carrier entity embed"]
Vectors = Float[np.ndarray, "layer entity embed"]
_Fits = tuple[
    list[np.ndarray], dict[int, np.ndarray]
]  # On all carriers and, by index, without the last ones.

# Both protocols train the same probes, so a study's second takes those of its first.
_latest: dict[tuple, list[np.ndarray]] = {}


def entity_residuals(context: Context, entities: Sequence[str], carriers: Sequence[str]) -> Residuals:
    """At each entity's last token."""
    prompts = [context.encode(f"{carrier} {entity}") for carrier in carriers for entity in entities]
    residuals = residuals_at(context.model, prompts, [-1] * len(prompts))[list(context.layers)]
    return residuals.reshape(len(context.layers), len(carriers), len(entities), -1)


def mass_mean(residuals: Residuals) -> Vectors:
    """Each entity's mean over the first carriers, less the mean over entities."""
    means = residuals[:, :MASS_MEAN_CARRIERS].mean(1)
    return _unit(means - means.mean(1, keepdims=True))


def trained(residuals: Residuals, protocol: Protocol) -> tuple[Vectors, dict[int, float]]:
    """The class rows of a logistic probe for each layer and, by index, some layers' accuracy on unseen carriers."""
    weights, without_last = _fit_all(residuals)
    if protocol.probes_in_residual_basis:
        weights = [rows / _scale(layer) for rows, layer in zip(weights, residuals, strict=True)]
    accuracies = {at: _held_out_accuracy(rows, residuals[at], protocol) for at, rows in without_last.items()}
    return _unit(np.stack(weights)), accuracies


def _fit_all(residuals: Residuals) -> _Fits:
    checked = np.unique(np.linspace(0, len(residuals) - 1, CHECKED_LAYERS).round().astype(int)).tolist()
    features = [*residuals, *(residuals[at, :-HELD_OUT_CARRIERS] for at in checked)]
    # Kept like trials, since these fits take most of the experiment's time.
    stage = journal.stage("Training probes", len(features), residuals.shape)
    key = hashlib.sha256(np.ascontiguousarray(residuals).data).digest(), residuals.shape
    stage.add(dict(enumerate(_latest.get(key, []))))
    with progress_bar("Training probes", len(features), "probe", initial=len(stage.done)) as bar:
        for index, each in enumerate(features):
            if index not in stage.done:
                stage.add({index: np.asarray(_fit(_standardised(each, each)))})
                bar.update(1)
    _latest.clear()
    fits = _latest[key] = [stage.done[index] for index in range(len(features))]
    return fits[: len(residuals)], dict(zip(checked, fits[len(residuals) :], strict=True))


def _held_out_accuracy(weights: np.ndarray, layer: OneLayer, protocol: Protocol) -> float:
    seen, unseen = layer[:-HELD_OUT_CARRIERS], layer[-HELD_OUT_CARRIERS:]
    features = _standardised(unseen, seen if protocol.probes_in_residual_basis else unseen)
    return float(np.mean((features @ weights.T).argmax(-1) == np.arange(len(weights))))


def _standardised(values: OneLayer, like: OneLayer) -> OneLayer:
    return (values - like.mean((0, 1))) / _scale(like)


def _scale(values: OneLayer) -> Float[np.ndarray, " embed"]:
    return values.std((0, 1), ddof=1) + _STD_FLOOR


@jax.jit
def _fit(features: Float[Array, "carrier entity embed"]) -> Float[Array, "entity embed"]:
    """Multinomial, with no bias, from zero and on the whole batch, so it draws nothing."""
    carriers, entities, embed = features.shape
    flat, labels = features.reshape(-1, embed), jnp.tile(jnp.arange(entities), carriers)
    optimiser = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def loss(weights: Array) -> Array:
        logits = jnp.matmul(flat, weights, precision="highest")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(_: int, carried: tuple) -> tuple:
        weights, state = carried
        updates, state = optimiser.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    start = jnp.zeros((embed, entities), jnp.float32)
    return jax.lax.fori_loop(0, STEPS, step, (start, optimiser.init(start)))[0].T


def _unit(vectors: Vectors) -> Vectors:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
