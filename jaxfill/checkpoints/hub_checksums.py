"""The one check of a Hugging Face file's numbers that there is: the hub's cache names weights by their SHA-256."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxfill import files
from jaxfill.checkpoints.parallel import in_parallel
from jaxfill.errors import JaxfillError
from jaxfill.progress import progress_bar

_BLOB = re.compile(r"(^|/)blobs/([0-9a-f]{64})$")


def verify_cached(paths: Iterable[Path]) -> None:
    """Hashes each file that is in the hub's cache once, and again whenever it has been written to."""
    blobs = {path: blob for path in paths if (blob := _blob(path))}
    if not blobs or not (marks := _marks()):
        return
    stamps = {path: f"{(stat := path.stat()).st_size} {stat.st_mtime_ns}" for path in blobs}
    due = [path for path in blobs if not _holds(marks / blobs[path].name, stamps[path])]

    def verify(path: Path) -> None:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != blobs[path].name:
                raise JaxfillError(
                    f"{path} is damaged or was edited: its SHA-256 is not the hub's. "
                    f"Delete {blobs[path]}, and it will be downloaded again."
                )
        with contextlib.suppress(OSError):  # Without the mark, the next run only hashes it again.
            files.write_text(marks / blobs[path].name, stamps[path])
        bar.update()

    if due:
        with progress_bar("Checking the download", len(due), "file") as bar:
            in_parallel(verify, due)


def _blob(path: Path) -> Path | None:
    if files.is_remote(path) or not path.is_symlink() or not _BLOB.search(path.readlink().as_posix()):
        return None
    return Path(os.path.normpath(path.parent.resolve() / path.readlink()))


def _marks() -> Path | None:
    """Beside the cache, so that hosts that share it check it once. If that is read-only, every run would have to."""
    import huggingface_hub

    try:
        folder = huggingface_hub.cached_assets_path("jaxfill", namespace="verified")
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def _holds(mark: Path, stamp: str) -> bool:
    return mark.is_file() and mark.read_bytes() == stamp.encode()
