"""Reading part of a file, and so part of an array, from a disk or a bucket."""

import itertools
import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxfill import files
from jaxfill.checkpoints.parallel import in_parallel
from jaxfill.models.host import Deferred

REQUEST_BYTES = 2**23
REQUESTS_AT_ONCE = 16
_ALIGNMENT = 64


def read_ranges(path: Path, ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    """The bytes from each start to each end. A local file is mapped, not copied."""
    if files.is_remote(path):
        return [np.frombuffer(piece, np.uint8) for piece in path.read_ranges(ranges)]  # type: ignore[attr-defined]
    mapped = map_file(path)
    return [mapped[start:end] for start, end in ranges]


def map_file(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def remote_array(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Deferred:
    """What a memory map is for a local file. A slice fetches only the rows that it touches."""
    padded = (*shape, 1, 1)[: max(len(shape), 2)]
    row_bytes = padded[-1] * dtype.itemsize

    def read(index: tuple[slice, ...]) -> np.ndarray:
        *leading, rows, columns = wanted = spans((*index, slice(1), slice(1))[: len(padded)], padded)
        values, step = aligned_empty(tuple(map(len, wanted)), dtype), max(REQUEST_BYTES // row_bytes, 1)

        def fetch(place: tuple[int, ...]) -> None:
            into = values[place[:-1]][place[-1] : place[-1] + step]
            first = [span[at] for span, at in zip((*leading, rows), place, strict=True)]
            start = offset + int(np.ravel_multi_index(first, padded[:-1])) * row_bytes
            (piece,) = read_ranges(path, [(start, start + len(into) * row_bytes)])
            into[...] = piece.view(dtype).reshape(len(into), -1)[:, columns.start : columns.stop]

        places = itertools.product(*map(range, values.shape[:-2]), range(0, len(rows), step))
        in_parallel(fetch, places, REQUESTS_AT_ONCE)
        return values.reshape(values.shape[: len(shape)])

    return Deferred(shape, dtype, read)


def spans(index: tuple[slice, ...], shape: tuple[int, ...]) -> list[range]:
    wanted = [range(size)[part] for part, size in zip(index, shape, strict=True)]
    if any(span.step != 1 for span in wanted):
        raise ValueError(f"Stored arrays are sliced without steps, not by {index}.")
    return wanted


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX takes over an aligned array and copies any other."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
