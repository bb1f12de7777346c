"""This process's share of the host's memory."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# mallopt's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. The last is at the most that glibc allows.
_MALLOC_SETTINGS = {-1: 128 * 2**20, -2: 64 * 2**20, -3: 32 * 2**20}


def available() -> int:
    """What it can still take. Slurm and Kubernetes limit that through a control group."""
    return max(min([psutil.virtual_memory().available, *_room_in_groups()]), 0)


def keep_freed_pages() -> None:
    """Lets glibc reuse one call's scratch memory for the next. Faulting it in takes a fifth of a decoding step."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)


def _room_in_groups() -> Iterator[int]:
    """Under each limit of cgroup v2, from this process's group up. Cached files give way, so they count as room."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for own in (Path(line.removeprefix("0::/")) for line in lines if line.startswith("0::/")):
        for group in (_GROUPS / each for each in (own, *own.parents)):
            with contextlib.suppress(
                OSError, ValueError
            ):  # A group with no limit has no file, or the word "max".
                limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
                stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                yield limit - used + int(stat["active_file"]) + int(stat["inactive_file"])
