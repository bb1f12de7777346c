"""Whole tensors, written and checksummed a few slabs at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng  # zlib's CRC-32, several times as fast.

from jaxfill.checkpoints import zarr_arrays
from jaxfill.checkpoints.parallel import in_parallel
from jaxfill.checkpoints.zarr_arrays import Layout, StoredFile

_SLABS_AT_ONCE = 4


def write_arrays(
    folder: Path, arrays: Mapping[str, Any], by_columns: Callable[[str], bool]
) -> dict[str, tuple[int, dict[str, StoredFile]]]:
    """Stores each array as `folder / name`, and gives its entry of `checksums` and its files."""
    layouts = {name: Layout.choose(array, by_columns(name)) for name, array in arrays.items()}
    stored: dict[str, dict[str, StoredFile]] = {name: {} for name in arrays}

    def write(name: str, number: int, values: np.ndarray) -> None:
        layout, files = layouts[name], stored[name]
        files[layout.file_name(number)] = zarr_arrays.write_slab(folder / name, layout, number, values)
        if number == 0:
            files[zarr_arrays.METADATA] = zarr_arrays.write_metadata(folder / name, layout)

    totals = _each_slab(arrays, {name: layout.slab[0] for name, layout in layouts.items()}, write)
    return {name: (totals[name], dict(sorted(stored[name].items()))) for name in arrays}


def checksums(arrays: Mapping[str, Any]) -> dict[str, int]:
    """The CRC-32 of each array's bytes in row-major order."""
    rows = {name: zarr_arrays.slab_rows(array) for name, array in arrays.items()}
    return _each_slab(arrays, rows, lambda *_: None)


def _each_slab(
    arrays: Mapping[str, Any], rows: Mapping[str, int], use: Callable[[str, int, np.ndarray], None]
) -> dict[str, int]:
    def visit(slab: tuple[str, int]) -> tuple[int, int]:
        name, start = slab
        values = np.ascontiguousarray(arrays[name][(slice(start, start + rows[name]),)])
        use(name, start // rows[name], values)
        return zlib_ng.crc32(values.view(np.uint8).data), values.nbytes

    slabs = [
        (name, start) for name, array in arrays.items() for start in range(0, array.shape[0], rows[name])
    ]
    totals = dict.fromkeys(arrays, 0)
    for (name, _), (crc, size) in zip(slabs, in_parallel(visit, slabs, _SLABS_AT_ONCE), strict=True):
        totals[name] = zlib_ng.crc32_combine(totals[name], crc, size)
    return totals
