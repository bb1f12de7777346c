"""Awkward text, and small programs that stand in for a node's Python or a scheduler's client."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROMPT = (
    '-it\'s "quoted"  $(touch injected) `id` $HOME $(JAXFILL_PROCESS) $$ $$$ 100%j %% \\n \\ ! * {{ 1 }}'
    "\nEND\r\n#SBATCH --hold\t\x01\x1b[0m\x7f\x85\u2028 é 中文 😀 "
)
# Words that a shell, srun or a YAML parser might take for something else.
WORDS = [":", "", "n", "1e3", "0o17", "null", "~", "a b", "$$", "é'", "=", "<<"]
READ = ["read", "--model=m", "--prompt", PROMPT, *(part for word in WORDS for part in ("--track", word))]
TOKEN = "not-a-real-token-4711"


def program(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{sys.executable}\nimport json, os, sys, time\n{source}\n")
    path.chmod(0o755)
    return path


def recorder(path, then=""):
    """A program that notes how it was run, for `records(path)`."""
    Path(f"{path}.calls").mkdir(parents=True)
    return program(
        path,
        f"""
call = dict(arguments=sys.argv[1:], environment=dict(os.environ), folder=os.getcwd(), pid=os.getpid())
if "-f" in sys.argv or "--parsable" in sys.argv:
    call["input"] = sys.stdin.read()
name = f"{path}.calls/{{time.time_ns()}}-{{os.getpid()}}"
with open(name, "w") as file:
    json.dump(call, file)
os.rename(name, name + ".json")
{then}""",
    )


def records(path):
    return [json.loads(file.read_text()) for file in sorted(Path(f"{path}.calls").glob("*.json"))]


def put_on_path(monkeypatch, folder):
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.2)
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def daemon(folder, *command):
    with (
        (folder / f"{Path(command[0]).name}.out").open("a") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
