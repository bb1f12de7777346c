"""The batch script. The slow tests start a Slurm of their own, from slurmctld, slurmd, slurm-client and munge."""

import contextlib
import getpass
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import jaxfill
from tests.launching import support
from tests.launching.support import PROMPT, READ, TOKEN, recorder, records, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
            pytest.skip("needs Slurm and munge")
        host = socket.gethostname()
        if socket.gethostbyname(host) != "127.0.0.1":
            pytest.skip("Slurm listens on the host's own address, which is not 127.0.0.1")
        folder = tmp_path_factory.mktemp("slurm")
        settings = {"host": host.partition(".")[0], "user": getpass.getuser(), "ports": support.free_ports(2)}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, **settings))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(support.daemon(folder, *munged))
        wait_until((folder / "munge.socket").exists, 60)
        for command in ("slurmctld", "slurmd"):
            stack.enter_context(support.daemon(folder, command, "-D"))
        wait_until(lambda: ask("sinfo", "-h", "-o", "%D %T") == "1 idle", 60)
        try:
            yield
        finally:
            ask("scancel", "--partition=main")
            wait_until(lambda: not ask("squeue", "-h"), 90)


@pytest.fixture
def submit(slurm, cli):
    """The one node runs two processes."""

    def run(*arguments):
        status, printed, error = cli(
            "launch", "slurm", "--sbatch=--ntasks-per-node=2", "--name=job", *arguments
        )
        assert status == 0, error
        return printed.split()[-1]

    return run


def state(job):
    """Such as `RUNNING 1`, with the number of restarts."""
    return " ".join(ask("squeue", "-h", "--states=all", "-j", job, "-O", "state,restartcnt").split())


def final_state(job):
    wait_until(lambda: not ask("squeue", "-h", "-j", job), 400)
    return state(job)


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(0, 0, False), (1, 0, False), (2, 0, False), (143, 0, True), (137, 2, True), (143, 3, False)],
)
def test_the_script_passes_text_on_and_requeues_only_a_stop_or_crash(
    cli, tmp_path, monkeypatch, status, restarts, requeued
):
    node = recorder(tmp_path / "a node", f"sys.exit({status})")
    scontrol = recorder(tmp_path / "bin" / "scontrol", "print('first\\nsecond')")
    support.program(tmp_path / "bin" / "srun", "os.execvp('bash', sys.argv[sys.argv.index('bash'):])")
    support.put_on_path(monkeypatch, tmp_path / "bin")
    command = [*READ, "--track", os.fsdecode(b"\xff")]
    flags = [f"--python={node}", "--restarts=3", f"--env=NOTE={PROMPT}", "--setup=export READY=yes"]
    script = cli("launch", "slurm", *flags, "--dry_run", "--", *command)[1]
    given = {"JOB_ID": 12345, "JOB_NODELIST": "n", "NTASKS": 2, "PROCID": 1, "RESTART_COUNT": restarts}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in given.items()}
    assert subprocess.run(["bash", "-c", script], env=environment).returncode == status
    (call,) = records(node)
    assert call["arguments"] == ["-m", "jaxfill", *command]
    names = ["NOTE", "READY", "JAXFILL_COORDINATOR", "JAXFILL_PROCESSES", "JAXFILL_PROCESS"]
    assert [call["environment"][name] for name in names] == [PROMPT, "yes", "first:22345", "2", "1"]
    assert any("requeue" in call["arguments"] for call in records(scontrol)) == requeued


@pytest.mark.slow
def test_slurm_takes_the_options_and_passes_text_and_tokens_on(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    node = recorder(tmp_path / "node")
    request = ["--cpus=2", "--memory=1G", "--time=1-02:00:00", "--partition=main", "--account=lab"]
    job = submit(f"--python={node}", *request, '--sbatch=--comment="a b"', "--srun=--label", "--", *READ)
    assert final_state(job) == "COMPLETED 0"
    calls = records(node)
    assert [call["arguments"] for call in calls] == [["-m", "jaxfill", *READ]] * 2
    names = ["JAXFILL_PROCESS", "SLURM_CPUS_PER_TASK", "HF_TOKEN"]
    seen = sorted([call["environment"][name] for name in names] for call in calls)
    assert seen == [["0", "2", TOKEN], ["1", "2", TOKEN]]
    shown = ask("scontrol", "show", "job", job)
    for field in ("TimeLimit=1-02:00:00", "MinMemoryNode=1G", "Comment=a b", "Account=lab", "Requeue=1"):
        assert field in shown
    assert TOKEN not in shown + Path(f"job-{job}.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "expected"), [("sys.exit(1)", "FAILED 0"), ("os.kill(os.getpid(), 9)", "FAILED 1")]
)
def test_slurm_retries_a_crash_up_to_the_limit_and_a_mistake_never(submit, tmp_path, then, expected):
    job = submit(f"--python={recorder(tmp_path / 'node', then)}", "--restarts=1", "--", *READ)
    assert final_state(job) == expected


@pytest.mark.slow
def test_a_cancelled_job_has_time_to_save_and_stays_cancelled(submit, tmp_path):
    saves = """
import signal
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(3), print("saved"), sys.exit(143)))
print("ready")
time.sleep(600)"""
    # With the trap, the script outlives the signal and reaches its requeue, as it might by chance.
    job = submit(f"--python={support.program(tmp_path / 'node', saves)}", "--setup=trap : TERM", "--", *READ)
    log = Path(f"job-{job}.log")
    wait_until(lambda: log.exists() and log.read_text().count("ready") == 2)
    ask("scancel", job)
    assert final_state(job) == "CANCELLED 0"
    assert "saved" in log.read_text()


@pytest.mark.slow
def test_a_fit_that_is_requeued_twice_ends_with_the_uninterrupted_lens(submit, tiny_folder, tiny_model):
    """First as by pre-emption, and then by the SIGTERM that comes before the time limit."""
    texts = [f"{number}. {text}" for number in range(3) for text in jaxfill.load_corpus(limit=120)]
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sizes = {"max_tokens": 24, "skip_first": 4}
    fit = [f"--{name}={value}" for name, value in {"model": tiny_folder("llama"), **sizes}.items()]
    job = submit("--", "fit", *fit, "--corpus=corpus.jsonl", "--out=lens.safetensors")
    partial, log = Path("lens.safetensors.partial"), Path(f"job-{job}.log")
    wait_until(partial.exists)
    ask("scontrol", "requeue", job)
    wait_until(lambda: "already holds" in log.read_text())
    resumed_from = partial.stat().st_mtime_ns
    wait_until(lambda: partial.stat().st_mtime_ns != resumed_from)
    ask("scancel", "--signal=TERM", job)
    assert final_state(job) == "COMPLETED 2", log.read_text()

    held = list(map(int, re.findall(r"already holds (\d+) prompts", log.read_text())))
    assert 0 < held[0] < held[-1] < len(texts)
    assert log.read_text().count("Stopped by SIGTERM") == 2
    lens, whole = jaxfill.Lens.load("lens.safetensors"), jaxfill.fit(tiny_model("llama"), texts, **sizes)
    assert lens.provenance.prompt_hashes == whole.provenance.prompt_hashes
    for layer, jacobian in whole.jacobians.items():
        np.testing.assert_allclose(lens.jacobians[layer], jacobian, rtol=1e-4, atol=1e-5)
