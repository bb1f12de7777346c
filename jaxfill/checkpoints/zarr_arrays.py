"""One tensor of a converted checkpoint: an uncompressed, sharded Zarr 3 array, which is how Orbax stores a leaf.

A file holds a slab of the leading axis, cut into chunks that are read on their own. Each chunk is followed by its
CRC-32C, so any Zarr reader notices a flipped bit, and the file ends with each chunk's offset and size.

tensorstore could do this too, but it copies every byte twice more, and finds a bucket's credentials and endpoint
by rules of its own. The tests hold these files to what it reads and writes.
"""

import functools
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from jaxfill import files
from jaxfill.checkpoints.parallel import in_parallel
from jaxfill.checkpoints.ranges import aligned_empty, read_ranges, spans
from jaxfill.errors import JaxfillError
from jaxfill.models.host import Deferred

CHUNK_BYTES = 2**20
SLAB_BYTES = 2**26
METADATA = "zarr.json"
_COLUMN_PARTS = 8  # Narrower chunks would make reading whole rows slow.
_CHECKED_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_CRC_BYTES = 4
_ABSENT = 2**64 - 1  # In the index, for a chunk that lies past the array's end.

Place = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: np.dtype
    slab: tuple[int, ...]
    chunk: tuple[int, ...]

    @classmethod
    def choose(cls, array: Any, by_columns: bool) -> "Layout":
        chunk = chunk_shape(array, by_columns)
        slab = zip((slab_rows(array, chunk[0]), *array.shape[1:]), chunk, strict=True)
        whole_chunks = tuple(math.ceil(size / step) * step for size, step in slab)
        return cls(tuple(array.shape), np.dtype(array.dtype), whole_chunks, tuple(chunk))

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        """The chunks of one file."""
        return tuple(size // step for size, step in zip(self.slab, self.chunk, strict=True))

    def file_name(self, number: int) -> str:
        return f"c.{number}" + ".0" * (len(self.shape) - 1)

    def metadata(self) -> dict[str, Any]:
        chunks = {"chunk_shape": self.chunk, "codecs": _CHECKED_BYTES, "index_codecs": _CHECKED_BYTES}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "fill_value": 0,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.slab}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": chunks}],
        }


@dataclass(frozen=True)
class StoredFile:
    size: int
    # Each chunk's CRC-32C in hex, or empty if they were not recorded. A sound file from elsewhere has others.
    checksums: str = ""


def chunk_shape(array: Any, by_columns: bool) -> list[int]:
    """Part of one matrix. Halving puts the cuts where a mesh makes them: in rows, or `by_columns`."""
    chunk = [1] * (len(array.shape) - 2) + list(array.shape[-2:])
    narrowest = math.ceil(chunk[-1] / _COLUMN_PARTS) if by_columns else chunk[-1]
    for axis, least in ((-1, narrowest), (max(len(chunk) - 2, 0), 1)):
        while math.prod(chunk) * array.dtype.itemsize > CHUNK_BYTES and chunk[axis] > least:
            chunk[axis] = math.ceil(chunk[axis] / 2)
    return chunk


def slab_rows(array: Any, multiple: int = 1) -> int:
    step_bytes = multiple * math.prod(array.shape[1:]) * array.dtype.itemsize
    return min(max(SLAB_BYTES // step_bytes, 1) * multiple, array.shape[0])


def write_metadata(folder: Path, layout: Layout) -> StoredFile:
    content = json.dumps(layout.metadata()).encode()
    return StoredFile(_write(folder / METADATA, [content]), _crc(content).hex())


def write_slab(folder: Path, layout: Layout, number: int, values: np.ndarray) -> StoredFile:
    index, checksums = np.full((*layout.grid, 2), _ABSENT, "<u8"), []

    def pieces() -> Iterator[Any]:
        offset = 0
        for place in np.ndindex(layout.grid):
            chunk = _raw(values)[
                tuple(slice(at * n, (at + 1) * n) for at, n in zip(place, layout.chunk, strict=True))
            ]
            if not chunk.size:
                checksums.append(bytes(_CRC_BYTES))
                continue
            if chunk.shape != layout.chunk:
                chunk = np.pad(chunk, [(0, short) for short in np.subtract(layout.chunk, chunk.shape)])
            chunk = np.ascontiguousarray(chunk)
            checksums.append(_crc(chunk))
            index[place] = offset, chunk.nbytes + _CRC_BYTES
            offset += chunk.nbytes + _CRC_BYTES
            yield from (chunk, checksums[-1])
        yield from (index, _crc(index))

    size = _write(folder / layout.file_name(number), pieces())
    return StoredFile(size, b"".join(checksums).hex())


def open_array(
    folder: Path, shape: tuple[int, ...], dtype: np.dtype, stored: Mapping[str, StoredFile]
) -> Deferred:
    """Touches no file until it is sliced."""
    return Deferred(shape, dtype, _Reader(folder, shape, dtype, stored).read)


def damaged(path: Path, cause: str) -> JaxfillError:
    return JaxfillError(
        f"{path} is damaged ({cause}). Copy it again, or repeat the `jaxfill convert` command to repair it."
    )


class _Reader:
    def __init__(
        self, folder: Path, shape: tuple[int, ...], dtype: np.dtype, stored: Mapping[str, StoredFile]
    ) -> None:
        self.folder, self.shape, self.dtype, self.stored = folder, shape, dtype, stored
        self._indexes: dict[str, np.ndarray] = {}

    @functools.cached_property
    def layout(self) -> Layout:
        (content,) = self._read(METADATA, [(0, self._file(METADATA).size)])
        if self._file(METADATA).checksums not in ("", _crc(content).hex()):
            raise damaged(self.folder / METADATA, "its checksum differs from the one recorded")
        try:
            found = json.loads(content.tobytes())
            slab, chunk = (
                tuple(part["configuration"]["chunk_shape"])
                for part in (found["chunk_grid"], found["codecs"][0])
            )
            if (
                (tuple(found["shape"]), found["data_type"]) == (self.shape, self.dtype.name)
                and all(type(size) is int and size > 0 for size in slab + chunk)
                and not any(size % step for size, step, _ in zip(slab, chunk, self.shape, strict=True))
                and all(size >= whole for size, whole in zip(slab[1:], self.shape[1:], strict=True))
            ):
                return Layout(self.shape, self.dtype, slab, chunk)
        except (ValueError, LookupError, TypeError):
            pass
        raise damaged(self.folder / METADATA, "it does not describe this tensor")

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        wanted, layout = spans(index, self.shape), self.layout
        values = aligned_empty(tuple(map(len, wanted)), self.dtype)

        def copy_from_file(places: list[Place]) -> None:
            for place, chunk in zip(places, self._chunks(places), strict=True):
                into, source = zip(*map(_overlap, wanted, place, layout.chunk), strict=True)
                _raw(values)[into] = chunk[source]

        if values.size:
            touched = (
                range(s.start // n, math.ceil(s.stop / n)) for s, n in zip(wanted, layout.chunk, strict=True)
            )
            by_file = itertools.groupby(itertools.product(*touched), lambda place: place[0] // layout.grid[0])
            in_parallel(copy_from_file, (list(places) for _, places in by_file))
        return values

    def _chunks(self, places: list[Place]) -> Iterator[np.ndarray]:
        """All are in one file. Each is checked just before it is used, while it is in the processor's cache."""
        layout = self.layout
        name = layout.file_name(places[0][0] // layout.grid[0])
        numbers = np.ravel_multi_index(tuple(np.transpose(places)), layout.grid, mode="wrap")
        entries, recorded = self._index(name)[numbers].tolist(), bytes.fromhex(self._file(name).checksums)
        if any(size != math.prod(layout.chunk) * self.dtype.itemsize + _CRC_BYTES for _, size in entries):
            raise damaged(self.folder / name, "a chunk is missing or has the wrong size")
        pieces = self._read(name, [(start, start + size) for start, size in entries])
        for number, piece in zip(numbers, pieces, strict=True):
            chunk = self._checked(name, piece)
            if recorded and recorded[number * _CRC_BYTES :][:_CRC_BYTES] != piece[-_CRC_BYTES:].tobytes():
                raise damaged(self.folder / name, "it belongs to another tensor or checkpoint")
            yield _raw(chunk.view(self.dtype)).reshape(layout.chunk)

    def _index(self, name: str) -> np.ndarray:
        if name not in self._indexes:
            end = self._file(name).size
            (piece,) = self._read(name, [(end - 16 * math.prod(self.layout.grid) - _CRC_BYTES, end)])
            self._indexes[name] = self._checked(name, piece).copy().view("<u8").reshape(-1, 2)
        return self._indexes[name]

    def _checked(self, name: str, piece: np.ndarray) -> np.ndarray:
        if _crc(piece[:-_CRC_BYTES]) != piece[-_CRC_BYTES:].tobytes():
            raise damaged(self.folder / name, "a chunk does not match its checksum")
        return piece[:-_CRC_BYTES]

    def _read(self, name: str, ranges: list[tuple[int, int]]) -> list[np.ndarray]:
        if all(0 <= start < end <= self._file(name).size for start, end in ranges):
            try:
                pieces = read_ranges(self.folder / name, ranges)
            except (FileNotFoundError, ValueError) as error:  # An empty file cannot be mapped.
                raise damaged(self.folder / name, "the file is missing or empty") from error
            if sum(map(len, pieces)) == sum(end - start for start, end in ranges):
                return pieces
        raise damaged(self.folder / name, "the file is too short")

    def _file(self, name: str) -> StoredFile:
        if name not in self.stored:
            raise damaged(self.folder / name, "the manifest does not list it")
        return self.stored[name]


def _overlap(span: range, at: int, size: int) -> tuple[slice, slice]:
    """What a span and the chunk `at` share along one axis, counted from the start of each."""
    first, last = max(span.start, at * size), min(span.stop, (at + 1) * size)
    return slice(first - span.start, last - span.start), slice(first - at * size, last - at * size)


def _raw(array: np.ndarray) -> np.ndarray:
    """As integers, which NumPy copies much faster than bfloat16 or FP8."""
    return array.view(f"u{array.itemsize}")


def _crc(content: Any) -> bytes:
    return google_crc32c.value(content).to_bytes(_CRC_BYTES, "little")


def _write(path: Path, pieces: Iterable[Any]) -> int:
    """Durably but in place, since a part counts only once the manifest lists it."""
    if files.is_remote(path):
        return path.write_bytes(b"".join(pieces))
    with files.needing_room(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            return file.tell()
