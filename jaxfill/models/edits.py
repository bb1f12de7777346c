"""Edits to block outputs. Every one is the same map, so changing layers, positions or doses never recompiles:

    h' = h + strength * sum_r (target_r - h . read_r) * write_r

Arguments that all edits share:

- `layers`: the blocks whose outputs change. One list, or one list per batch row.
- `positions`: absolute token positions, for all rows or per row. The default is the text passed with the
  edit, and not what is generated after it; `slice(0, None)` also covers generated tokens. Negative positions
  count from the end of the prompt.
- Vectors are `[embed]`, `[layer, embed]` or `[layer, batch, embed]`, where `layer` runs over `layers` (over
  their sorted union if they are per row). An axis of size 1 is shared.
- `strength` is a number, `[batch]` or `[layer, batch]`.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxfill.errors import JaxfillError
from jaxfill.models.layers import Frame, einsum
from jaxfill.models.output import Output
from jaxfill.models.selection import Selection, is_per_row, per_row, resolve, resolve_layers, whole_numbers

logger = logging.getLogger(__name__)

# Directions whose singular values fall below this share of the largest count as one.
RANK_TOLERANCE = 1e-4
# Keeps a control's directions apart from vectors that a user draws with the same seed.
_CONTROL_STREAM = 0xC0117


@dataclass(frozen=True)
class Edit:
    """An edit as the user gave it. With no `read` and `write`, both are the identity: a patch."""

    layers: Selection
    positions: Selection | None
    strength: ArrayLike
    target: Float[Array, "layer batch position rank"]
    read: Float[Array, "layer batch rank embed"] | None = None
    write: Float[Array, "layer batch rank embed"] | None = None
    known: Sequence[int] | None = None  # Per row, the positions that `target` covers, if it varies with them.


def shift(
    vector: ArrayLike, *, layers: Selection, positions: Selection | None = None, strength: ArrayLike = 1.0
) -> Edit:
    """Adds `strength * vector`."""
    write = _vectors(vector)[:, :, None]
    return Edit(
        layers, positions, strength, np.ones((1, 1, 1, 1), np.float32), _xp(write).zeros_like(write), write
    )  # type: ignore[arg-type]


def steer(
    direction: ArrayLike,
    *,
    clean: Output,
    layers: Selection,
    positions: Selection | None = None,
    strength: ArrayLike,
) -> Edit:
    """Adds `strength` times the layer's mean residual norm in `clean`, along `direction`.

    Position 0 is left out of the mean: it is an attention sink, whose norm would tie the dose to prompt length.
    """
    if min(clean.lengths) < 2:
        raise JaxfillError("Steering takes its scale from positions 1 on, so every prompt needs two tokens.")
    norms = np.linalg.norm(_residuals(clean, layers)[:, :, 1:], axis=-1)
    scale = norms.sum(-1) / (np.array(clean.lengths, np.float32) - 1)
    unit = _unit(_fitted(_vectors(direction), *scale.shape, "direction"))
    return shift(unit * scale[..., None], layers=layers, positions=positions, strength=strength)


def transfer(
    source: ArrayLike,
    target: ArrayLike,
    *,
    layers: Selection,
    positions: Selection | None = None,
    strength: ArrayLike = 1.0,
) -> Edit:
    """Moves the residual's coordinate along unit `source` onto unit `target`. One-way."""
    pair = _unit_pair(source, target)
    read, onto = pair[:, :, :1], pair[:, :, 1:]
    return Edit(layers, positions, strength, np.zeros((1, 1, 1, 1), np.float32), read, read - onto)  # type: ignore[arg-type]


def swap(
    first: ArrayLike,
    second: ArrayLike,
    *,
    clean: Output,
    layers: Selection,
    positions: Selection | None = None,
    strength: ArrayLike = 1.0,
) -> Edit:
    """Clamps the coordinates along two unit directions to each other's values in the unedited run `clean`.

    A swap made afresh at each layer would undo itself at the next; a clamp holds over any band.
    """
    residuals = _residuals(clean, layers)
    plane = _fitted(np.asarray(_unit_pair(first, second), np.float64), *residuals.shape[:2], "directions")
    read = np.linalg.pinv(plane, rtol=RANK_TOLERANCE).mT.astype(np.float32)
    before = residuals @ read.mT
    dose = _fitted(_strengths(strength), *residuals.shape[:2], "strength")
    target = before + dose[..., None, None] * (before[..., ::-1] - before)
    return Edit(layers, positions, dose != 0, target, read, plane.astype(np.float32), clean.lengths)


def ablate(
    directions: Sequence[ArrayLike],
    *,
    layers: Selection,
    positions: Selection | None = None,
    strength: ArrayLike = 1.0,
) -> Edit:
    """Removes the span of a list of directions. Repeated or collinear ones remove nothing extra."""
    if not isinstance(directions, list | tuple) or not directions:
        raise JaxfillError("`ablate` takes a list of one or more directions.")
    _, singular, basis = np.linalg.svd(np.asarray(_unit_stack(directions), np.float64), full_matrices=False)
    basis = (basis * (singular > RANK_TOLERANCE * singular[..., :1])[..., None]).astype(np.float32)
    return Edit(layers, positions, strength, np.zeros((1, 1, 1, 1), np.float32), basis, basis)  # type: ignore[arg-type]


def patch(
    values: Output | ArrayLike,
    *,
    layers: Selection,
    positions: Selection | None = None,
    strength: ArrayLike = 1.0,
) -> Edit:
    """Overwrites residuals with those of another run at the same positions, or with one vector."""
    if isinstance(values, Output):
        return Edit(layers, positions, strength, _residuals(values, layers), known=values.lengths)
    return Edit(layers, positions, strength, _vectors(values)[:, :, None])


def matched_control(edited: Output, *, seed: int = 0) -> Edit:
    """Pushes as hard as the edits of the run `edited` did at each layer and position, in random directions.

    Each layer and row draws its own direction.
    """
    norms = np.nan_to_num(edited.whole("edit_norms"))
    layers, batch, _ = norms.shape
    draws = [
        np.random.default_rng([_CONTROL_STREAM, seed, row]).standard_normal((layers, 1, edited.embed)) for row in range(batch)
    ]
    write = _unit(np.stack(draws, axis=1).astype(np.float32))
    positions = [slice(0, length) for length in edited.lengths]
    return Edit(edited.layers, positions, 1.0, norms[..., None], np.zeros_like(write), write, edited.lengths)


class PlacedEdit(struct.PyTreeNode):
    """An edit spread over every layer and position of one run."""

    gate: Bool[Array, "layer batch position"]
    strength: Float[Array, "layer batch"]
    target: Float[Array, "layer batch position rank"]
    read: Float[Array, "layer batch rank embed"] | None
    write: Float[Array, "layer batch rank embed"] | None

    def delta(self, hidden: Float[Array, "batch seq embed"], layer: Array, frame: Frame) -> Array:
        edit = jax.tree.map(lambda array: array[layer], self)
        gate = jnp.take_along_axis(edit.gate, frame.positions, axis=1, mode="clip")
        target = jnp.take_along_axis(edit.target, frame.positions[..., None], axis=1, mode="clip")
        if edit.read is None:
            delta = target - hidden
        else:
            delta = einsum("bsr,brd->bsd", target - einsum("bsd,brd->bsr", hidden, edit.read), edit.write)
        return jnp.where(gate[..., None], edit.strength[:, None, None] * delta, 0)


def place(
    edit: Edit, depth: int, embed: int, starts: np.ndarray, ends: np.ndarray, stops: np.ndarray, capacity: int
) -> PlacedEdit:
    """Lays `edit` over rows whose new text runs from `starts` to `ends`, and whose generation ends at `stops`."""
    batch, layers = len(starts), edited_layers(edit.layers, depth)
    gate = np.zeros((depth, batch, capacity), bool)
    row_positions = [None] * batch if edit.positions is None else per_row(edit.positions, batch, "positions")
    for row, row_layers in enumerate(per_row(edit.layers, batch, "layers")):
        positions = _positions(row_positions[row], starts[row], ends[row], stops[row])
        if edit.known and (positions >= (known := edit.known[row % len(edit.known)])).any():
            raise JaxfillError(
                f"This edit takes its values from a run of {known} tokens, but it covers position "
                f"{positions.max()} of row {row}. Pass `positions` that both runs have."
            )
        gate[np.ix_(resolve(row_layers, depth, "layers"), [row], positions)] = True
    if not gate.any() and not starts.any():
        logger.warning("An edit covers no position of this text, so it changes nothing.")
    if (width := (edit.target if edit.write is None else edit.write).shape[-1]) != embed:
        raise JaxfillError(f"An edit's vectors have {width} entries, but the model's residuals have {embed}.")

    slots = np.zeros(depth, int)
    slots[list(layers)] = np.arange(len(layers))

    def spread(array: Any, what: str) -> Any:
        return None if array is None else _fitted(array, len(layers), batch, what)[slots]

    target = edit.target
    if edit.known:
        target = target[:, :, np.minimum(np.arange(capacity), target.shape[2] - 1)]
    return PlacedEdit(
        gate,  # type: ignore[arg-type]
        spread(_strengths(edit.strength), "strength"),
        spread(target, "values"),
        spread(edit.read, "vectors"),
        spread(edit.write, "vectors"),
    )


def edited_layers(layers: Any, depth: int) -> tuple[int, ...]:
    """The layers that an edit's vectors run over."""
    if is_per_row(layers):
        layers = np.unique(np.concatenate([resolve(row, depth, "layers") for row in layers]))
    return resolve_layers(layers, depth)


def _positions(chosen: Any, start: int, end: int, stop: int) -> np.ndarray:
    """Positions outside this call are left out, so that a text gets the same edit however it is cut up."""

    def absolute(position: Any) -> Any:
        if start and np.any(position < 0):
            raise JaxfillError(
                "When continuing from a cache, edit positions count from 0 and cannot be negative."
            )
        return np.where(position < 0, position + end, position)

    if chosen is None:
        return np.arange(start, end)
    if isinstance(chosen, slice):
        first, last = absolute(chosen.start or 0), stop if chosen.stop is None else absolute(chosen.stop)
        positions = np.arange(max(first, 0), min(last, stop), chosen.step)
    else:
        positions = absolute(whole_numbers(chosen, "positions"))
    return positions[(positions >= start) & (positions < stop)]


def _xp(array: Any) -> Any:
    """NumPy where it will do, since every eager JAX operation compiles; JAX under `grad` or `jit`."""
    return jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array)) else np


def _floats(value: ArrayLike, what: str) -> Any:
    array = _xp(value).asarray(value, np.float32)
    if isinstance(array, np.ndarray) and not np.isfinite(array).all():
        raise JaxfillError(f"An edit's {what} must be finite.")
    return array


def _vectors(value: ArrayLike) -> Any:
    array = _floats(value, "vectors")
    if not 1 <= array.ndim <= 3:
        raise JaxfillError(
            f"Edit vectors are [embed], [layer, embed] or [layer, batch, embed], not {array.shape}."
        )
    return array.reshape(*array.shape[:-1], *[1] * (3 - array.ndim), -1)


def _strengths(value: ArrayLike) -> Any:
    array = _floats(value, "strength")
    if array.ndim > 2:
        raise JaxfillError(f"An edit's strength is a number, [batch] or [layer, batch], not {array.shape}.")
    return array.reshape(*[1] * (2 - array.ndim), *array.shape)


def _fitted(array: Any, layers: int, batch: int, what: str) -> Any:
    if array.shape[0] not in (1, layers) or array.shape[1] not in (1, batch):
        raise JaxfillError(
            f"The edit covers {layers} layers and {batch} rows, but has {what} "
            f"for {array.shape[0]} layers and {array.shape[1]} rows."
        )
    return _xp(array).broadcast_to(array, (layers, batch, *array.shape[2:]))


def _unit(vectors: Any) -> Any:
    norms = _xp(vectors).linalg.norm(vectors, axis=-1, keepdims=True)
    if isinstance(norms, np.ndarray) and not norms.all():
        raise JaxfillError("An edit's direction cannot be zero.")
    return vectors / norms


def _unit_stack(directions: Sequence[ArrayLike]) -> Any:
    xp = _xp(directions)
    try:
        return xp.stack(
            xp.broadcast_arrays(*(_unit(_vectors(direction)) for direction in directions)), axis=2
        )
    except ValueError as error:
        raise JaxfillError(
            f"An edit's directions differ in shape: {[np.shape(d) for d in directions]}."
        ) from error


def _unit_pair(first: ArrayLike, second: ArrayLike) -> Any:
    pair = _unit_stack([first, second])
    if isinstance(pair, np.ndarray) and (pair[:, :, 0] == pair[:, :, 1]).all(-1).any():
        raise JaxfillError("The two directions are the same, so this edit would do nothing.")
    return pair


def _residuals(run: Output, layers: Selection) -> Any:
    """A run's residuals at the edited layers, with zeros for padding."""
    residuals, wanted = run.whole("residuals"), edited_layers(layers, run.depth)
    if missing := [layer for layer in wanted if layer not in run.layers]:
        raise JaxfillError(f"The edit needs residuals at layers {missing}, which that run did not keep.")
    return np.nan_to_num(residuals[[run.layers.index(layer) for layer in wanted]])
