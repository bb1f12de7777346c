"""The folder that a conversion writes to: whether it may, and what an earlier run left there."""

import contextlib
import fnmatch
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxfill import files
from jaxfill.checkpoints.layout import MANIFEST, UNFINISHED
from jaxfill.checkpoints.manifest import Manifest
from jaxfill.errors import JaxfillError

_NOBODYS = (files.FOLDER_LOCK, "lost+found", ".DS_Store")
_SCRATCH = f".{UNFINISHED}.*.tmp"  # What a kill can leave before the first manifest is in place.


def refuse_foreign(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise JaxfillError(f"{folder} is a file. A converted checkpoint is a folder.")
    # One listing, since another converter may be replacing its manifest just now.
    names = {entry.name for entry in folder.iterdir()}
    names -= {*_NOBODYS, *fnmatch.filter(names, _SCRATCH)}
    if names and not names & {MANIFEST, UNFINISHED}:
        raise JaxfillError(f"{folder} holds other files, such as {min(names)}. Choose a new or empty folder.")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[Manifest | None]:
    """Locks the folder, and yields the manifest of any earlier run. The lock dies with the process."""
    with files.exclusive(folder, "conversion", folder=True):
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
    names = {entry.name for entry in folder.iterdir()}
    for part in parts:
        for leftover in names & {part, *fnmatch.filter(names, f"{part}.orbax-checkpoint-tmp*")}:
            files.remove(folder / leftover)


def close(folder: Path, manifest: Manifest) -> None:
    """Marks the checkpoint finished. If a kill leaves both manifests, the finished one counts."""
    if not (folder / MANIFEST).is_file():
        manifest.write(folder / MANIFEST)
    (folder / UNFINISHED).unlink(missing_ok=True)


def require_space(folder: Path, needed: int) -> None:
    if not files.is_remote(folder) and needed > (free := shutil.disk_usage(folder).free):
        raise JaxfillError(
            f"{folder} has {free / 1e9:,.2f} GB free, and the conversion needs {needed / 1e9:,.2f} GB. "
            "Make room and run the same command again, or choose another output."
        )
