"""The host memory that this process can still take. Slurm and Kubernetes limit it through a control group."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available() -> int:
    return max(min([psutil.virtual_memory().available, *_room_in_groups()]), 0)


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
