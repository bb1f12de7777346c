"""File handling that every stored format shares, on a disk or in a bucket."""

import contextlib
import errno
import glob
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError, StorageError

PathLike = str | os.PathLike[str]

FOLDER_LOCK = ".jaxfill.lock"
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
_BUCKET_URL = re.compile(r"(gs|s3)://[\w.-]+(/[^?#*\[\]]*)?")
_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "the file is over the size limit (see `ulimit -f`)",
}


def path(location: PathLike) -> Path:
    """A `Path`, or for a gs:// or s3:// URL a path with the same methods, which `os` and `Path()` reject."""
    if not is_remote(location):
        return Path(location).expanduser()
    from jaxfill import buckets

    return buckets.path(str(location))


def is_remote(location: PathLike) -> bool:
    """Refuses any URL but a bucket's. The messages never repeat one, since it may hold a secret."""
    if not (scheme := _SCHEME.match(str(location))):
        return False
    if _BUCKET_URL.fullmatch(str(location)):
        return True
    if scheme[1].lower() not in ("gs", "s3"):
        raise JaxfillError(f"{scheme[1]}:// is not supported. Give a local path, or a gs:// or s3:// URL.")
    raise JaxfillError(
        f"A bucket's URL is the text {scheme[1].lower()}://BUCKET/PATH, with two slashes and none of ?#*[]. "
        "It cannot hold credentials: those come from the environment."
    )


@contextlib.contextmanager
def replacing(location: PathLike) -> Iterator[Path]:
    """Yields a local scratch file that takes `location`'s place on success, so a kill never leaves half a file."""
    target = path(location)
    with scratch_folder(target) as folder:
        scratch = folder / target.name
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        if is_remote(target):
            target.upload(scratch)  # type: ignore[attr-defined]
            return
        scratch.chmod(mode)  # Some writers make their files private, whatever the user's umask.
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)


@contextlib.contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """A local folder in which to prepare `target`. It also catches the temporary files of other libraries."""
    home, prefix = _scratch_place(target.parent)
    folder = home / f"{prefix}{target.name}.{uuid.uuid4().hex[:8]}.tmp"
    with needing_room(target):
        home.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700 if is_remote(target) else 0o777)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_scratch(folder: Path, name: str | None = None) -> None:
    """Removes what killed writers of `folder / name`, or of anything in `folder`, left. Hold the lock first."""
    home, prefix = _scratch_place(folder)
    for leftover in home.glob(f"{prefix}{glob.escape(name) if name else '*'}.{'[0-9a-f]' * 8}.tmp"):
        remove(leftover)


def remove(target: Path) -> None:
    """A file or a whole folder, if it is there."""
    if is_remote(target):
        target.remove_all()  # type: ignore[attr-defined]
    elif target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    else:
        target.unlink(missing_ok=True)


@contextlib.contextmanager
def local_copy(source: Path) -> Iterator[Path]:
    """For libraries that read only local files. A local file is not copied."""
    if not is_remote(source):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="jaxfill-") as folder:
        source.download(Path(folder, source.name))  # type: ignore[attr-defined]
        yield Path(folder, source.name)


@contextlib.contextmanager
def exclusive(location: PathLike, what: str, *, folder: bool = False) -> Iterator[None]:
    """Makes this process the one writer of a file or `folder`, and clears away a killed writer's scratch.

    `what` names the job, as in "Another fit is writing ...". A kill frees the lock. Taking it also shows, before
    hours of work, that the place can be written to. In a job of several processes, only the writer takes it.
    """
    target = path(location)
    lock = target / FOLDER_LOCK if folder else target.with_name(f".{target.name}.lock")
    busy = JaxfillError(f"Another {what} is writing {target}. Wait for it, or choose another output.")
    if is_remote(target):
        from jaxfill.leases import leased

        held = leased(lock, target, busy)
    else:
        held = _locked(lock, target, busy)
    with held:
        remove_scratch(lock.parent, None if folder else target.name)
        yield


def write_bytes(location: PathLike, content: bytes) -> None:
    if is_remote(location):
        path(location).write_bytes(content)
        return
    with replacing(location) as scratch:
        scratch.write_bytes(content)


def write_text(location: PathLike, text: str) -> None:
    write_bytes(location, text.encode())


def write_json(location: PathLike, value: Any) -> None:
    write_text(location, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(location: PathLike) -> Any:
    try:
        return json.loads(path(location).read_bytes())
    except StorageError:
        raise
    except OSError as error:
        raise JaxfillError(f"Cannot read {location}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise JaxfillError(f"{location} is not valid JSON: {error}.") from error


def refuse_existing(location: PathLike, overwrite: bool) -> None:
    if path(location).exists() and not overwrite:
        raise JaxfillError(f"{location} exists already. Choose another output, or pass --overwrite.")


@contextlib.contextmanager
def needing_room(target: Path) -> Iterator[None]:
    """Says what to change if writing `target` runs out of room."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        cure = "Make room and run the same command again, or choose another output"
        if is_remote(target):
            cure = f"It is prepared in {tempfile.gettempdir()}: make room there, or set TMPDIR, and run again"
        raise StorageError(
            f"Cannot write {target}: {_NO_ROOM[error.errno]}. What was saved before is kept. {cure}."
        ) from error


def os_error(error: Exception) -> OSError:
    """Libraries in C++ and Rust give the system's error only as text."""
    code = next((code for code in _NO_ROOM if os.strerror(code) in str(error)), errno.EIO)
    return OSError(code, str(error))


@contextlib.contextmanager
def _locked(lock: Path, target: Path, busy: JaxfillError) -> Iterator[None]:
    import filelock

    try:
        with needing_room(target):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise busy from None
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {target}: {error.strerror}.") from error
    with held:
        yield


def _scratch_place(folder: Path) -> tuple[Path, str]:
    """Where the scratch for a folder's files goes, and how its names begin. A rename cannot leave its disk."""
    if is_remote(folder):
        return Path(tempfile.gettempdir()), f"jaxfill-{zlib.crc32(str(folder).rstrip('/').encode()):08x}."
    return folder, "."
