"""Real processes with no launcher to kill them, as on Slurm and Kubernetes."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from jaxfill import processes
from jaxfill.errors import JaxfillError
from jaxfill.launching.keeper import shell_status
from tests.launching.support import free_ports

slow = pytest.mark.slow


def run_members(end, **environment):
    """Each process's status, output and error output."""
    (port,) = free_ports(1)
    with contextlib.ExitStack() as stack:
        members = []
        for index in range(2):
            place = dict(zip(processes.VARIABLES, [f"127.0.0.1:{port}", "2", str(index)], strict=True))
            member = subprocess.Popen(
                [sys.executable, "-m", "tests.launching.member", end],
                env=os.environ | place | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            members.append(stack.enter_context(member))
            stack.callback(member.kill)
        outputs = [member.communicate(timeout=200) for member in members]
    return [shell_status(member.returncode) for member in members], *zip(*outputs, strict=True)


def test_processes_agree_on_loopback_and_past_a_proxy():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        statuses, (printed, silent), errors = run_members("agrees", https_proxy=proxy, no_proxy="")
    assert statuses == [0, 0], errors
    assert not silent
    for index, (*seen, listening, long) in enumerate(json.loads(printed)):
        assert seen == [2, index == 0, True, "refused", [0, 1]]
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
        assert long == "é" * 1_000_000


@pytest.mark.parametrize(
    ("end", "expected", "said"),
    [
        ("raises", [1, 1], "ValueError: alone"),
        pytest.param("raises in a script", [1, 1], "ValueError: alone", marks=slow),
        pytest.param("exits", [2, 2], "", marks=slow),
        pytest.param("finishes early", [1, 1], "Process 1 has finished early", marks=slow),
        # The survivor must not exit with 1, which a scheduler would not retry.
        pytest.param("is killed", [134, 137], "", marks=slow),
        pytest.param("is killed in silence", [134, 137], "", marks=slow),
        pytest.param("the first is killed", [137, 134], "", marks=slow),
    ],
)
def test_when_one_process_ends_all_do(end, expected, said):
    statuses, _, errors = run_members(end)
    assert statuses == expected, errors
    assert said in "".join(errors)


@slow
def test_sigterm_in_one_process_leaves_the_writer_time_to_save():
    statuses, printed, errors = run_members("is stopped")
    assert (statuses, printed[0]) == ([143, 143], "saved\n"), errors


@pytest.mark.parametrize(
    ("values", "blamed"),
    [
        (["a:1", "two", "0"], "JAXFILL_PROCESSES must"),
        (["a:1", "0", "0"], "JAXFILL_PROCESSES must"),
        (["a:1", "", "1"], "JAXFILL_PROCESSES must"),
        (["a:1", "2", "2"], "JAXFILL_PROCESS must be a number from 0 to 1"),
        (["a:1", "2", "-1"], "JAXFILL_PROCESS must"),
        (["a:1", "2", ""], "JAXFILL_PROCESS must"),
        (["a:1", "1", "3"], "JAXFILL_PROCESS must"),
        *(([bad, "2", "1"], "JAXFILL_COORDINATOR must") for bad in ["", "a", ":1", "a:70000", "http://a:1"]),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, cli, values, blamed):
    for name, value in zip(processes.VARIABLES, values, strict=True):
        monkeypatch.setenv(name, value)
    with pytest.raises(JaxfillError, match=blamed):
        processes.place()
    status, _, error = cli("report", "runs")
    assert status == 1 and blamed in error


def test_a_port_in_use_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for name, value in zip(processes.VARIABLES, [f"127.0.0.1:{port}", "2", "0"], strict=True):
            monkeypatch.setenv(name, value)
        with pytest.raises(JaxfillError, match=f"Cannot listen on port {port}"):
            processes.join()


@pytest.mark.parametrize(("index", "expected"), [("0", 1), ("1", 0)])
def test_a_command_without_a_mesh_runs_in_the_first_process_alone(monkeypatch, cli, index, expected):
    for name, value in zip(processes.VARIABLES, ["127.0.0.1:1", "2", index], strict=True):
        monkeypatch.setenv(name, value)
    status, _, error = cli("export", "--lens=missing.safetensors", "--out=lens.pt")
    assert (status, "missing.safetensors" in error) == (expected, index == "0")
