"""One attempt at a run: it takes the folder, and then reuses, resumes, begins or refuses.

Only a job's writer looks at the folder. The other processes are told what it found.

A *job* is one command together with its restarts. `--overwrite` replaces only what another job made, so a restart
keeps what its own job has finished.
"""

import contextlib
import datetime
import json
import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxfill import files, processes
from jaxfill.errors import JaxfillError, StorageError
from jaxfill.experiments import runs
from jaxfill.experiments.runs import HISTORY, MEASURING, STARTED, Json, Run
from jaxfill.redaction import redacted

logger = logging.getLogger(__name__)

JOURNAL = "journal"
_ADVICE = "Choose another --out, or pass --overwrite."


@contextlib.contextmanager
def holding(folder: Path, what: str = "run") -> Iterator[None]:
    """Makes this job the folder's one writer."""
    with contextlib.ExitStack() as stack:
        processes.by_writer(lambda: stack.enter_context(files.exclusive(folder, what, folder=True)))
        yield


def check_folder(folder: Path, experiment: str, settings: Mapping[str, Any], overwrite: bool) -> None:
    """Before the model loads, refuses a folder that is unwritable or in use, or whose run differs in `settings`."""

    def check() -> None:
        if not files.is_remote(folder):
            existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
                raise JaxfillError(f"Cannot write {folder}: {existing} is not a writable folder.")
        in_use = (folder / MEASURING).exists()
        with files.exclusive(folder, "run", folder=True) if in_use else contextlib.nullcontext():
            if not overwrite:
                _refuse_other(folder, experiment, settings)

    processes.by_writer(check)


@contextlib.contextmanager
def attempt(
    folder: Path, header: Json, *, code: str, flags: Json | None, overwrite: bool, job: str | None
) -> Iterator[Run | None]:
    """Yields the finished run if it is to be reused. Otherwise `folder / MEASURING` is ready for the work."""
    with holding(folder):
        stored = processes.by_writer(lambda: _begin(folder, header, code, flags, overwrite, job))
        try:
            yield Run(**stored) if stored else None
        except Exception:
            # With nothing measured, the settings that failed must not stand in the way of better ones.
            with contextlib.suppress(OSError):
                if processes.is_writer() and not _has_work(folder / MEASURING):
                    files.remove(folder / MEASURING)
            raise
        processes.by_writer(lambda: _end(folder))


def store(folder: Path, run: Run) -> None:
    """Makes what was measured the folder's run."""

    def write() -> None:
        staging = folder / MEASURING
        # A copy is moved, so that until the attempt ends a restart can tell that the run is its own job's.
        files.write_bytes(staging / HISTORY, (staging / STARTED).read_bytes())
        runs.write_run(folder, run, MEASURING, _names(staging) - {JOURNAL, STARTED, runs.RECORDS})
        files.remove(staging / JOURNAL)

    processes.by_writer(write)


def _begin(
    folder: Path, header: Json, code: str, flags: Json | None, overwrite: bool, job: str | None
) -> Json | None:
    runs.settle(folder)
    staging, settings = folder / MEASURING, header["settings"]
    identity = {"experiment": header["experiment"], "settings": settings, "code": code}
    if not overwrite:
        _refuse_other(folder, header["experiment"], settings)
    earlier = runs.read_if_sound(staging / STARTED) or {}
    resumes = identity.items() <= earlier.items()
    job = job or (earlier["job"] if resumes else uuid.uuid4().hex)
    is_own = (identity | {"job": job}).items() <= (runs.read_if_sound(folder / HISTORY) or {}).items()
    if is_own or (not overwrite and runs.has_run(folder)):
        with _advising():
            stored = runs.read_run(folder)
        again = (
            "This job wrote it before it was interrupted." if overwrite else "--overwrite measures it again."
        )
        logger.info("%s holds this run already. %s", folder, again)
        return vars(stored)
    if resumes:
        logger.info("Resuming the unfinished run in %s.", folder)
    else:
        if earlier.get("settings") == settings:
            logger.info("The code or its libraries have changed, so the run in %s starts again.", folder)
        files.remove(staging)
    this = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "flags": redacted(flags),
        "versions": header["versions"],
        "hardware": header["hardware"],
    }
    history = {"job": job, "attempts": [*(earlier["attempts"] if resumes else []), this]}
    runs.write_checked(staging / STARTED, {"format_version": runs.FORMAT_VERSION} | identity | history)
    return None


def _end(folder: Path) -> None:
    """An unfinished replacement of a reused run is another job's, and stays."""
    started, finished = (
        runs.read_if_sound(path) for path in (folder / MEASURING / STARTED, folder / HISTORY)
    )
    if started is None or started == finished:
        files.remove(folder / MEASURING)


def _has_work(staging: Path) -> bool:
    return any(name != JOURNAL or _names(staging / JOURNAL) for name in _names(staging) - {STARTED})


def _names(folder: Path) -> set[str]:
    """Without locks and scratch files."""
    return {each.name for each in folder.iterdir() if not each.name.startswith(".")}


def _refuse_other(folder: Path, experiment: str, settings: Mapping[str, Any]) -> None:
    with _advising():
        if runs.has_run(folder):
            kind, stored = "a run", runs.read_summary(folder)
        elif (started := folder / MEASURING / STARTED).exists():
            kind, stored = "an unfinished run", runs.read_checked(started)
        else:
            return
        theirs = {"experiment": stored.get("experiment", experiment)} | stored["settings"]
        if found := next(_differences(theirs, {"experiment": experiment, **settings}), None):
            raise JaxfillError(f"{folder} holds {kind} with other settings: {found}.")


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            yield from _differences(stored[key], value)
        if stored.get(key) != value:
            yield f"its {key} is {json.dumps(stored.get(key))}, not {json.dumps(value)}"


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except StorageError:  # The run may be sound.
        raise
    except JaxfillError as error:
        raise JaxfillError(f"{error} {_ADVICE}") from error
