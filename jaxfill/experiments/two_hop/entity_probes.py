"""Directions for entities that use no lens. They come from residuals at the end of neutral carrier phrases."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxfill.experiments.experiment import Context
from jaxfill.experiments.protocol import Protocol
from jaxfill.models.batching import residuals_at
from jaxfill.progress import progress_bar

MASS_MEAN_CARRIERS = 12
HELD_OUT_CARRIERS = 4
STEPS, LEARNING_RATE, WEIGHT_DECAY = 300, 0.05, 1e-3
_STD_FLOOR = 1e-6

Residuals = Float[np.ndarray, "layer carrier entity embed"]
OneLayer = Float[np.ndarray, "carrier entity embed"]
Vectors = Float[np.ndarray, "layer entity embed"]


def entity_residuals(context: Context, entities: Sequence[str], carriers: Sequence[str]) -> Residuals:
    """At each entity's last token."""
    prompts = [context.encode(f"{carrier} {entity}") for carrier in carriers for entity in entities]
    residuals = residuals_at(context.model, prompts, [-1] * len(prompts))[list(context.layers)]
    return residuals.reshape(len(context.layers), len(carriers), len(entities), -1)


def mass_mean(residuals: Residuals) -> Vectors:
    """Each entity's mean over the first carriers, less the mean over entities."""
    means = residuals[:, :MASS_MEAN_CARRIERS].mean(1)
    return _unit(means - means.mean(1, keepdims=True))


def trained(residuals: Residuals, protocol: Protocol) -> tuple[Vectors, list[float]]:
    """The class rows of a logistic probe for each layer, and the accuracy of a second on carriers it never saw."""
    rows, accuracies = [], []
    with progress_bar("Training probes", len(residuals), "layer") as bar:
        for layer in residuals:
            weights = np.asarray(_fit(_standardised(layer, layer)))
            rows.append(weights / _scale(layer) if protocol.probes_in_residual_basis else weights)
            accuracies.append(_held_out_accuracy(layer, protocol))
            bar.update(1)
    return _unit(np.stack(rows)), accuracies


def _held_out_accuracy(layer: OneLayer, protocol: Protocol) -> float:
    seen, unseen = layer[:-HELD_OUT_CARRIERS], layer[-HELD_OUT_CARRIERS:]
    weights = np.asarray(_fit(_standardised(seen, seen)))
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
