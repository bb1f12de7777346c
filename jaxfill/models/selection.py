"""Turning users' choices of layers and positions into checked indices, and sizes into compiled shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfill.errors import JaxfillError

# One index, several, or a slice, for every batch row alike; or one list or slice per row.
Indices = int | slice | Sequence[int] | np.ndarray
Selection = Indices | Sequence[Sequence[int] | np.ndarray | slice]


def bucket(size: int, *, least: int = 8, per_doubling: int = 2) -> int:
    """By default the next of 8, 16, 24, 32, 48, 64, 96, 128, ..., so that few shapes are ever compiled."""
    step = max(least, (1 << (size - 1).bit_length()) // (2 * per_doubling))
    return max(least, -(-size // step) * step)


def per_row(selection: Selection, batch: int, what: str) -> list[Any]:
    rows: Any = selection
    if not is_per_row(selection):
        return [selection] * batch
    if len(rows) != batch:
        raise JaxfillError(f"{what.capitalize()} were given for {len(rows)} rows, but the batch has {batch}.")
    return list(rows)


def is_per_row(selection: Any) -> bool:
    if isinstance(selection, slice) or not np.iterable(selection):
        return False
    return any(isinstance(item, slice) or np.iterable(item) for item in selection)


def whole_numbers(indices: Any, what: str) -> np.ndarray:
    array = np.atleast_1d(np.asarray(indices))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise JaxfillError(f"{what.capitalize()} must be whole numbers, not {indices!r}.")
    return array.astype(np.int64)


def resolve(indices: Indices, size: int, what: str) -> np.ndarray:
    """Indices into `size` things, in the order given. Negative ones count from the end."""
    if isinstance(indices, slice):
        return np.arange(size)[indices]
    array = whole_numbers(indices, what)
    if (outside := array[(array < -size) | (array >= size)]).size:
        raise JaxfillError(f"{outside[0]} is out of range: the {what} are 0 to {size - 1}.")
    return array % max(size, 1)


def resolve_layers(layers: Indices | None, depth: int) -> tuple[int, ...]:
    chosen = resolve(slice(None) if layers is None else layers, depth, "layers").tolist()
    if not chosen or len(set(chosen)) != len(chosen):
        raise JaxfillError(f"Name at least one layer, and each only once; got {chosen}.")
    return tuple(chosen)


def random_streams(seed: Any, rows: int) -> np.ndarray:
    """`[row, 2]`: one seed gives each row its own stream, and a list gives each row its seed's first stream."""
    streams = np.array(
        [(each, 0) for each in seed] if np.iterable(seed) else [(seed, row) for row in range(rows)]
    )
    if len(streams) != rows or streams.dtype.kind not in "iu" or streams.min() < 0 or streams.max() >= 2**32:
        raise JaxfillError(
            f"The seed must be a whole number from 0 to 2^32 - 1, or a list of {rows} of them."
        )
    return streams.astype(np.uint32)
