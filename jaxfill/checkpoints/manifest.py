"""The record of a converted checkpoint: where it came from, and every tensor that it should hold."""

from pathlib import Path
from typing import Literal

import numpy as np
import pydantic

from jaxfill.checkpoints import zarr_arrays
from jaxfill.checkpoints.layout import FORMAT, MANIFEST, UNFINISHED, VERSION
from jaxfill.checkpoints.quantization import Quantization
from jaxfill.errors import JaxfillError
from jaxfill.files import read_json, write_json
from jaxfill.models.fingerprint import Fingerprint
from jaxfill.models.host import Deferred


class Tensor(pydantic.BaseModel):
    shape: tuple[int, ...]
    dtype: Literal["float32", "bfloat16", "float16", "float8_e4m3fn", "int32"]
    crc32: int
    files: dict[str, int]  # Sizes in bytes.

    def open(self, folder: Path) -> Deferred:
        """Checks the files' sizes now, so that a partial copy is refused before hours of streaming."""
        for name, expected in self.files.items():
            path = folder / name
            if not path.is_file():
                raise zarr_arrays.damaged(path, "the file is missing")
            if (size := path.stat().st_size) != expected:
                raise zarr_arrays.damaged(path, f"it has {size:,} bytes instead of {expected:,}")
        return zarr_arrays.open_array(folder, self.shape, np.dtype(self.dtype))


class Rounding(pydantic.BaseModel):
    """What packing one weight as int4 did to it."""

    squared_error: float
    squared_norm: float


class Part(pydantic.BaseModel):
    """One Orbax checkpoint: a layer, or the two ends."""

    tensors: dict[str, Tensor]
    source_crc32: dict[str, int]  # The same as the tensors' own, except for weights that were quantized.
    rounding: dict[str, Rounding]

    def verify(self, folder: Path) -> None:
        for name, tensor in self.tensors.items():
            if zarr_arrays.checksum(tensor.open(folder / name)) != tensor.crc32:
                raise zarr_arrays.damaged(folder / name, "its checksum differs from the one recorded")


class Source(pydantic.BaseModel):
    name: str
    fingerprint: Fingerprint
    small_files: dict[str, int]  # The CRC-32 of the config and of each tokenizer file.
    stamp: int  # Changes when any file of the source is touched.


class Manifest(pydantic.BaseModel):
    format: str = FORMAT
    version: int = VERSION
    written_by: str
    source: Source
    quantize: str | None  # What was asked for.
    quantization: Quantization  # How the weights are packed. config.json still describes the source.
    parts: dict[str, Part] = {}

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        values = read_json(path)
        if not isinstance(values, dict) or values.get("format") != FORMAT:
            raise JaxfillError(f"{path} is not the manifest of a converted checkpoint.")
        if isinstance(version := values.get("version"), int) and version > VERSION:
            raise JaxfillError(
                f"{path.parent} has format version {version}, and this jaxfill reads up to {VERSION}. "
                "Upgrade jaxfill, or convert the model again into a new folder."
            )
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise JaxfillError(
                f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}."
            ) from error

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
        write_json(path, self.model_dump(mode="json"))

    def open_tensors(self, folder: Path) -> dict[str, Deferred]:
        return {
            name: tensor.open(folder / part_name / name)
            for part_name, part in self.parts.items()
            for name, tensor in part.tensors.items()
        }
