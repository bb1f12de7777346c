"""The one map that every edit is, so that changing layers, positions or doses never recompiles:

    h' = h + strength * sum_r (target_r - h . read_r) * write_r

`jaxfill.edits` builds the usual ones.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from jaxfill.errors import JaxfillError
from jaxfill.models.layers import Frame, einsum
from jaxfill.models.selection import Selection, is_per_row, per_row, resolve, resolve_layers, whole_numbers

logger = logging.getLogger(__name__)

# A NumPy array, since every eager JAX operation compiles; or a tracer, under `grad` or `jit`.
Numbers = Any


@dataclass(frozen=True)
class Edit:
    """`layer` runs over the edited layers, and an axis of size 1 is shared."""

    layers: Selection
    positions: Selection | None
    strength: Numbers  # [layer, batch]
    target: Numbers  # [layer, batch, position, rank]
    read: Numbers = None  # [layer, batch, rank, embed]. With neither, both are the identity: a patch.
    write: Numbers = None
    known: Sequence[int] | None = None  # Per row, the positions that `target` covers, if it varies with them.


class PlacedEdit(struct.PyTreeNode):
    """An edit spread over every layer, row and position of one run."""

    gate: Numbers  # [layer, batch, position]
    slots: Numbers  # Each layer's index in the other arrays.
    strength: Numbers
    target: Numbers
    read: Numbers
    write: Numbers

    def delta(self, hidden: Float[Array, "batch seq embed"], layer: Array, frame: Frame) -> Array:
        edit = jax.tree.map(lambda array: array[self.slots[layer]], self.replace(gate=None, slots=None))
        gate = jnp.take_along_axis(self.gate[layer], frame.positions, axis=1, mode="clip")
        target = jnp.take_along_axis(edit.target, frame.positions[..., None], axis=1, mode="clip")
        if edit.read is None:
            delta = target - hidden
        else:
            delta = einsum("bsr,brd->bsd", target - einsum("bsd,brd->bsr", hidden, edit.read), edit.write)
        return jnp.where(gate[..., None], edit.strength[:, None, None] * delta, 0)


@dataclass(frozen=True)
class Extent:
    """Each row's new text runs from `starts` to `ends`, and what is generated after it to `stops`."""

    starts: np.ndarray
    ends: np.ndarray
    stops: np.ndarray
    capacity: int  # Of the position axis, padding included.


def place(edit: Edit, depth: int, embed: int, extent: Extent) -> tuple[PlacedEdit, bool]:
    """Also says whether the edit covers positions past the extent."""
    if (width := (edit.target if edit.write is None else edit.write).shape[-1]) != embed:
        raise JaxfillError(f"An edit's vectors have {width} entries, but the model's residuals have {embed}.")
    layers, slots = edited_layers(edit.layers, depth), np.zeros(depth, np.int32)
    slots[list(layers)] = np.arange(len(layers))
    # One size for any choice of layers saves compiling, except that a patch's values are too large for that.
    kept = np.resize(
        np.arange(len(layers)), 1 << (len(layers) - 1).bit_length() if edit.write is None else depth
    )

    def spread(array: Numbers, what: str) -> Numbers:
        return None if array is None else fitted(array, (len(layers), len(extent.starts)), what)[kept]

    target = edit.target
    if edit.known:
        target = target[:, :, np.minimum(np.arange(extent.capacity), target.shape[2] - 1)]
    numbers = [spread(edit.strength, "strengths"), spread(target, "values")]
    vectors = [spread(edit.read, "vectors"), spread(edit.write, "vectors")]
    gate, goes_on = _gate(edit, depth, extent)
    return PlacedEdit(gate, slots, *numbers, *vectors), goes_on


def edited_layers(layers: Any, depth: int) -> tuple[int, ...]:
    """The layers that an edit's vectors run over."""
    if is_per_row(layers):
        layers = np.unique(np.concatenate([resolve(row, depth, "layers") for row in layers]))
    return resolve_layers(layers, depth)


def fitted(array: Numbers, shape: tuple[int, ...], what: str) -> Numbers:
    """Broadcasts the two leading axes to the `[layer, batch]` that `shape` starts with."""
    layers, batch = shape[:2]
    if array.shape[0] not in (1, layers) or array.shape[1] not in (1, batch):
        raise JaxfillError(
            f"The edit covers {layers} layers and {batch} rows, but has {what} "
            f"for {array.shape[0]} layers and {array.shape[1]} rows."
        )
    return numpy_for(array).broadcast_to(array, (layers, batch, *array.shape[2:]))


def is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def numpy_for(values: Any) -> Any:
    return jnp if is_traced(values) else np


def _gate(edit: Edit, depth: int, extent: Extent) -> tuple[np.ndarray, bool]:
    batch, missed, goes_on = len(extent.starts), [], False
    gate = np.zeros((depth, batch, extent.capacity), bool)
    row_positions = [None] * batch if edit.positions is None else per_row(edit.positions, batch, "positions")
    for row, row_layers in enumerate(per_row(edit.layers, batch, "layers")):
        layers, start, stop = resolve(row_layers, depth, "layers"), extent.starts[row], extent.stops[row]
        asked = _positions(row_positions[row], start, extent.ends[row], stop)
        # Positions outside this call are left out, so that a text gets the same edit however it is cut up.
        positions = asked[(asked >= start) & (asked < stop)]
        goes_on |= bool(layers.size and (asked >= stop).any())
        # A later chunk may rightly lie past an edit's positions. Nothing else explains an edit that does nothing.
        if layers.size and not positions.size and (edit.positions is None if start else asked.size):
            missed.append(row)
        if edit.known and layers.size and (positions >= (known := edit.known[row % len(edit.known)])).any():
            raise JaxfillError(
                f"This edit takes its values from a run of {known} tokens, but it covers position "
                f"{positions.max()} of row {row}. Pass `positions` that both runs have."
            )
        gate[layers[:, None], row, positions] = True
    if missed:
        logger.warning("An edit covers no new token of rows %s, so it changes nothing there.", missed)
    return gate, goes_on


def _positions(chosen: Any, start: int, end: int, stop: int) -> np.ndarray:
    def absolute(position: Any) -> Any:
        if start and np.any(position < 0):
            raise JaxfillError("When continuing from a cache, edit positions cannot be negative.")
        return np.where(position < 0, position + end, position)

    if chosen is None:
        return np.arange(start, end)
    if isinstance(chosen, slice):
        first, last = absolute(chosen.start or 0), np.inf if chosen.stop is None else absolute(chosen.stop)
        if chosen.step is not None and chosen.step < 1:
            raise JaxfillError("A slice of edit positions must run forwards.")
        # One step past `stop` is enough to show that the slice goes on.
        step = chosen.step or 1
        return np.arange(max(first, 0), min(last, max(stop, first) + step), step)
    positions = absolute(whole_numbers(chosen, "positions"))
    if (positions < 0).any():
        raise JaxfillError(
            f"Position {positions.min() - end} is before the start of a prompt of {end} tokens."
        )
    return positions
