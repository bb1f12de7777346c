"""Times jaxfill beside its peers, and fails unless they give the same answers.

    python -m benchmarks                    # The CPU suite or, where there is a GPU, the GPU suite.
    python -m benchmarks --rows fit,audit   # Only these. --list names them all.
    python -m benchmarks --tiny             # The GPU suite's steps at small shapes, on any device.

It writes results.md and results.json to --out after every row. A missed target is shown and is no failure.
The peers need the `oracles` extra. The GPU suite needs no network: see `python -m benchmarks.wheels --help`.
"""

import dataclasses
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path

from absl import app, flags

from benchmarks import limits, suites
from benchmarks.apart import Processes
from benchmarks.measure import CPU_TIME, machine
from benchmarks.results import Json, Results, table_row
from benchmarks.row import Conditions, Limits, Row
from benchmarks.running import measure_row, with_deadlines

ROWS = flags.DEFINE_list("rows", [], "Rows to run, by name or by the part before the dot. By default, all.")
LIST = flags.DEFINE_bool("list", False, "Only name the rows.")
OUT = flags.DEFINE_string("out", "benchmark-results", "The folder for the results.")
TINY = flags.DEFINE_bool("tiny", False, "Run the GPU suite at small shapes. Its times mean nothing.")
FULL = flags.DEFINE_bool("full", False, "Time everything whole, with no sample and no deadline.")
SCRATCH = flags.DEFINE_string("scratch", None, "Keep the random checkpoints and the lenses here, for reuse.")
BY_CPU = flags.DEFINE_bool("cpu_time", False, "Count CPU time, for a run on one core of a busy machine.")
FORK = flags.DEFINE_bool("fork", True, "Import the libraries once. With --nofork, each process imports them.")

_PEER_LIBRARIES = ("torch", "transformers")


def main(arguments: list[str]) -> int:
    started = time.monotonic()
    if arguments[1:]:
        raise app.UsageError(f"{arguments[1]!r} is no flag. Choose rows with --rows.")
    if BY_CPU.value:
        os.environ[CPU_TIME] = "1"
    if TINY.value:
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Its time would nearly all go to compiling.
    processes = Processes(FORK.value)
    gpu = processes.call(limits.gpu_name)
    rows = _chosen(suites.gpu(TINY.value, FULL.value) if gpu or TINY.value else suites.cpu(FULL.value))
    if LIST.value:
        print(*(row.name for row in rows), sep="\n")
        return 0
    if missing := [name for name in _PEER_LIBRARIES if not util.find_spec(name)]:
        raise app.UsageError(f"The peers need {' and '.join(missing)}. Run: pip install '.[oracles]'")

    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(SCRATCH.value or temporary).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        dtype = "bfloat16" if gpu or TINY.value else "float32"
        conditions = Conditions("cuda" if gpu else "cpu", dtype, FULL.value, scratch)
        rates = [processes.call(measure, conditions) for measure in (limits.with_jax, limits.with_torch)]
        conditions = dataclasses.replace(conditions, limits=Limits(*map(max, *rates)))
        results = Results(Path(OUT.value), _about(conditions, gpu))
        end = started + suites.GPU_SECONDS if gpu and not FULL.value else None
        for row, deadline in with_deadlines(rows, end):
            print(f"\n{row.name}, at {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
            results.add(new := measure_row(row, conditions, processes, deadline))
            print(*map(table_row, new), sep="\n", file=sys.stderr, flush=True)
    print(f"\n{results.markdown()}\nThat took {time.monotonic() - started:.0f} s. It is in {results.folder}.")
    return int(results.failed)


def _chosen(rows: Sequence[Row]) -> list[Row]:
    names = [{row.name, row.name.partition(".")[0]} for row in rows]
    for unknown in set(ROWS.value).difference(*names):
        raise app.UsageError(
            f"There is no row {unknown!r}. Choose from {', '.join(row.name for row in rows)}."
        )
    return [row for row, own in zip(rows, names, strict=True) if not ROWS.value or own & set(ROWS.value)]


def _about(conditions: Conditions, gpu: str | None) -> Json:
    assert conditions.limits is not None
    shown = [flags.FLAGS[flag.name] for flag in (ROWS, TINY, FULL, BY_CPU)]
    return {
        "command": shlex.join(
            ["python", "-m", "benchmarks", *(flag.serialize() for flag in shown if flag.value)]
        ),
        "machine": f"{gpu} with {machine()}" if gpu else machine(),
        "dtype": conditions.dtype,
        "clock": "CPU time" if BY_CPU.value else "wall time",
        "versions": {name: metadata.version(name) for name in ("jax", *_PEER_LIBRARIES)},
        "operations_per_second": conditions.limits.operations,
        "bytes_per_second": conditions.limits.bytes,
    }


if __name__ == "__main__":
    app.run(main)
