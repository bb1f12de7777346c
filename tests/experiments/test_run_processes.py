"""Two real processes in one job, each in a folder of its own, as on hosts that share no disk."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxfill
from jaxfill import processes
from jaxfill.experiments import runs
from tests.claude_mock import answer
from tests.experiments.stepped import BATCHES, Stepped

BULK = 500_000  # For each trial, so that a stage is more than one message between processes can hold.
COMMAND = [sys.executable, "-m", "tests.experiments.stepped", "--model=model", "--out=out", f"--steps={BULK}"]


def job(homes, *flags, second_only=None):
    """Each process's status, output and error output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {processes.COORDINATOR: f"127.0.0.1:{free.getsockname()[1]}", processes.COUNT: "2"}
    shared |= {"PYTHONPATH": str(Path(__file__).parents[2]), "JAX_NUM_CPU_DEVICES": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen([*COMMAND, *flags], cwd=home, env=os.environ | shared | own, **pipes)
        for home, own in zip(
            homes, [{processes.INDEX: "0"}, {processes.INDEX: "1", **(second_only or {})}], strict=True
        )
    ]
    try:
        outputs = [process.communicate(timeout=300) for process in started]
    finally:
        for process in started:
            process.kill()
    return [(process.returncode, *output) for process, output in zip(started, outputs, strict=True)]


@pytest.mark.slow
def test_all_stop_resume_reuse_and_refuse_together_and_one_writes_prints_and_asks(claude, tmp_path):
    homes = [tmp_path / name for name in ("first", "second")]
    for home in homes:
        home.mkdir()

    def batches():
        return [(home / "batches.txt").read_text().count("\n") for home in homes]

    first, second = job(homes, second_only={"STOP_AT_BATCH": "3"})
    assert first[0] == second[0] == 143 and batches() == [4, 4]
    assert "Stopped by SIGTERM" in first[2] and "SIGTERM" not in second[2]

    claude.reply = lambda question, text: answer(True)
    for _ in ("resumed", "reused"):
        first, second = job(homes, "--judge=claude-mock", second_only={"ANTHROPIC_API_KEY": ""})
        assert first[0] == second[0] == 0 and batches() == [BATCHES] * 2
        assert "The judge" in first[1] and not second[1] and "out/stepped" not in second[2]
    assert len(claude.requests) == 2 and not (homes[1] / "out").exists()
    stored = runs.read_run(homes[0] / "out/stepped")
    assert (
        stored.records == jaxfill.run(Stepped().experiment, "model", steps=BULK, judge="claude-mock").records
    )
    assert stored.summary["hardware"]["processes"] == 2

    first, second = job(homes, "--seed=1")
    assert first[0] == second[0] == 1 and "its seed is 0, not 1" in first[2] and "seed" not in second[2]
