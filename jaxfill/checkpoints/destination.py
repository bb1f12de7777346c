"""The folder that a conversion writes to: whether it may, and what an earlier run left there."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from jaxfill.checkpoints.layout import LOCK, MANIFEST, UNFINISHED
from jaxfill.checkpoints.manifest import Manifest
from jaxfill.errors import JaxfillError

_NOBODYS = (LOCK, "lost+found", ".DS_Store")
_SCRATCH = f".{UNFINISHED}.*.tmp"  # What a kill can leave before the first manifest is in place.


def refuse_foreign(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise JaxfillError(f"{folder} is a file. A converted checkpoint is a folder.")
    # One listing, since another converter may be renaming its manifest just now.
    entries = [
        entry for entry in folder.iterdir() if entry.name not in _NOBODYS and not entry.match(_SCRATCH)
    ]
    if entries and not any(entry.name in (MANIFEST, UNFINISHED) for entry in entries):
        raise JaxfillError(
            f"{folder} holds other files, such as {min(entries).name}. Choose a new or empty folder."
        )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[Manifest | None]:
    """Locks the folder, and yields the manifest of any earlier run. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise JaxfillError(f"Another conversion is writing to {folder}.") from error
    with lock:
        paths = (folder / name for name in (MANIFEST, UNFINISHED))
        yield next((Manifest.read(path) for path in paths if path.is_file()), None)


def refuse_other_conversion(folder: Path, earlier: Manifest, wanted: Manifest) -> None:
    old, new = earlier.source, wanted.source
    if found := old.fingerprint.difference(new.fingerprint):
        raise other_source(folder, earlier, found)
    for name in sorted(old.small_files.keys() | new.small_files.keys()):
        if old.small_files.get(name) != new.small_files.get(name):
            raise other_source(folder, earlier, f"they differ in {name}")
    if earlier.quantize != wanted.quantize:
        setting = f"with --quantize {earlier.quantize}" if earlier.quantize else "without --quantize"
        raise JaxfillError(
            f"{folder} holds a conversion made {setting}. Choose another folder, or delete it."
        )


def other_source(folder: Path, earlier: Manifest, difference: str) -> JaxfillError:
    return JaxfillError(
        f"{folder} holds a conversion of {earlier.source.name}, and this source differs: {difference}. "
        "Choose another folder, or delete it."
    )


def reopen(folder: Path, manifest: Manifest, parts: Iterable[str]) -> None:
    """Marks the checkpoint unfinished, and removes what a kill or a damaged copy left of these parts."""
    manifest.write(folder / UNFINISHED)
    (folder / MANIFEST).unlink(missing_ok=True)
    for scratch in folder.glob(".*.????????.tmp"):
        scratch.unlink()
    for part in parts:
        for leftover in (*folder.glob(part), *folder.glob(f"{part}.orbax-checkpoint-tmp*")):
            shutil.rmtree(leftover)


def require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise JaxfillError(
            f"{folder} has {free / 1e9:,.2f} GB free, and the conversion needs {needed / 1e9:,.2f} GB."
        )
