"""The record of a converted checkpoint: where it came from, and every tensor that it should hold."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from jaxfill import files
from jaxfill.checkpoints import slabs, zarr_arrays
from jaxfill.checkpoints.layout import FORMAT, MANIFEST, UNFINISHED, VERSION
from jaxfill.checkpoints.quantization import Quantization
from jaxfill.errors import JaxfillError
from jaxfill.models.fingerprint import Fingerprint
from jaxfill.models.host import Deferred

# These become paths, so none may lead out of the folder.
Name = Annotated[str, pydantic.StringConstraints(pattern=r"^\w[\w.-]*$")]
Hex = Annotated[str, pydantic.StringConstraints(pattern=r"^([0-9a-f]{8})*$")]


class Tensor(pydantic.BaseModel):
    shape: Annotated[tuple[pydantic.PositiveInt, ...], pydantic.Field(min_length=1)]
    dtype: Literal["float32", "bfloat16", "float16", "float8_e4m3fn", "int32"]
    crc32: int
    files: dict[Name, int]  # Sizes in bytes.
    chunk_crc32c: dict[Name, Hex] = {}  # By file. The first release did not record them.

    def open(self, folder: Path, sizes: Mapping[str, int]) -> Deferred:
        """Checks the files' `sizes` now, so that a partial copy is refused before hours of streaming."""
        stored = {}
        for name, expected in self.files.items():
            if (size := sizes.get(f"{folder.name}/{name}")) is None:
                raise zarr_arrays.damaged(folder / name, "the file is missing")
            if size != expected:
                raise zarr_arrays.damaged(folder / name, f"it has {size:,} bytes instead of {expected:,}")
            stored[name] = zarr_arrays.StoredFile(size, self.chunk_crc32c.get(name, ""))
        return zarr_arrays.open_array(folder, self.shape, np.dtype(self.dtype), stored)


class Rounding(pydantic.BaseModel):
    """What packing one weight as int4 did to it."""

    squared_error: float
    squared_norm: float


class Part(pydantic.BaseModel):
    """One Orbax checkpoint: a layer, or the two ends."""

    tensors: dict[Name, Tensor]
    source_crc32: dict[str, int]  # The same as the tensors' own, except for weights that were quantized.
    rounding: dict[str, Rounding]

    def open(self, folder: Path) -> dict[str, Deferred]:
        sizes = _sizes_in_subfolders(folder)
        return {name: tensor.open(folder / name, sizes) for name, tensor in self.tensors.items()}

    def verify(self, folder: Path) -> None:
        for name, found in slabs.checksums(self.open(folder)).items():
            if found != self.tensors[name].crc32:
                raise zarr_arrays.damaged(folder / name, "its checksum differs from the one recorded")


class Source(pydantic.BaseModel):
    name: str
    fingerprint: Fingerprint
    small_files: dict[Name, int]  # The CRC-32 of the config and of each tokenizer file.
    stamp: int  # Changes when any file of the source is touched.


class Manifest(pydantic.BaseModel):
    format: str = FORMAT
    version: int = VERSION
    written_by: str
    source: Source
    quantize: str | None  # What was asked for.
    quantization: Quantization  # How the weights are packed. config.json still describes the source.
    parts: dict[Name, Part] = {}

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        values = files.read_json(path)
        if not isinstance(values, dict) or values.get("format") != FORMAT:
            raise JaxfillError(f"{path} is not the manifest of a converted checkpoint.")
        if isinstance(version := values.get("version"), int) and version > VERSION:
            raise JaxfillError(
                f"{path.parent} has format version {version}, and this jaxfill reads up to {VERSION}. "
                "Upgrade jaxfill, or convert the model again into a new folder."
            )
        try:
            manifest = cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise JaxfillError(
                f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}."
            ) from error
        recorded = values.pop("checksum", None)  # The first release wrote none.
        if recorded not in (None, _checksum(values)):
            raise JaxfillError(
                f"{path} is damaged or was edited: it does not match its checksum. "
                "Copy it again, or convert the model again into a new folder."
            )
        return manifest

    @classmethod
    def of_finished(cls, folder: Path) -> "Manifest":
        if (folder / MANIFEST).is_file():
            return cls.read(folder / MANIFEST)
        if (folder / UNFINISHED).is_file():
            raise JaxfillError(
                f"The conversion in {folder} has not finished. Repeat `jaxfill convert` to resume it."
            )
        raise JaxfillError(
            f"{folder} is part of a converted checkpoint: it has no {MANIFEST}. Copy it again."
        )

    def write(self, path: Path) -> None:
        values = self.model_dump(mode="json")
        files.write_json(path, values | {"checksum": _checksum(values)})

    def check_small_files(self, folder: Path) -> None:
        """One changed digit in config.json makes another model, and nothing else would show it."""
        for name, expected in self.source.small_files.items():
            try:
                content = (folder / name).read_bytes()
            except FileNotFoundError:
                raise zarr_arrays.damaged(folder / name, "the file is missing") from None
            if zlib.crc32(content) != expected:
                raise zarr_arrays.damaged(folder / name, "it is not the file that was converted")

    def open_tensors(self, folder: Path) -> dict[str, Deferred]:
        return {
            name: array
            for part_name, part in self.parts.items()
            for name, array in part.open(folder / part_name).items()
        }


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def _sizes_in_subfolders(folder: Path) -> dict[str, int]:
    if files.is_remote(folder):
        return folder.sizes()  # type: ignore[attr-defined]
    found = (path for path in folder.glob("*/*") if path.is_file())
    return {f"{path.parent.name}/{path.name}": path.stat().st_size for path in found}
