"""What `jaxfill launch` checks before it starts anything, and the files in launch/."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import jaxfill
from jaxfill.launching.job import parse_time
from tests.launching import support
from tests.launching.support import READ, ROOT, TOKEN, recorder, records

FIT = ["--", "fit", "--model=m", "--out=gs://bucket/lens.safetensors"]
LAUNCH = ROOT / "launch"
# Each flag file's config, and the devices that it is for.
MODELS = {
    "qwen3-1.7b": ("Qwen3-1.7B", "1xH100"),
    "qwen3-4b": ("Qwen3-4B", "1xH100"),
    "qwen3-8b": ("Qwen3-8B", "1xH100"),
    "qwen3-14b": ("Qwen3-14B", "1xH100"),
    "gemma-2-2b": ("gemma-2-2b", "1xH100"),
    "deepseek-v3": ("DeepSeek-V3", "16xH100"),
    "kimi-k2": ("Kimi-K2-Thinking", "16xH100"),
}


@pytest.fixture(autouse=True)
def clients(tmp_path, monkeypatch):
    support.put_on_path(monkeypatch, tmp_path / "bin")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return [recorder(tmp_path / "bin" / name, "print('7;cluster')") for name in ("sbatch", "kubectl", "ssh")]


def dry_words(cli, *command):
    """The job's arguments."""
    status, printed, error = cli("launch", "local", "--dry_run", "--", *command)
    assert status == 0, error
    words = shlex.split(printed, comments=True)
    return words[words.index("jaxfill") + 1 :]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pbs", *FIT], "There is no target 'pbs'"),
        (["slurm"], "Expected -- COMMAND"),
        (["slurm", "--nodes=0", *FIT], "--nodes"),
        (["slurm", "--", "fitt"], "There is no command 'fitt'"),
        (["slurm", "--", "run", "audits"], "There is no experiment 'audits'"),
        (["slurm", "--", "launch", "slurm"], "another launch"),
        (["slurm", *FIT, "--promts=3"], "Unknown command line flag 'promts'"),
        (["slurm", *FIT[:3]], "--out"),
        (["slurm", *FIT, "--flagfile=missing"], "Cannot read missing"),
        (["slurm", *FIT, "--mesh=experts=8"], "Cannot read the mesh"),
        (["slurm", "--gpus=8", *FIT, "--mesh=expert=16"], "needs 16 GPUs, but the job has 8"),
        (["slurm", "--nodes=3", *FIT, "--mesh=expert=16"], "3 nodes cannot share"),
        (["slurm", *FIT, "--overwrite"], "--restarts=0"),
        (["slurm", "--setup=export AWS_SECRET_ACCESS_KEY=made-up-for-a-test", *FIT], "AWS_SECRET_ACCESS_KEY"),
        (["slurm", "--env=PGPASSWORD=made-up-for-a-test", *FIT], "the value of PGPASSWORD"),
        (["slurm", "--env=HF_ENDPOINT=https://made-up@hub.example", *FIT], "a token, key or password"),
        (["slurm", "--time=soon", *FIT], "--time takes"),
        (["slurm", "--memory=lots", *FIT], "--memory"),
        (["slurm", "--partition=a\nid", *FIT], "not one line"),
        (["slurm", "--sbatch=--qos=a\nid", *FIT], "not one line"),
        (["slurm", "--env=A", *FIT], "NAME=VALUE"),
        (["slurm", "--env=A;B=1", *FIT], "cannot set"),
        (["slurm", "--env=JAXFILL_PROCESS=1", *FIT], "cannot set"),
        (["slurm", "--", "read", "--model=m", "--prompt", "a" * 130_000], "longer than the limit"),
        (["kubernetes", "--name=Kimi_K2", *FIT], "--name"),
        (["kubernetes", "--image=i", "--volume=data", *FIT], "--volume takes"),
        (["kubernetes", "--image=i", "--pod=[", *FIT], "--pod takes"),
        (["kubernetes", *FIT], "Give --image"),
        (["kubernetes", "--image=i", *FIT, "--out=lens.safetensors"], "lost with the pod"),
        (
            ["kubernetes", "--image=i", "--volume=data:/data", *FIT, "--out=../database/lens"],
            "lost with the pod",
        ),
        (["kubernetes", "--image=i", *FIT, os.fsdecode(b"--column=\xff")], "only UTF-8"),
        (["local", "--hosts=a,b", "--nodes=3", *FIT], "--hosts lists 2"),
        (["local", "--hosts=a,,b", *FIT], "empty name"),
        (["local", "--hosts=a", "--ssh=", *FIT], "--ssh"),
        (["local", "--hosts=a,b", "--coordinator=a", *FIT], "HOST:PORT"),
        (["local", "--hosts=a", "--forward=NOT_SET_HERE", *FIT], "--forward takes"),
        (["local", "--forward=HF_TOKEN", *FIT], "needs --hosts"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_submitted(cli, clients, arguments, message):
    status, _, error = cli("launch", *arguments)
    assert status in (1, 2) and message in error
    assert not any(map(records, clients))


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        (["slurm", f"--env=ANYTHING={TOKEN}", *FIT], TOKEN),
        (["slurm", f"--setup=export A={TOKEN}", *FIT], TOKEN),
        (["slurm", "--env=ANTHROPIC_API_KEY=another-made-up-key", *FIT], "another-made-up-key"),
        (["kubernetes", f"--secret={TOKEN}", *FIT], TOKEN),
        (["kubernetes", *FIT, "--flagfile=leaky"], TOKEN),
        (["local", *FIT, "--out=s3://me:made-up@bucket/lens"], "made-up"),
        (["local", *FIT, f"hf_{'x' * 34}"], "x" * 34),
    ],
)
def test_a_token_among_the_flags_is_refused_unseen(cli, arguments, secret):
    Path("leaky").write_text(f"--column={TOKEN}\n")
    status, printed, error = cli("launch", arguments[0], "--dry_run", *arguments[1:])
    assert status == 1 and "others could then read" in error
    assert secret not in printed + error


@pytest.mark.parametrize("target", [["slurm"], ["kubernetes", "--image=i"]])
def test_what_is_submitted_is_what_a_dry_run_prints(cli, clients, target):
    status, printed, _ = cli("launch", *target, "--dry_run", "--", *READ)
    assert status == 0 and TOKEN not in printed and not any(map(records, clients))
    assert all(line.isprintable() for line in printed.split("\n"))
    status, said, _ = cli("launch", *target, "--", *READ)
    assert status == 0 and said.startswith("Submitted jaxfill-read-")
    assert "---\n".join(call["input"] for client in clients for call in records(client)) == printed


def test_a_dry_run_over_ssh_names_a_forwarded_token_only(cli, clients):
    status, printed, _ = cli("launch", "local", "--hosts=me@a,b", "--forward=HF_TOKEN", "--dry_run", *FIT)
    assert status == 0 and "HF_TOKEN" in printed and TOKEN not in printed
    assert len(re.findall(r"JAXFILL_COORDINATOR=a:\d+ JAXFILL_PROCESSES=2", printed)) == 2
    assert not any(map(records, clients))


def test_a_missing_or_refusing_client_is_named(cli, tmp_path, monkeypatch):
    support.program(tmp_path / "bin" / "sbatch", "sys.exit(1)")
    assert "sbatch did not accept" in cli("launch", "slurm", *FIT)[2]
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert "There is no kubectl" in cli("launch", "kubernetes", "--image=i", *FIT)[2]


def test_a_command_without_a_mesh_gets_one_node(cli):
    status, printed, note = cli("launch", "slurm", "--nodes=4", "--dry_run", "--", "report", "runs")
    assert status == 0 and "#SBATCH --nodes=1\n" in printed and "uses no mesh" in note


def test_flag_files_are_read_at_launch(cli):
    Path("inner").write_text("# A comment\r\n--prompt=two words\r\n")
    Path("outer").write_text("--model=m\n--flagfile=inner\n")
    words = dry_words(cli, "jaxfill", "read", "--flagfile", "outer", "--json")
    assert words == ["read", "--model=m", "--prompt=two words", "--json"]


def test_times_are_read_as_slurm_reads_them():
    texts = ["90", "1:30", "12:00:01", "2-1", "2-1:30", "1-00:00:05"]
    assert list(map(parse_time, texts)) == [5400, 90, 43201, 176400, 178200, 86405]


@pytest.mark.parametrize("name", sorted(path.stem for path in LAUNCH.glob("flags/*")))
def test_a_flag_file_suits_the_commands_and_the_plan(cli, reference_data, name):
    config, devices = MODELS[name]
    flagfile = f"--flagfile={LAUNCH}/flags/{name}.flags"
    given = dict(word.split("=", 1) for word in dry_words(cli, "study", flagfile, "--out=o")[1:])
    for command in (["run", "audit", "--out=o"], ["read", "--prompt=a"], ["generate", "--prompt=a"]):
        dry_words(cli, *command, flagfile)
    if "--lens" not in given:
        dry_words(cli, "fit", "--out=o", flagfile)
    assert given["--model"].endswith(f"/{config}")
    plan = jaxfill.plan(reference_data / "configs" / f"{config}.json", devices, given["--dtype"])
    assert plan.can_fit and not plan.stream and plan.mesh == given.get("--mesh", "data=1")


def test_the_examples_are_what_the_command_writes(tmp_path):
    support.program(tmp_path / "bin" / "jaxfill", "from jaxfill.cli.main import main; main()")
    subprocess.run(["sh", LAUNCH / "render.sh", tmp_path], check=True)
    for name in ("slurm.sbatch", "kubernetes.yaml"):
        assert (tmp_path / name).read_text() == (LAUNCH / name).read_text(), "Run launch/render.sh."
