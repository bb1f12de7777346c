"""Run folders: `records.jsonl`, with one row a trial, and `summary.json`, which says how they were made.

The summary is written last, so a folder that has one is complete.
"""

import dataclasses
import hashlib
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxfill
from jaxfill import files
from jaxfill.errors import JaxfillError

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens

FORMAT_VERSION = 1
SUMMARY, RECORDS = "summary.json", "records.jsonl"
_DIGEST_LENGTH = 16

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    summary: Json
    records: list[Json]


def describe(experiment: str, model: Any, lens: "Lens | None", sets: str, settings: Json) -> Json:
    """The start of every summary. Two runs are the same run if their `settings` are equal.

    `model` is a Model, or the stand-in from an experiment's `load_ends`.
    """
    import jax

    from jaxfill.models.model import Model

    whole = isinstance(model, Model)
    return {
        "format_version": FORMAT_VERSION,
        "experiment": experiment,
        "settings": {
            "model": model.name,
            "model_digest": _digest(dataclasses.asdict(model.origin.fingerprint) if whole else model.digest),
            "dtype": str(model.dtype) if whole else None,
            "quantized": model.origin.quantized if whole else None,
            "lens_digest": lens and _lens_digest(lens),
            **settings,
            "jaxfill_version": jaxfill.__version__,  # Another version may measure otherwise.
        },
        "sets": sets,
        "lens": lens
        and {
            "label": lens.label,
            "quick": lens.quick,
            "skip_first": lens.provenance.skip_first,
            "split_half_errors": {str(layer): error for layer, error in lens.split_half_errors().items()},
        },
        "versions": {
            "jaxfill": jaxfill.__version__,
            "jax": jax.__version__,
            "python": platform.python_version(),
            "device": jax.local_devices()[0].device_kind,
        },
    }


def run_folder(out: files.PathLike, experiment: str) -> Path:
    return Path(out).expanduser() / experiment


def check_folder(folder: Path, settings: Mapping[str, Any], overwrite: bool) -> None:
    """Before the work, refuses a folder that cannot be written or whose run differs in any of `settings`."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise JaxfillError(f"Cannot write {folder}: {existing} is not a writable folder.")
    if overwrite or not (folder / SUMMARY).exists():
        return
    advice = "Choose another --out, or pass --overwrite."
    try:
        stored = read_summary(folder)["settings"]
    except JaxfillError as error:
        raise JaxfillError(f"{error} {advice}") from error
    for key, value in settings.items():
        if stored.get(key) != value:
            raise JaxfillError(
                f"{folder} holds a run with other settings: its {key} is {json.dumps(stored.get(key))}, "
                f"not {json.dumps(value)}. {advice}"
            )


def is_writer() -> bool:
    """Every host has the same results, so the first alone stores them."""
    import jax

    return jax.process_index() == 0


def write_run(folder: Path, run: Run, overwrite: bool) -> None:
    if not is_writer():
        return
    check_folder(folder, run.summary["settings"], overwrite)  # Another run may have finished meanwhile.
    with files.replacing(folder / RECORDS) as scratch:
        with scratch.open("w", encoding="utf-8") as file:
            file.writelines(
                json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in run.records
            )
        (folder / SUMMARY).unlink(missing_ok=True)  # The old summary must never describe the new records.
    files.write_json(folder / SUMMARY, run.summary)


def finished_runs(folder: files.PathLike) -> list[Path]:
    """The runs in one experiment's folder, in the --out of `jaxfill run`, or in that of `jaxfill study`."""
    root = Path(folder).expanduser()
    found = sorted(path.parent for depth in range(3) for path in root.glob("*/" * depth + SUMMARY))
    if not found:
        raise JaxfillError(f"{folder} holds no finished run: it has no {SUMMARY}.")
    return found


def read_summary(folder: files.PathLike) -> Json:
    path = Path(folder).expanduser() / SUMMARY
    if not path.exists():
        raise JaxfillError(f"{folder} holds no finished run: it has no {SUMMARY}.")
    summary = files.read_json(path)
    if not isinstance(summary, dict) or not isinstance(summary.get("settings"), dict):
        raise JaxfillError(f"{path} is not the summary of a jaxfill run.")
    if (version := summary.get("format_version")) != FORMAT_VERSION:
        raise JaxfillError(f"{path} has format version {version}, but this jaxfill reads {FORMAT_VERSION}.")
    return summary


def read_run(folder: files.PathLike) -> Run:
    """Reads one experiment's folder, such as `DIR/audit`."""
    summary, path = read_summary(folder), Path(folder).expanduser() / RECORDS
    try:
        with path.open("rb") as file:
            return Run(summary, [json.loads(line) for line in file])
    except (OSError, ValueError) as error:
        raise JaxfillError(f"Cannot read {path}: {error}.") from error


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def _lens_digest(lens: "Lens") -> str:
    """Of the numbers, so that a lens has the same digest in memory and in any file that keeps them."""
    digest = hashlib.sha256(repr((lens.layers, sorted(lens.biases), lens.target_layer)).encode())
    for arrays in (lens.jacobians, lens.biases):
        for layer in sorted(arrays):
            digest.update(arrays[layer].astype("<f4", order="C", copy=False).data)
    return digest.hexdigest()[:_DIGEST_LENGTH]
