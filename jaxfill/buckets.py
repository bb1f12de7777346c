"""Paths in gs:// and s3:// buckets: universal_pathlib's, corrected where a bucket would mislead a caller.

Only `files.path` imports this, and only for a URL. Credentials and endpoints come from the drivers' own settings.
"""

import contextlib
import errno
import functools
import importlib.util
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from upath.extensions import ProxyUPath

from jaxfill import leases
from jaxfill.errors import JaxfillError, StorageError
from jaxfill.redaction import redacted

_DRIVERS = {"s3": "s3fs", "gs": "gcsfs"}
_SIGN_IN = {
    "s3": "AWS_PROFILE or AWS_ACCESS_KEY_ID, and AWS_ENDPOINT_URL for a store that is not Amazon's",
    "gs": "`gcloud auth application-default login` or GOOGLE_APPLICATION_CREDENTIALS",
}


class BucketPath(ProxyUPath):
    """A bucket has no folders, only names with slashes. An object appears whole or not at all."""

    __slots__ = ()

    # fsspec answers False to these on any error, so a dropped connection would pass for a missing result.
    def exists(self, **_: Any) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def mkdir(self, *_: Any, **__: Any) -> None:
        """There is nothing to make. The drivers would create a bucket whose name was misspelt."""

    def stat(self, **_: Any) -> Any:
        with self._explained():
            return super().stat()

    def iterdir(self) -> Iterator[Any]:
        return (self / name for name in self.listing())

    def glob(self, pattern: str, **options: Any) -> Iterator[Any]:
        with self._explained():
            return iter(list(super().glob(pattern, **options)))

    def listing(self) -> dict[str, dict[str, Any]]:
        """What the driver says of each entry, by name, from one request."""
        try:
            with self._explained():
                entries = self.fs.ls(self.path, detail=True)
        except FileNotFoundError:
            return {}
        return dict(self._below(entries))

    def sizes(self) -> dict[str, int]:
        """Of every file at any depth, by its path from here."""
        with self._explained():
            found = self.fs.find(self.path, detail=True).values()
        return {name: entry["size"] for name, entry in self._below(found) if not entry["name"].endswith("/")}

    def read_bytes(self) -> bytes:
        with self._explained():
            return self.fs.cat_file(self.path)

    def read_text(self, *decoding: Any, **named: Any) -> str:
        return io.TextIOWrapper(io.BytesIO(self.read_bytes()), *decoding, **named).read()

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Fetched side by side."""
        starts, ends = map(list, zip(*ranges, strict=True))
        with self._explained():
            pieces = self.fs.cat_ranges([self.path] * len(ranges), starts, ends, batch_size=32)
            for piece in pieces:
                if isinstance(piece, Exception):
                    raise piece
        if [len(piece) for piece in pieces] != [end - start for start, end in ranges]:
            raise StorageError(f"{self} changed its size while it was being read.")
        return pieces

    def write_bytes(self, data: bytes, *, guarded: bool = True) -> int:
        if guarded:
            leases.require_held(self)
        with self._explained(writing=True):
            self.fs.pipe_file(self.path, data)
        return len(data)

    def download(self, local: Path) -> None:
        with self._explained():
            self.fs.get_file(self.path, str(local))

    def upload(self, local: Path) -> None:
        leases.require_held(self)
        with self._explained(writing=True):
            self.fs.put_file(str(local), self.path)

    def unlink(self, missing_ok: bool = False) -> None:
        leases.require_held(self)
        with contextlib.suppress(*[FileNotFoundError] * missing_ok), self._explained():
            self.fs.rm_file(self.path)

    def remove_all(self) -> None:
        leases.require_held(self)
        with contextlib.suppress(FileNotFoundError), self._explained():
            if found := self.fs.find(self.path):
                self.fs.rm(found)

    def _below(self, entries: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        prefix = self.path.rstrip("/") + "/"
        for entry in entries:
            if entry["name"].startswith(prefix) and (name := entry["name"].removeprefix(prefix).strip("/")):
                yield name, entry

    def _kind(self) -> str | None:
        try:
            with self._explained():
                return self.fs.info(self.path)["type"]
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _explained(self, writing: bool = False) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if writing:
                raise StorageError(f"Cannot write {self}: there is no such bucket.") from None
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except JaxfillError:
            raise
        except Exception as error:  # Each driver has its own, and they quote URLs and headers.
            cause = redacted(" ".join(str(error).split())) or type(error).__name__
            raise StorageError(
                f"Cannot {'write' if writing else 'reach'} {self} ({cause}). "
                f"Check the connection and the credentials: {_SIGN_IN[self.protocol]}."
            ) from None


def path(url: str) -> Any:
    scheme, _, rest = url.partition("://")
    _require_driver(scheme)
    tidy = re.sub("/+", "/", rest).rstrip("/")
    # A cached listing would hide what another job has written since.
    return BucketPath(f"{scheme}://{tidy}", use_listings_cache=False)


@functools.cache
def _require_driver(scheme: str) -> None:
    if importlib.util.find_spec(driver := _DRIVERS[scheme]) is None:
        raise JaxfillError(f"{scheme}:// needs the package {driver}: pip install 'jaxfill[{scheme}]'.")
