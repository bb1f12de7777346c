"""Lens files. Ours are safetensors, with a format version, provenance and checksums in the header."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import numpy as np
import pydantic
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxfill import files
from jaxfill.errors import JaxfillError, StorageError
from jaxfill.files import PathLike
from jaxfill.lens.lens import Lens
from jaxfill.lens.provenance import Provenance
from jaxfill.lens.torch_files import PUBLISHED_SUFFIX, find_published_lens, read_torch_lens, write_torch_lens

FORMAT = "jaxfill-lens"
VERSION = 1
ARRAY_GROUPS = ("jacobians", "contrasts", "biases")
TORCH_SUFFIXES = (".pt", ".pth")
_ArrayName = Annotated[str, pydantic.StringConstraints(pattern=r"^(jacobians|contrasts|biases)\.[0-9]+$")]


class _Record(pydantic.BaseModel):
    target_layer: int
    provenance: Provenance
    checksums: Annotated[dict[_ArrayName, str], pydantic.Field(min_length=1)]


def load_lens(source: PathLike, model_name: str | None) -> Lens:
    path = files.path(source)
    if path.is_dir():
        raise JaxfillError(f"{source} is a folder. Give the lens file.")
    if not path.exists():
        if not isinstance(source, str) or not _could_be_on_hub(source):
            raise JaxfillError(f"There is no lens file {source}.")
        if model_name is None and len(path.parts) == 2:
            raise JaxfillError(
                f"To pick a lens from {source}, pass the model too: Lens.load({source!r}, model)."
            )
        path = find_published_lens(source, model_name or "")
    lens = _load_published(path) if path.suffix.lower() in TORCH_SUFFIXES else read_lens_file(path)
    if not lens.provenance.finished:
        raise JaxfillError(
            f"{source} is the saved state of an unfinished fit. Run the same fit again to finish it."
        )
    return lens


def _could_be_on_hub(source: str) -> bool:
    path = Path(source)
    return not (files.is_remote(source) or len(path.parts) < 2 or source[0] in "./~" or path.parent.exists())


def save_lens(lens: Lens, path: Path) -> None:
    tensors = {
        f"{group}.{layer}": array for group in ARRAY_GROUPS for layer, array in getattr(lens, group).items()
    }
    _require_finite(tensors, "This lens cannot be saved")
    try:
        if path.suffix.lower() in TORCH_SUFFIXES:
            _export(lens, path)
        else:
            _write(lens, tensors, path)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error}.") from error


def _write(lens: Lens, arrays: dict[str, np.ndarray], path: Path) -> None:
    tensors = {}
    for name, array in arrays.items():
        # Contrasts only give error estimates, unless a fit is to resume from them.
        coarse = name.startswith("contrasts.") and lens.provenance.finished
        tensors[name] = np.ascontiguousarray(array, ml_dtypes.bfloat16 if coarse else np.float32)
    checksums = {name: _tensor_checksum(tensor) for name, tensor in tensors.items()}
    record = _Record(
        target_layer=lens.target_layer, provenance=lens.provenance, checksums=checksums
    ).model_dump_json()
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "record": record,
        "record_checksum": _checksum(record.encode()),
    }
    with files.replacing(path) as scratch:
        try:
            save_file(tensors, scratch, header)
        except SafetensorError as error:
            raise files.os_error(error) from error


def read_lens_file(path: Path) -> Lens:
    try:
        with files.local_copy(path) as local, safe_open(local, "numpy") as file:
            record = _read_record(file.metadata() or {}, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except StorageError:
        raise
    except (SafetensorError, OSError, TypeError) as error:
        raise JaxfillError(f"{path} is not a readable lens file ({error}).") from error
    for name in sorted(tensors.keys() | record.checksums.keys()):
        if name not in tensors or _tensor_checksum(tensors[name]) != record.checksums.get(name):
            raise JaxfillError(f"{path} is damaged: {name} does not match its checksum.")
    groups: dict[str, Any] = {group: {} for group in ARRAY_GROUPS}
    for name in record.checksums:
        group, layer = name.split(".")
        groups[group][int(layer)] = tensors.pop(name).astype(np.float32, copy=False)
    return Lens(target_layer=record.target_layer, provenance=record.provenance, **groups)


def _read_record(header: dict[str, str], path: Path) -> _Record:
    if header.get("format") != FORMAT:
        raise JaxfillError(f"{path} is a safetensors file, but not a jaxfill lens.")
    if header.get("version") != str(VERSION):
        raise JaxfillError(
            f"{path} has lens format {header.get('version')}, and this jaxfill reads {VERSION}. Upgrade it."
        )
    if _checksum(header.get("record", "").encode()) != header.get("record_checksum"):
        raise JaxfillError(f"{path} is damaged: its provenance does not match its checksum.")
    try:
        return _Record.model_validate_json(header["record"])
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise JaxfillError(
            f"{path} records what this jaxfill cannot read ({'.'.join(map(str, first['loc']))}: {first['msg']}). "
            "If a newer one wrote it, upgrade."
        ) from error


def _export(lens: Lens, path: Path) -> None:
    if lens.biases:
        raise JaxfillError("The published .pt format cannot hold a lens with biases.")
    made = lens.provenance.model_copy(update={"first_half": 0})
    metadata: dict[str, Any] = {
        "target_layer": lens.target_layer,
        "skip_first": made.skip_first,
        FORMAT: made.model_dump_json(),
    }
    write_torch_lens(path, lens.jacobians, n_prompts=made.prompts or 0, metadata=metadata)


def _load_published(path: Path) -> Lens:
    stored = read_torch_lens(path)
    try:
        made = (
            Provenance.model_validate(json.loads(stored.metadata[FORMAT]))
            if FORMAT in stored.metadata
            else None
        )
    except (ValueError, TypeError) as error:
        raise JaxfillError(f"{path} is damaged: its provenance cannot be read.") from error
    if made is None:
        named = path.name.removesuffix(PUBLISHED_SUFFIX) if path.name.endswith(PUBLISHED_SUFFIX) else None
        model = stored.metadata.get("model_id") or named
        skip_first = Provenance().skip_first if stored.skip_first is None else stored.skip_first
        made = Provenance(model=model and str(model), prompts=stored.n_prompts, skip_first=skip_first)
    return Lens(stored.jacobians, -1 if stored.target_layer is None else stored.target_layer, made)


def _require_finite(tensors: dict[str, np.ndarray], complaint: str) -> None:
    for name, array in tensors.items():
        if not np.isfinite(array).all():
            raise JaxfillError(f"{complaint}: {name} is not finite.")


def _tensor_checksum(tensor: np.ndarray) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}:{_checksum(tensor.view(np.uint8))}"


def _checksum(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()
