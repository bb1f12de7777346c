"""Runs a job's processes on this machine, or on other hosts through ssh, and waits for them."""

import contextlib
import dataclasses
import json
import logging
import os
import queue
import random
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from jaxfill import processes
from jaxfill.errors import JaxfillError
from jaxfill.launching import keeper
from jaxfill.launching.job import MISTAKES, PORTS, Job, shell_word

logger = logging.getLogger(__name__)

_SSH_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=15")
_SSH_FAILED = 255
_LINGERING_SECONDS = 2  # Processes that can still reach each other exit together, so later ones are stuck.
_PAUSE_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Hosts:
    """One name for each process. Every host has this working folder, and jaxfill for `python`."""

    names: Sequence[str]
    ssh: Sequence[str] = ("ssh",)
    python: str = sys.executable
    coordinator: str | None = None  # HOST:PORT, by which the others reach the first.
    forwarded: Sequence[str] = ()  # Variables to copy from this environment.


def run(job: Job, hosts: Hosts | None = None) -> int:
    """Returns the job's exit status. The processes write to this one's standard output and error.

    run(Job(["-m", "jaxfill", "fit", ...], nodes=2, environment={"JAX_NUM_CPU_DEVICES": "2"}))
    """
    for restart in range(1, job.restarts + 1):
        if (status := _attempt(job, hosts)) in (0, *MISTAKES):
            return status
        logger.info("Restart %d of %d.", restart, job.restarts)
        time.sleep(_PAUSE_SECONDS)
    return _attempt(job, hosts)


def describe(job: Job, hosts: Hosts | None = None) -> str:
    """What each process would run."""
    lines = []
    for index, order in enumerate(_orders(job, hosts)):
        settings = [f"{name}={shell_word(value)}" for name, value in order["environment"].items()]
        words = map(shell_word, [hosts.python if hosts else sys.executable, *job.arguments])
        where = f"through {' '.join(map(shell_word, _ssh(hosts, index)))}" if hosts else "here"
        copied = f", with {', '.join(hosts.forwarded)} from here" if hosts and hosts.forwarded else ""
        lines += [f"# Process {index}, {where}{copied}", " ".join([*settings, *words])]
    return "\n".join(lines) + "\n"


def _attempt(job: Job, hosts: Hosts | None) -> int:
    forwarded = _forwarded(hosts.forwarded) if hosts else {}
    ended: queue.Queue[tuple[int, int]] = queue.Queue()
    with contextlib.ExitStack() as stack:
        keepers: list[subprocess.Popen] = []
        stack.callback(_stop, keepers)
        for index, order in enumerate(_orders(job, hosts)):
            # In a session of its own, so that Ctrl-C comes only here and the job has time to save.
            keepers.append(
                subprocess.Popen(
                    _keeper(hosts, index), stdin=subprocess.PIPE, bufsize=0, start_new_session=True
                )
            )
            order["environment"] |= forwarded
            _tell(keepers[-1], json.dumps(order))
            threading.Thread(target=_report, args=[keepers[-1], index, ended], daemon=True).start()
        failures = _failures(ended, job.nodes)
        if not failures:
            return 0
        for each in keepers:
            _tell(each, "kill")
    index, status = min(failures, key=lambda failure: failure[1] == processes.LOST)
    if hosts and status == _SSH_FAILED:
        logger.warning("ssh to %s failed. It must work without a password.", hosts.names[index])
    elif status not in (*MISTAKES, processes.STOPPED):
        logger.warning("Process %d ended with status %d.", index, status)
    return status


def _orders(job: Job, hosts: Hosts | None) -> list[dict]:
    names = list(hosts.names) if hosts else [""] * job.nodes
    if len(names) != job.nodes:
        raise JaxfillError(f"--nodes is {job.nodes}, but --hosts lists {len(names)}.")
    shared = {**job.environment, processes.COORDINATOR: _coordinator(hosts), processes.COUNT: str(job.nodes)}
    return [
        {
            "arguments": list(map(os.fspath, job.arguments)),
            "folder": str(Path.cwd()),
            "environment": shared | {processes.INDEX: str(index)},
            "slot": names[:index].count(name),
            "slots": names.count(name),
            "gpus": job.gpus,
        }
        for index, name in enumerate(names)
    ]


def _coordinator(hosts: Hosts | None) -> str:
    if hosts and hosts.coordinator:
        processes.split_address(hosts.coordinator, "--coordinator")
        return hosts.coordinator
    if hosts:
        alone = len(set(hosts.names)) == 1
        return f"{processes.LOOPBACK if alone else hosts.names[0].rpartition('@')[2]}:{random.choice(PORTS)}"
    with socket.create_server((processes.LOOPBACK, 0)) as probe:
        return f"{processes.LOOPBACK}:{probe.getsockname()[1]}"


def _forwarded(names: Sequence[str]) -> dict[str, str]:
    if not set(names) <= set(os.environ):
        raise JaxfillError("--forward takes the names of variables that are set here.")
    return {name: os.environ[name] for name in names}


def _keeper(hosts: Hosts | None, index: int) -> list[str]:
    if not hosts:
        return [sys.executable, "-m", keeper.__name__]
    return [*_ssh(hosts, index), shlex.join(["exec", hosts.python, "-m", keeper.__name__])]


def _ssh(hosts: Hosts, index: int) -> list[str]:
    return [*hosts.ssh, *_SSH_OPTIONS, "--", hosts.names[index]]


def _tell(process: subprocess.Popen, line: str) -> None:
    unsent = f"{line}\n".encode()
    with contextlib.suppress(BrokenPipeError):  # It has ended, and its status says why.
        while unsent and process.stdin:
            unsent = unsent[process.stdin.write(unsent) :]


def _report(process: subprocess.Popen, index: int, ended: queue.Queue) -> None:
    ended.put((index, keeper.shell_status(process.wait())))


def _failures(ended: queue.Queue, count: int) -> list[tuple[int, int]]:
    """Waits for all to succeed, or for the first failure and those that come with it."""
    failures: list[tuple[int, int]] = []
    with contextlib.suppress(queue.Empty):
        for _ in range(count):
            index, status = ended.get(timeout=_LINGERING_SECONDS if failures else None)
            if status:
                failures.append((index, status))
    return failures


def _stop(keepers: Sequence[subprocess.Popen]) -> None:
    for each in keepers:
        if each.stdin:
            each.stdin.close()
    deadline = time.monotonic() + processes.SAVING_SECONDS + _LINGERING_SECONDS
    try:
        for each in keepers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                each.wait(max(deadline - time.monotonic(), 0))
    finally:  # A second Ctrl-C does not wait. The group also holds the process of a keeper that was killed.
        for each in keepers:
            if each.returncode is None or each.returncode < 0:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(each.pid, signal.SIGKILL)
