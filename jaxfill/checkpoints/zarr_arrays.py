"""One tensor of a converted checkpoint: an uncompressed Zarr 3 array, which is how Orbax stores a leaf.

A file holds a slab of the leading axis, cut into chunks that are read on their own. Each chunk carries a
CRC-32C, so any Zarr reader notices a flipped bit.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jaxfill.errors import JaxfillError
from jaxfill.models.host import Deferred

CHUNK_BYTES = 2**20
SLAB_BYTES = 2**26
_COLUMN_PARTS = 8  # Narrower chunks would make reading whole rows slow.
_ALIGNMENT = 64
_CHECKED_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def chunk_shape(array: Any, by_columns: bool) -> list[int]:
    """Part of one matrix. Halving puts the cuts where a mesh makes them: in rows, or `by_columns`."""
    chunk = [1] * (len(array.shape) - 2) + list(array.shape[-2:])
    narrowest = math.ceil(chunk[-1] / _COLUMN_PARTS) if by_columns else chunk[-1]
    for axis, least in ((-1, narrowest), (max(len(chunk) - 2, 0), 1)):
        while math.prod(chunk) * array.dtype.itemsize > CHUNK_BYTES and chunk[axis] > least:
            chunk[axis] = math.ceil(chunk[axis] / 2)
    return chunk


def write_array(folder: Path, array: Any, by_columns: bool) -> int:
    """Holds one slab in memory at a time. Returns the `checksum` of what it was given."""
    chunk, total = chunk_shape(array, by_columns), 0
    slab = [_slab_rows(array, chunk[0]), *array.shape[1:]]
    slab = [math.ceil(size / step) * step for size, step in zip(slab, chunk, strict=True)]
    chunks = {"chunk_shape": chunk, "codecs": _CHECKED_BYTES, "index_codecs": _CHECKED_BYTES}
    metadata = {
        "shape": array.shape,
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": slab}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": chunks}],
    }
    try:
        store = tensorstore.open(_spec(folder) | {"metadata": metadata}, create=True).result()
        for rows, values in _slabs(array, slab[0]):
            written = store[rows].write(values, can_reference_source_data_indefinitely=True)
            total = zlib.crc32(values.view(np.uint8).data, total)
            written.result()
    except ValueError as error:
        raise JaxfillError(f"Cannot write {folder}: {_cause(error)}. Run again to resume.") from error
    return total


def open_array(folder: Path, shape: tuple[int, ...], dtype: np.dtype) -> Deferred:
    """Touches no file until it is sliced."""

    @functools.cache
    def store() -> tensorstore.TensorStore:
        spec = _spec(folder) | {"context": {"file_io_mode": {"mode": "memmap"}}}
        return tensorstore.open(spec, shape=shape, dtype=dtype, read=True).result()

    def read(index: tuple[slice, ...]) -> np.ndarray:
        # Unlike NumPy, tensorstore refuses a slice that runs past the end.
        bounded = tuple(slice(*part.indices(size)) for part, size in zip(index, shape, strict=True))
        try:
            view = store()[bounded]
            # Mapped files and NumPy's huge pages together make this three times as fast as `view.read()`.
            values = _aligned_empty(view.shape, dtype)
            tensorstore.array(values, copy=False, write=True).write(view).result()
        except ValueError as error:
            raise damaged(folder, _cause(error)) from error
        return values

    return Deferred(shape, dtype, read)


def checksum(array: Any) -> int:
    """The CRC-32 of the array's bytes in row-major order."""
    total = 0
    for _, values in _slabs(array, _slab_rows(array, 1)):
        total = zlib.crc32(values.view(np.uint8).data, total)
    return total


def damaged(path: Path, cause: str) -> JaxfillError:
    return JaxfillError(
        f"{path} is damaged ({cause}). Copy it again, or repeat the `jaxfill convert` command to repair it."
    )


def _spec(folder: Path) -> dict[str, Any]:
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder.resolve()}/"},
        # By default Zarr stores no chunk of zeros, and so reads a lost chunk as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX takes over an aligned array and copies any other."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _slab_rows(array: Any, multiple: int) -> int:
    step_bytes = multiple * math.prod(array.shape[1:]) * array.dtype.itemsize
    return min(max(SLAB_BYTES // step_bytes, 1) * multiple, array.shape[0])


def _slabs(array: Any, step: int) -> Iterator[tuple[slice, np.ndarray]]:
    for start in range(0, array.shape[0], step):
        rows = slice(start, min(start + step, array.shape[0]))
        yield rows, np.ascontiguousarray(array[(rows,)])


def _cause(error: ValueError) -> str:
    """tensorstore appends its whole spec and its source locations in brackets."""
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
