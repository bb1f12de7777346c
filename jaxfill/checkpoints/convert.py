"""Turning a model into a self-contained Orbax checkpoint, a layer at a time."""

import dataclasses
import logging
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jaxfill
from jaxfill import files, processes
from jaxfill.checkpoints import destination, folders, quantizing
from jaxfill.checkpoints.checkpoint import Checkpoint, open_checkpoint
from jaxfill.checkpoints.layout import UNFINISHED, part_of
from jaxfill.checkpoints.manifest import Manifest, Part, Source
from jaxfill.checkpoints.orbax_parts import save_part
from jaxfill.checkpoints.slabs import checksums
from jaxfill.checkpoints.tensors import stored_parts
from jaxfill.errors import JaxfillError, StorageError
from jaxfill.files import PathLike
from jaxfill.progress import progress_bar

logger = logging.getLogger(__name__)

Weights = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Conversion:
    folder: Path
    size: int  # Of the weights on disk, in bytes.
    written: tuple[str, ...]  # The parts that this run wrote. The others were there already, and whole.
    errors: dict[str, float]  # The relative error of each weight that was quantized.
    error: float | None  # Of all of those together.


def convert(model: PathLike, out: PathLike, *, quantize: str | None = None) -> Conversion:
    """Converts a hub id, a Hugging Face folder or a converted checkpoint into the folder `out`.

    `quantize="int4"` packs the routed experts, or a dense model's projections. Calling this again resumes
    an unfinished conversion, and checks a finished one, rewriting only what is damaged.
    """
    if quantize not in (None, "int4"):
        raise JaxfillError(f"quantize must be 'int4' or None, not {quantize!r}.")
    if not str(out):
        raise JaxfillError("The output folder's name is empty.")
    folder = files.path(out)
    done = processes.by_writer(lambda: _convert(model, folder, quantize))
    return Conversion(folder, written=tuple(done.pop("written")), **done)


def _convert(model: PathLike, folder: Path, quantize: str | None) -> dict[str, Any]:
    destination.refuse_foreign(folder)  # Before any download.
    source = open_checkpoint(model)
    if source.folder.resolve() == folder.resolve():
        raise JaxfillError(f"{folder} is the source itself. Choose another folder.")
    to_pack, packing = quantizing.choose_weights(source) if quantize else (set(), source.quantization)
    parts, small_files = _parts(source.weights), folders.small_files(source.folder)
    manifest = Manifest(
        written_by=f"jaxfill {jaxfill.__version__}",
        source=_identify(source, small_files),
        quantize=quantize or source.quantized,
        quantization=packing,
    )
    with destination.claimed(folder) as earlier:
        if earlier and earlier.parts:
            destination.refuse_other_conversion(folder, earlier, manifest)
            manifest.parts = _reusable_parts(folder, earlier, manifest, parts)
        remaining = {name: weights for name, weights in parts.items() if name not in manifest.parts}
        if remaining:
            _write_parts(folder, manifest, remaining, to_pack)
        _copy(small_files, folder)
        destination.close(folder, manifest)
    return _summary(manifest) | {"written": list(remaining)}


def _parts(weights: Weights) -> dict[str, Weights]:
    parts: dict[str, Any] = {}
    for name, weight in weights.items():
        parts.setdefault(part_of(name), {})[name] = weight
    return parts


def _arrays(weights: Weights) -> dict[str, Any]:
    return {name: array for item in weights.items() for name, array in stored_parts(*item).items()}


def _identify(source: Checkpoint, small_files: dict[str, bytes]) -> Source:
    for name, sample in source.fingerprint.samples.items():
        if not all(map(math.isfinite, sample)):  # JSON cannot hold it, and nothing would ever match it.
            raise JaxfillError(f"Cannot convert {source.name}: {name} holds a NaN or an infinity.")
    return Source(
        name=source.name,
        fingerprint=source.fingerprint,
        small_files={name: zlib.crc32(content) for name, content in small_files.items()},
        stamp=_stamp(source.folder),
    )


def _stamp(folder: Path) -> int:
    if files.is_remote(folder):
        entries = sorted(folder.listing().items())  # type: ignore[attr-defined]
        touched: list[Any] = [
            (name, entry["size"], entry.get("ETag"), entry.get("generation")) for name, entry in entries
        ]
    else:
        stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.is_file()}
        touched = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    return zlib.crc32(repr(touched).encode())


def _reusable_parts(
    folder: Path, earlier: Manifest, wanted: Manifest, parts: dict[str, Weights]
) -> dict[str, Part]:
    reusable = {}
    with progress_bar("Checking", len(earlier.parts), "part") as bar:
        for name, part in earlier.parts.items():
            # A fingerprint samples the weights, so it misses an edit to one neuron. This reads them all.
            if earlier.source.stamp != wanted.source.stamp:
                for tensor, found in checksums(_arrays(parts.get(name, {}))).items():
                    if found != part.source_crc32.get(tensor):
                        raise destination.other_source(folder, earlier, f"their weights differ in {tensor}")
            try:
                part.verify(folder / name)
                reusable[name] = part
            except StorageError:
                raise
            except JaxfillError:
                logger.warning("%s is damaged, and will be written again.", folder / name)
            bar.update()
    return reusable


def _write_parts(folder: Path, manifest: Manifest, parts: dict[str, Weights], to_pack: set[str]) -> None:
    destination.reopen(folder, manifest, parts)
    shapes = {
        name: quantizing.packed_shapes(weight) if name in to_pack else weight
        for weights in parts.values()
        for name, weight in weights.items()
    }
    destination.require_space(
        folder, sum(math.prod(array.shape) * array.dtype.itemsize for array in _arrays(shapes).values())
    )
    done = len(manifest.parts)
    with progress_bar("Converting", done + len(parts), "part", initial=done) as bar:
        for name, weights in parts.items():
            manifest.parts[name] = _write_part(folder / name, weights, to_pack)
            manifest.write(folder / UNFINISHED)
            bar.update()


def _write_part(folder: Path, weights: Weights, to_pack: set[str]) -> Part:
    stored, rounding = dict(weights), {}
    for name in (name for name in weights if name in to_pack):
        stored[name], rounding[name] = quantizing.quantize_weight(name, weights[name])
    tensors = save_part(folder, _arrays(stored))
    replaced = checksums(_arrays({name: weights[name] for name in rounding}))
    source_crc32 = {
        name: replaced[name] if name in replaced else tensors[name].crc32 for name in _arrays(weights)
    }
    part = Part(tensors=tensors, source_crc32=source_crc32, rounding=rounding)
    part.verify(folder)
    return part


def _copy(small_files: dict[str, bytes], folder: Path) -> None:
    for name, content in small_files.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != content:
            files.write_bytes(folder / name, content)


def _summary(manifest: Manifest) -> dict[str, Any]:
    parts = manifest.parts.values()
    rounding = {name: each for part in parts for name, each in part.rounding.items()}
    return {
        "size": sum(sum(tensor.files.values()) for part in parts for tensor in part.tensors.values()),
        "errors": {name: quantizing.relative_error([each]) for name, each in rounding.items()},
        "error": quantizing.relative_error(rounding.values()) if rounding else None,
    }
