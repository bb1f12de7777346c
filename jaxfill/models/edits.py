"""Edits to block outputs, to pass to `Model.run` and `Model.generate`. They share these arguments:

- `layers`: the blocks whose outputs change. One list, or one list per batch row.
- `positions`: absolute token positions, for all rows or per row. The default is the text passed with the
  edit, and not what is generated after it; `slice(0, None)` also covers generated tokens. Negative positions
  count from the end of the prompt.
- Vectors are `[embed]`, `[layer, embed]` or `[layer, batch, embed]`, where `layer` runs over `layers` (over
  their sorted union if they are per row). An axis of size 1 is shared.
- `strength` is a number, `[batch]` or `[layer, batch]`.
"""

from collections.abc import Sequence

import numpy as np

from jaxfill.errors import JaxfillError
from jaxfill.models.edit_map import Edit, Numbers, edited_layers, fitted, numpy_for
from jaxfill.models.output import Output
from jaxfill.models.selection import Selection, random_streams

__all__ = ["Edit", "ablate", "matched_control", "patch", "shift", "steer", "swap", "transfer"]

Positions = Selection | None

# Directions whose singular values fall below this share of the largest count as one.
RANK_TOLERANCE = 1e-4
# Keeps a control's directions apart from vectors that a user draws with the same seed.
_CONTROL_STREAM = 0xC0117
_ONE = np.ones((1, 1, 1, 1), np.float32)


def shift(vector: Numbers, *, layers: Selection, positions: Positions = None, strength: Numbers = 1) -> Edit:
    """Adds `strength * vector`."""
    write = _vectors(vector)[:, :, None]
    return Edit(layers, positions, _strengths(strength), _ONE, np.zeros(write.shape, np.float32), write)


def steer(
    direction: Numbers, *, clean: Output, layers: Selection, positions: Positions = None, strength: Numbers
) -> Edit:
    """Adds `strength` times the layer's mean residual norm in `clean`, along `direction`.

    Position 0 is left out of the mean: it is an attention sink, whose norm would tie the dose to length.
    """
    if min(clean.lengths) < 2:
        raise JaxfillError("Steering takes its scale from positions 1 on, so every prompt needs two tokens.")
    norms = np.linalg.norm(_residuals(clean, layers)[:, :, 1:], axis=-1)
    scale = norms.sum(-1) / (np.array(clean.lengths, np.float32) - 1)
    unit = _unit(fitted(_vectors(direction), scale.shape, "directions"))
    return shift(unit * scale[..., None], layers=layers, positions=positions, strength=strength)


def transfer(
    source: Numbers, target: Numbers, *, layers: Selection, positions: Positions = None, strength: Numbers = 1
) -> Edit:
    """Moves the residual's coordinate along unit `source` onto unit `target`. One-way."""
    pair = _unit_pair(source, target)
    read, onto = pair[:, :, :1], pair[:, :, 1:]
    return Edit(layers, positions, _strengths(strength), 0 * _ONE, read, read - onto)


def swap(
    first: Numbers,
    second: Numbers,
    *,
    clean: Output,
    layers: Selection,
    positions: Positions = None,
    strength: Numbers = 1,
) -> Edit:
    """Clamps the coordinates along two unit directions to each other's values in the unedited run `clean`.

    A swap made afresh at each layer would undo itself at the next; a clamp holds over any band.
    """
    residuals = _residuals(clean, layers)
    plane = fitted(np.asarray(_unit_pair(first, second), np.float64), residuals.shape, "directions")
    read = np.linalg.pinv(plane, rtol=RANK_TOLERANCE).mT.astype(np.float32)
    before, dose = residuals @ read.mT, fitted(_strengths(strength), residuals.shape, "strengths")
    target = before + dose[..., None, None] * (before[..., ::-1] - before)
    return Edit(
        layers, positions, _strengths(dose != 0), target, read, plane.astype(np.float32), clean.lengths
    )


def ablate(
    directions: Sequence[Numbers], *, layers: Selection, positions: Positions = None, strength: Numbers = 1
) -> Edit:
    """Removes the span of a list of directions. Repeated or collinear ones remove nothing extra."""
    if not isinstance(directions, list | tuple) or not directions:
        raise JaxfillError("`ablate` takes a list of one or more directions.")
    _, singular, basis = np.linalg.svd(np.asarray(_unit_stack(directions), np.float64), full_matrices=False)
    basis = (basis * (singular > RANK_TOLERANCE * singular[..., :1])[..., None]).astype(np.float32)
    return Edit(layers, positions, _strengths(strength), 0 * _ONE, basis, basis)


def patch(values: Numbers, *, layers: Selection, positions: Positions = None, strength: Numbers = 1) -> Edit:
    """Overwrites residuals with those of another run's `Output` at the same positions, or with one vector."""
    if isinstance(values, Output):
        return Edit(layers, positions, _strengths(strength), _residuals(values, layers), known=values.lengths)
    return Edit(layers, positions, _strengths(strength), _vectors(values)[:, :, None])


def matched_control(edited: Output, *, seed: int | Sequence[int] = 0) -> Edit:
    """Pushes as hard as the edits of the run `edited` did at each layer and position, in random directions.

    Each layer and row draws its own direction. With a seed for each row, a row draws what it would alone.
    """
    norms, streams = edited.whole("edit_norms"), random_streams(seed, len(edited.lengths))
    if not edited.edits_all_seen:
        raise JaxfillError(
            "The control would be weaker than the edit, which also covers later tokens or layers that the run "
            "did not keep. Keep all the edited layers, and give the edit positions within the text."
        )
    generators = (np.random.default_rng([_CONTROL_STREAM, *stream]) for stream in streams.tolist())
    draws = np.stack(
        [rng.standard_normal((edited.depth, 1, edited.embed), np.float32) for rng in generators], 1
    )
    write = _unit(draws[list(edited.layers)])
    positions = [slice(0, length) for length in edited.lengths]
    return Edit(edited.layers, positions, _strengths(1), norms[..., None], 0 * write, write, edited.lengths)


def _floats(value: Numbers, what: str) -> Numbers:
    try:
        array = numpy_for(value).asarray(value, np.float32)
    except (TypeError, ValueError) as error:
        raise JaxfillError(
            f"An edit's {what} must be numbers. For a word, see `jaxfill.direction`."
        ) from error
    if isinstance(array, np.ndarray) and not np.isfinite(array).all():
        raise JaxfillError(f"An edit's {what} must be finite.")
    return array


def _vectors(value: Numbers) -> Numbers:
    array = _floats(value, "vectors")
    if not 1 <= array.ndim <= 3:
        raise JaxfillError(
            f"Vectors are [embed], [layer, embed] or [layer, batch, embed], not {array.shape}."
        )
    return array.reshape(*array.shape[:-1], *[1] * (3 - array.ndim), -1)


def _strengths(value: Numbers) -> Numbers:
    array = _floats(value, "strength")
    if array.ndim > 2:
        raise JaxfillError(f"An edit's strength is a number, [batch] or [layer, batch], not {array.shape}.")
    return array.reshape(*[1] * (2 - array.ndim), *array.shape)


def _unit(vectors: Numbers) -> Numbers:
    norms = numpy_for(vectors).linalg.norm(vectors, axis=-1, keepdims=True)
    if isinstance(norms, np.ndarray) and not norms.all():
        raise JaxfillError("An edit's direction cannot be zero.")
    return vectors / norms


def _unit_stack(directions: Sequence[Numbers]) -> Numbers:
    numpy, units = numpy_for(directions), [_unit(_vectors(direction)) for direction in directions]
    try:
        return numpy.stack(numpy.broadcast_arrays(*units), axis=2)
    except ValueError as error:
        raise JaxfillError(
            f"An edit's directions differ in shape: {[unit.shape for unit in units]}."
        ) from error


def _unit_pair(first: Numbers, second: Numbers) -> Numbers:
    pair = _unit_stack([first, second])
    if isinstance(pair, np.ndarray) and (pair[:, :, 0] == pair[:, :, 1]).all(-1).any():
        raise JaxfillError("The two directions are the same, so this edit would do nothing.")
    return pair


def _residuals(run: Output, layers: Selection) -> np.ndarray:
    """A run's residuals at the edited layers, with zeros for padding."""
    residuals, wanted = run.whole("residuals"), edited_layers(layers, run.depth)
    if missing := [layer for layer in wanted if layer not in run.layers]:
        raise JaxfillError(f"The edit needs residuals at layers {missing}, which that run did not keep.")
    return residuals[[run.layers.index(layer) for layer in wanted]]
