"""Clocks, and the measures of time, memory and agreement that the benchmarks share."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.row import Timing

GIB = 2**30
CPU_TIME = "JAXFILL_BENCHMARK_CPU_TIME"  # In the environment, so that every process has the same clock.
_REPEAT_FOR_SECONDS, _MOST_REPEATS = 1.5, 7


def clock() -> float:
    if CPU_TIME not in os.environ:
        return time.perf_counter()
    return time.process_time() + os.times().children_user + os.times().children_system


def once(work: Callable[[], Any]) -> tuple[float, Any]:
    start = clock()
    answer = work()
    return clock() - start, answer


def best(work: Callable[[], Any], before: Callable[[], Any] = lambda: None) -> tuple[float, Any]:
    """The least time that `work` takes, and its answer. Short work is repeated, each time after `before`."""
    times: list[float] = []
    while sum(times) < _REPEAT_FOR_SECONDS and len(times) < _MOST_REPEATS:
        answer = None  # Or two would be in memory at once.
        before()
        seconds, answer = once(work)
        times.append(seconds)
    return min(times), answer


@dataclass
class Compiling:
    programs: int = 0
    seconds: float = 0  # Tracing and lowering included.


@contextlib.contextmanager
def compiling() -> Iterator[Compiling]:
    """What JAX compiled in the block."""
    import jax.monitoring

    seen, spans = Compiling(), []

    def note(event: str, start: float, end: float, **_: Any) -> None:
        seen.programs += event.endswith("backend_compile_duration")
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(note)
    wall, counted = time.perf_counter(), clock()
    yield seen
    jax.monitoring.unregister_event_time_span_listener(note)
    reached, pace = 0.0, (clock() - counted) / (time.perf_counter() - wall)
    for start, end in sorted(spans):  # Traces nest.
        seen.seconds += max(end - max(start, reached), 0) * pace
        reached = max(reached, end)


def warm(name: str, work: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> Timing:
    """Times JAX's `work` once it is compiled, by a first run of itself or of a cheaper `warm_up`."""
    with compiling() as first:
        (warm_up or work)()
    with compiling() as late:
        seconds, answer = best(work)
    notes = [f"{late.seconds:.1f} s of compiling fell in the timed runs"] * (late.seconds > 0.02 * seconds)
    return Timing(name, seconds, answer, first.seconds + late.seconds, notes=notes)


def relative_errors(actual: Any, expected: Any, axis: Any = -1) -> np.ndarray:
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def sample(population: int, size: int) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(population)[:size].tolist())


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    peak_resident: int
    peak_private: int  # Resident, less pages of mapped files, which the system can take back.


def run_python(*arguments: object) -> Measured:
    """In a process of its own, so that its time and memory are its own."""
    with tempfile.TemporaryFile("w+") as output:
        start, resident, private = clock(), 0, 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output)
        while process.poll() is None:
            memory = process.memory_info()
            resident, private = max(resident, memory.rss), max(private, memory.rss - memory.shared)
            time.sleep(0.01)
        seconds = clock() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Measured(output.read(), seconds, resident, private)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine() -> str:
    about = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", about.read_text()) if about.exists() else None
    memory = psutil.virtual_memory().total / GIB
    return (
        f"{cores()} core{'s' * (cores() > 1)} ({named[1] if named else platform.machine()}), {memory:.0f} GiB"
    )
