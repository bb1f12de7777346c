"""Local jobs, and jobs through a real sshd on loopback."""

import getpass
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from jaxfill.errors import JaxfillError
from jaxfill.launching import keeper, local
from jaxfill.launching.job import Job
from tests import killing
from tests.launching import support
from tests.launching.support import PROMPT, READ, ROOT, TOKEN, recorder, records, wait_until

SAVES = """
import signal
signal.signal(signal.SIGTERM, lambda *_: (open(f"saved-{os.getpid()}", "w").close(), sys.exit(143)))
open(f"ready-{os.getpid()}", "w").close()
time.sleep(600)"""


@pytest.fixture(scope="module")
def ssh_hosts(tmp_path_factory):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not sshd:
        pytest.skip("needs openssh-server")
    folder, (port,) = tmp_path_factory.mktemp("ssh"), support.free_ports(1)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"SetEnv PYTHONPATH={ROOT} HOME={folder}\n"
    )
    (folder / "client").write_text(
        f"HostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nUserKnownHostsFile {folder}/known\nKexAlgorithms curve25519-sha256\n"
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # noqa: PTH103
    with support.daemon(folder, sshd, "-D", "-e", "-f", folder / "server"):
        wait_until(lambda: support.is_listening(port), 60)
        names = [f"{getpass.getuser()}@127.0.0.1"] * 2
        yield local.Hosts(names, ["ssh", "-F", str(folder / "client")], forwarded=["HF_TOKEN"])


@pytest.fixture(params=["here", "ssh"])
def hosts(request, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return request.getfixturevalue("ssh_hosts") if request.param == "ssh" else None


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_each_process_gets_its_place_and_the_text_unchanged(hosts, tmp_path, monkeypatch):
    node, folder = recorder(tmp_path / "node"), tmp_path / "a 'folder' $HOME"
    folder.mkdir()
    monkeypatch.chdir(folder)
    words = [*READ, os.fsdecode(b"\xff"), "long" * 30_000]
    assert local.run(Job([node, *words], nodes=2, environment={"NOTE": PROMPT}), hosts) == 0
    calls = sorted(records(node), key=lambda call: call["environment"]["JAXFILL_PROCESS"])
    assert len(calls) == 2
    for index, call in enumerate(calls):
        assert (call["arguments"], call["folder"]) == (words, str(folder))
        expected = {
            "JAXFILL_PROCESS": str(index),
            "JAXFILL_PROCESSES": "2",
            "NOTE": PROMPT,
            "HF_TOKEN": TOKEN,
        }
        assert {name: call["environment"][name] for name in expected} == expected
    (coordinator,) = {call["environment"]["JAXFILL_COORDINATOR"] for call in calls}
    assert coordinator.startswith("127.0.0.1:")


def test_a_killed_process_ends_the_job(hosts, tmp_path, caplog):
    dies = f"""
while len(os.listdir("{tmp_path}/node.calls")) < 2 or os.environ["JAXFILL_PROCESS"] == "0":
    time.sleep(0.1)
os.kill(os.getpid(), 9)"""
    node = recorder(tmp_path / "node", dies)
    assert local.run(Job([node], nodes=2), hosts) == 137
    assert "Process 1 ended with status 137" in caplog.text
    assert not any(is_running(call["pid"]) for call in records(node))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_when_the_launcher_is_killed_the_processes_save_and_exit(hosts, tmp_path, number):
    node = recorder(tmp_path / "node", SAVES)
    source = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from jaxfill.launching.local import *; run(Job([{str(node)!r}], nodes=2), {hosts!r})"
    )
    with subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.DEVNULL) as launcher:
        try:
            wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2, 60)
            pids = [call["pid"] for call in records(node)]
            ours = [*psutil.Process(launcher.pid).children(recursive=True), *map(psutil.Process, pids)]
            ours += [psutil.Process(pid).parent() for pid in pids]
            assert not any(TOKEN in word for process in ours for word in process.cmdline())
        finally:
            launcher.send_signal(number)
    wait_until(lambda: not any(is_running(process.pid) for process in ours), 60)
    assert len(list(tmp_path.glob("saved-*"))) == 2


@pytest.mark.parametrize(("status", "attempts"), [(0, 1), (1, 1), (2, 1), (143, 3), (137, 3)])
def test_only_a_stop_or_a_crash_is_retried(tmp_path, monkeypatch, status, attempts):
    monkeypatch.setattr(local, "_PAUSE_SECONDS", 0)
    node = recorder(tmp_path / "node", f"sys.exit({status})")
    assert local.run(Job([node], restarts=2)) == status
    assert len(records(node)) == attempts


def test_a_host_that_refuses_is_named(ssh_hosts, caplog):
    hosts = local.Hosts(["no-such-user@127.0.0.1"], ssh_hosts.ssh)
    assert local.run(Job(["-c", ""]), hosts) == 255
    assert "ssh to no-such-user@127.0.0.1 failed" in caplog.text


def test_processes_on_one_machine_divide_its_gpus(tmp_path, monkeypatch):
    support.program(tmp_path / "bin" / "nvidia-smi", "print('GPU-a\\nGPU-b\\nGPU-c\\nGPU-d')")
    support.put_on_path(monkeypatch, tmp_path / "bin")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    node = recorder(tmp_path / "node")
    assert local.run(Job([node], nodes=2)) == 0
    shares = {call["environment"]["CUDA_VISIBLE_DEVICES"] for call in records(node)}
    assert shares == {"GPU-a,GPU-b", "GPU-c,GPU-d"}

    allowed = {"CUDA_VISIBLE_DEVICES": "4,5,6"}
    assert keeper.gpu_share(allowed, 1, 2, None) == {"CUDA_VISIBLE_DEVICES": "5"}
    assert keeper.gpu_share(allowed, 0, 1, 2) == {"CUDA_VISIBLE_DEVICES": "4,5"}
    assert keeper.gpu_share(allowed | {"JAX_PLATFORMS": "cpu"}, 3, 4, None) == {}
    with pytest.raises(JaxfillError, match="need 4 GPUs, but there are 3"):
        keeper.gpu_share(allowed, 0, 4, None)


@pytest.mark.slow
def test_two_processes_continue_a_prompt_as_one_does(hosts, tiny_folder, tiny_model):
    where = [f"--hosts={','.join(hosts.names)}", f"--ssh={' '.join(hosts.ssh)}"] if hosts else ["--nodes=2"]
    generate = ["generate", f"--model={tiny_folder('llama')}", "--prompt", PROMPT[:50], "--max_tokens=6"]
    launch = ["launch", "local", *where, "--env=JAX_PLATFORMS=cpu", "--", *generate, "--json"]
    (alone,) = tiny_model("llama").generate(PROMPT[:50], max_tokens=6).texts
    assert json.loads(killing.finish(launch).stdout) == {"clean": alone}
