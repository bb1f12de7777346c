"""The one-writer rule in a bucket, which has no locks.

A job raises a flag, an object with a name of its own, and then lists the flags. Listings are strongly consistent,
so of two jobs at least one sees the other. The holder rewrites its flag every few seconds, and a flag that has
stopped changing is a killed job's. Ages are differences of the bucket's own times, so no host's clock matters.
"""

import contextlib
import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from jaxfill.errors import JaxfillError, StorageError

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_RENEWALS = 6  # In one lease.

_held: dict[str, "_Lease"] = {}  # By the URL that each guards.


class _Lease:
    def __init__(self, flags: Any) -> None:
        self.flags, self.flag = flags, flags / uuid.uuid4().hex
        self.renewed, self.lost = 0.0, False
        self._renewing = threading.Lock()

    def raise_flag(self) -> None:
        start = time.time()  # Unlike the monotonic clock, this one runs while a machine is suspended.
        self.flag.write_bytes(b"", guarded=False)
        self.renewed = start

    def others(self) -> tuple[dict[str, float], list[str]]:
        """When each other live flag was last written, and the names of the dead ones."""
        listing = self.flags.listing().items()
        written = {name: (entry.get("LastModified") or entry["mtime"]).timestamp() for name, entry in listing}
        if (now := written.pop(self.flag.name, None)) is None:
            raise StorageError(f"{self.flags} does not list a file just written, so it cannot be locked.")
        live = {name: at for name, at in written.items() if now - at <= LEASE_SECONDS}
        return live, [name for name in written if name not in live]

    @property
    def in_doubt(self) -> bool:
        return time.time() - self.renewed > LEASE_SECONDS / 2

    def renew(self) -> None:
        """After a long pause, a successor has either removed this flag or is showing its own."""
        with self._renewing:
            doubted = self.in_doubt
            if self.lost or (doubted and not self.flag.exists()):
                self.lost = True
                return
            start = time.time()
            self.flag.write_bytes(b"", guarded=False)
            self.lost = (doubted or self.in_doubt) and bool(self.others()[0])
            self.renewed = start

    def renew_until(self, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / _RENEWALS):
            with contextlib.suppress(OSError):  # If this lasts, the next write finds the lease in doubt.
                self.renew()


@contextlib.contextmanager
def leased(flags: Any, target: Any, busy: JaxfillError) -> Iterator[None]:
    lease, released = _acquire(flags, target, busy), threading.Event()
    renewer = threading.Thread(target=lease.renew_until, args=(released,), daemon=True)
    renewer.start()
    _held[str(target).rstrip("/")] = lease
    try:
        yield
    finally:
        _held.pop(str(target).rstrip("/"), None)
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):  # It runs out by itself.
            lease.flag.unlink(missing_ok=True)


def require_held(path: Any) -> None:
    """Stops a job that was frozen or cut off for so long that another has taken its output over."""
    for target, lease in list(_held.items()):
        if str(path) == target or str(path).startswith((f"{target}/", f"{target}.")):
            if lease.in_doubt:
                lease.renew()
            if lease.lost:
                raise StorageError(f"Another job took {target} over while this one was paused or cut off.")


def _acquire(flags: Any, target: Any, busy: JaxfillError) -> _Lease:
    seen: dict[str, float] = {}
    while True:
        lease = _Lease(flags)  # A new name each time, so that only a holder's flag is ever seen to change.
        lease.raise_flag()
        live, dead = lease.others()
        if not live:
            for name in dead:
                (flags / name).unlink(missing_ok=True)
            return lease
        lease.flag.unlink(missing_ok=True)
        if any(seen.get(name, at) != at for name, at in live.items()):
            raise busy
        if not seen:
            logger.info(
                "%s is locked. Waiting up to %.0f s to see if its writer lives.", target, LEASE_SECONDS
            )
        seen |= live
        time.sleep(random.SystemRandom().uniform(0.5, 1.5) * LEASE_SECONDS / _RENEWALS / 2)
