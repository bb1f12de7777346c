"""Run folders: `records.jsonl`, with one row a trial, and `summary.json`, which says how they were made.

Several files cannot be replaced in one step, so a new run is first written whole to a staging folder, its summary
last. From that moment it is the folder's run: readers take each file from wherever it is, and the files are moved
into place by this writer or, after a kill, by the next.
"""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from jaxfill import files
from jaxfill.errors import JaxfillError, StorageError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SUMMARY, RECORDS, HISTORY = "summary.json", "records.jsonl", "run.json"
# Two staging folders, so that a finished run can be regraded while its replacement is unfinished.
MEASURING, GRADING = "run.partial", "grades.partial"
STARTED = "started.json"  # In MEASURING from the start. It becomes HISTORY.
_STAGED_SUMMARY = "summary.ready"
CHECKSUM_KEYS = {"contents", "sha256"}  # Added to a summary on writing, and taken off on reading.
_DEEPEST = 3  # A study's MODEL/PROTOCOL/EXPERIMENT.

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    summary: Json
    records: list[Json]


def run_folder(out: files.PathLike, experiment: str) -> Path:
    return files.path(out) / experiment


def write_run(folder: Path, run: Run, staging: str = GRADING, kept: Iterable[str] = ()) -> None:
    """Replaces the folder's run, all at once. `kept` names files in `staging` that go with it. Hold the lock."""
    settle(folder)
    digest = hashlib.sha256()
    with files.replacing(folder / staging / RECORDS) as scratch, scratch.open("wb") as file:
        for row in run.records:
            line = json.dumps(row, ensure_ascii=False, allow_nan=False).encode() + b"\n"
            digest.update(line)
            file.write(line)
    contents = {"records": len(run.records), "records_sha256": digest.hexdigest(), "files": sorted(kept)}
    write_checked(folder / staging / _STAGED_SUMMARY, run.summary | {"contents": contents})
    settle(folder)


def settle(folder: Path) -> None:
    """Moves a staged run into place. It can be cut short anywhere and begun again."""
    if staging := _staging(folder):
        summary = read_if_sound(staging / _STAGED_SUMMARY)  # A damaged one is for readers to refuse.
        kept = summary["contents"]["files"] if summary else []
        # So that other programs never find the old summary beside the new records.
        (folder / SUMMARY).unlink(missing_ok=True)
        for name in {RECORDS, *kept} & {each.name for each in staging.iterdir()}:
            _move(staging / name, folder / name)
        _move(staging / _STAGED_SUMMARY, folder / SUMMARY)
    files.remove(folder / GRADING)


def has_run(folder: Path) -> bool:
    """Whether anything of a finished run is there, sound or not."""
    return any(current(folder, name).exists() for name in (SUMMARY, RECORDS))


def current(folder: Path, name: str) -> Path:
    """Where one of the finished run's files is."""
    staging = _staging(folder)
    staged = staging and staging / (_STAGED_SUMMARY if name == SUMMARY else name)
    return staged if staged and staged.exists() else folder / name


def runs_in(root: Path) -> tuple[list[Path], list[Path]]:
    """The folders with a finished run, and those with only an unfinished one, at or below `root`."""
    finished = (SUMMARY, RECORDS, f"{MEASURING}/{_STAGED_SUMMARY}", f"{GRADING}/{_STAGED_SUMMARY}")
    started = f"{MEASURING}/{STARTED}"
    patterns = ["*/" * depth + name for depth in range(_DEEPEST + 1) for name in (*finished, started)]
    if files.is_remote(root):  # One request, where each pattern would need many.
        found = set(map(PurePosixPath, root.sizes()))  # type: ignore[attr-defined]
    else:
        found = {PurePosixPath(path.relative_to(root)) for each in patterns for path in root.glob(each)}

    def holding(names: Iterable[str]) -> set[tuple[str, ...]]:
        ends = [PurePosixPath(name).parts for name in names]
        folders = {
            path.parts[: -len(end)] for path in found for end in ends if path.parts[-len(end) :] == end
        }
        return {parts for parts in folders if len(parts) <= _DEEPEST and not {MEASURING, GRADING} & {*parts}}

    done = holding(finished)
    begun = holding([started]) - done
    return [root.joinpath(*parts) for parts in sorted(done)], [
        root.joinpath(*parts) for parts in sorted(begun)
    ]


def finished_runs(folder: files.PathLike) -> list[Path]:
    """The runs in one experiment's folder, in the --out of `jaxfill run`, or in that of `jaxfill study`."""
    finished, unfinished = runs_in(files.path(folder))
    if not finished:
        reason = f"{unfinished[0]} is unfinished" if unfinished else f"it has no {SUMMARY}"
        raise JaxfillError(f"{folder} holds no finished run: {reason}.")
    for each in unfinished:
        logger.warning("Leaving out %s, which is unfinished. Run its command again to finish it.", each)
    return finished


def read_summary(folder: files.PathLike) -> Json:
    return _summary_and_contents(files.path(folder))[0]


def read_run(folder: files.PathLike) -> Run:
    """Reads and checks one experiment's folder, such as `DIR/audit`."""
    folder = files.path(folder)
    summary, contents = _summary_and_contents(folder)
    if (history := current(folder, HISTORY)).exists():
        read_checked(history)
    if not (path := current(folder, RECORDS)).exists():
        raise JaxfillError(f"{folder} is damaged: it has no {RECORDS}.")
    lines = path.read_bytes().splitlines()  # Git may have changed the line ends.
    if contents and len(lines) != contents["records"]:
        raise JaxfillError(
            f"{path} is cut short or another run's: it has {len(lines):,} rows, not {contents['records']:,}."
        )
    if contents and _sha256(b"\n".join([*lines, b""])) != contents["records_sha256"]:
        raise JaxfillError(f"{path} is damaged, edited or another run's: it does not match its checksum.")
    try:
        records = list(map(json.loads, lines))
    except (ValueError, RecursionError) as error:
        raise JaxfillError(f"{path} is damaged: a row is not valid JSON ({error}).") from error
    if not all(isinstance(record, dict) for record in records):
        raise JaxfillError(f"{path} does not hold the records of a jaxfill run.")
    return Run(summary, records)


def write_checked(path: Path, value: Json) -> None:
    files.write_json(path, value | {"sha256": checksum(value)})


def read_checked(path: Path) -> Json:
    value = files.read_json(path)
    if not isinstance(value, dict) or "sha256" not in value:
        raise JaxfillError(f"{path} is damaged, or is not jaxfill's: it has no checksum.")
    return _verified(value, path)


def read_if_sound(path: Path) -> Json | None:
    """For a file that is about to be replaced, and matters only if it can be trusted."""
    try:
        return read_checked(path)
    except StorageError:
        raise
    except JaxfillError:
        return None


def checksum(value: Any) -> str:
    """Of the values, so that it outlasts a change of layout or line ends."""
    return _sha256(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def _summary_and_contents(folder: Path) -> tuple[Json, Json | None]:
    if not (path := current(folder, SUMMARY)).exists():
        raise JaxfillError(f"{folder} holds no finished run: it has no {SUMMARY}.")
    summary = files.read_json(path)
    if not isinstance(summary, dict) or not isinstance(summary.get("settings"), dict):
        raise JaxfillError(f"{path} is not the summary of a jaxfill run.")
    if (version := summary.get("format_version")) != FORMAT_VERSION:
        raise JaxfillError(f"{path} has format version {version}, but this jaxfill reads {FORMAT_VERSION}.")
    if summary.keys() & CHECKSUM_KEYS:  # The first runs were written with neither.
        summary = _verified(summary, path)
    return summary, summary.pop("contents", None)


def _verified(value: Json, path: Path) -> Json:
    if value.pop("sha256", None) != checksum(value):
        raise JaxfillError(f"{path} is damaged or edited: it does not match its checksum.")
    return value


def _staging(folder: Path) -> Path | None:
    stagings = (folder / name for name in (MEASURING, GRADING))
    return next((each for each in stagings if (each / _STAGED_SUMMARY).exists()), None)


def _move(source: Path, target: Path) -> None:
    if not files.is_remote(source):
        source.replace(target)
        return
    with files.local_copy(source) as copy:
        target.upload(copy)  # type: ignore[attr-defined]
    source.unlink()


def _sha256(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
