"""A Hugging Face folder's tensors, unread. safetensors cannot slice FP8 or reach a bucket, so it only checks them."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxfill import files
from jaxfill.checkpoints.hub_checksums import verify_cached
from jaxfill.checkpoints.parallel import in_parallel
from jaxfill.checkpoints.ranges import REQUESTS_AT_ONCE, map_file, read_ranges, remote_array
from jaxfill.errors import JaxfillError, StorageError
from jaxfill.hub import weight_files

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F64": np.float64,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


class TensorFile:
    """One safetensors file, whose header has been checked against its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with _header_in_local_file(path) as local, safe_open(local, "numpy"), local.open("rb") as file:
                header = file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little"))
        except StorageError:
            raise
        except FileNotFoundError as error:
            raise JaxfillError(f"{path} is missing. Download or copy it again.") from error
        except (SafetensorError, OSError) as error:
            raise JaxfillError(
                f"{path} is damaged or incomplete ({error}). Download or copy it again."
            ) from error
        self.entries: dict[str, Any] = json.loads(header)
        self.entries.pop("__metadata__", None)
        self._start, self._mapped = (
            _LENGTH_BYTES + len(header),
            None if files.is_remote(path) else map_file(path),
        )

    def array(self, name: str) -> Any:
        """A memory map or, in a bucket, what stands in for one."""
        entry = self.entries[name]
        if entry["dtype"] not in _DTYPES:
            raise JaxfillError(
                f"{name} in {self.path} is stored as {entry['dtype']}, which is not supported."
            )
        shape, dtype = tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])
        offset = self._start + entry["data_offsets"][0]
        if self._mapped is None:
            return remote_array(self.path, offset, shape, dtype)
        return np.ndarray(shape, dtype, self._mapped, offset)


def map_tensors(folder: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    names = weight_files(folder)
    check_choice_of_files(folder, names)
    paths = [folder / name for name in names]
    for file in in_parallel(TensorFile, paths, REQUESTS_AT_ONCE if files.is_remote(folder) else 1):
        if twice := tensors.keys() & file.entries.keys():
            raise JaxfillError(
                f"{min(twice)} is stored twice in {folder}, the second time in {file.path.name}."
            )
        tensors |= {name: file.array(name) for name in file.entries}
    verify_cached(paths)
    return tensors


def check_choice_of_files(folder: Path, names: list[str]) -> None:
    single = folder / "model.safetensors"
    if single.name not in names and single.exists():
        raise JaxfillError(
            f"{folder} has both {single.name} and an index of other files, which may hold another model. "
            "Remove one of the two."
        )
    if (
        names == [single.name]
        and not single.exists()
        and (pickled := min(folder.glob("*.bin"), default=None))
    ):
        raise JaxfillError(
            f"{folder} has {pickled.name} but no {single.name}. jaxfill reads no other format: "
            "load the model in transformers, call `save_pretrained`, and give that folder."
        )


@contextlib.contextmanager
def _header_in_local_file(path: Path) -> Iterator[Path]:
    """Of a file in a bucket, a sparse copy: the same header and size, and a hole for the tensors."""
    if not files.is_remote(path):
        yield path
        return
    size = path.stat().st_size

    def first(count: int) -> bytes:
        return read_ranges(path, [(0, min(count, size))])[0].tobytes() if size else b""

    length = int.from_bytes(first(_LENGTH_BYTES), "little")
    with tempfile.NamedTemporaryFile(prefix="jaxfill-") as copy:
        copy.write(first(_LENGTH_BYTES + length * (length <= _MAX_HEADER_BYTES)))
        copy.truncate(size)
        yield Path(copy.name)
