import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import suites
from benchmarks.apart import Failure, Processes
from benchmarks.results import Results, lines, table_row
from benchmarks.row import Agreement, Conditions, Limits, Row, Timing
from benchmarks.running import measure_row, with_deadlines

LIMITS = Limits(operations=100, bytes=10)


def run_tiny(folder, *flags):
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "benchmarks", "--tiny", f"--out={folder}", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (folder / "results.md").read_text() in done.stdout
    return json.loads((folder / "results.json").read_text())["lines"]


def test_a_row_of_the_gpu_suite_runs_at_a_tiny_size(tmp_path):
    found = run_tiny(tmp_path, "--rows=matmul.up")
    assert [line["row"] for line in found] == ["matmul.up"] * 2
    for line in found:
        assert 0 < line["difference"] < line["tolerance"]
        assert line["speedup"] == line["peer_seconds"] / line["seconds"]
        assert line["compile_seconds"] > 0


@pytest.mark.slow
def test_the_whole_gpu_suite_runs_at_tiny_sizes(tmp_path):
    assert {line["row"] for line in run_tiny(tmp_path)} == {row.name for row in suites.gpu(False, False)}


@pytest.mark.parametrize(("difference", "fails"), [(0.05, False), (0.2, True), (float("nan"), True)])
def test_only_a_different_answer_fails_a_run(tmp_path, difference, fails):
    ours = [Timing("other work", 1.0), Timing("work", 4.0, operations=100, bytes=20)]
    peer = Timing("peer", 6.0, agreement=Agreement(difference, 0.1), speedup=2, rival=1)
    alone, line = lines("row", ours, [peer], LIMITS)
    assert alone["peer"] is None
    assert (line["speedup"], line["share_of_limit"], line["targets"]) == (1.5, 0.5, {"2x": False})
    assert Results(tmp_path, {}, [alone, line]).failed == fails == ("FAILED" in table_row(line))


class BreaksMidway(Row):
    def ours(self, conditions):
        yield Timing("first", 1.0)
        raise ValueError("no second")


def test_a_failure_keeps_what_was_measured_before_it(tmp_path):
    conditions = Conditions("cpu", "float32", False, tmp_path, LIMITS)
    kept, failure = measure_row(BreaksMidway("row"), conditions, Processes(fork=False), None)
    assert (kept["work"], kept["failure"], failure["failure"]) == ("first", None, "ValueError: no second")


def test_a_deadline_ends_a_process():
    with pytest.raises(Failure, match="deadline"):
        Processes(fork=False).call(time.sleep, 600, deadline=time.monotonic())


def test_rows_that_all_hang_still_end_within_nine_minutes(monkeypatch):
    now, rows = 1.0, suites.gpu(False, False)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    for _, deadline in with_deadlines(rows, 1 + suites.GPU_SECONDS):
        assert deadline >= now
        now = deadline
    assert now < 540
    assert sum(row.allowance for row in rows) < suites.GPU_SECONDS
