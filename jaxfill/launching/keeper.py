"""Keeps one process of a local job, on this host or at the far end of ssh.

The launcher writes one line of JSON to its standard input, so no shell or process list sees a prompt or a token
on the way. A further line asks it to kill the process. The end of the input asks it to stop the process, and so
a launcher that is killed, or a connection that breaks, leaves nothing running.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping

from jaxfill.errors import JaxfillError
from jaxfill.processes import SAVING_SECONDS

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def main() -> int:
    # Unbuffered, so as not to swallow the next line.
    order = json.loads(sys.stdin.buffer.raw.readline())  # type: ignore[union-attr]
    environment = os.environ | order["environment"]
    try:
        environment |= gpu_share(environment, order["slot"], order["slots"], order["gpus"])
        process = subprocess.Popen(
            [sys.executable, *order["arguments"]],
            stdin=subprocess.DEVNULL,
            cwd=order["folder"],
            env=environment,
        )
    except (JaxfillError, OSError) as error:
        print(f"jaxfill launch, on {os.uname().nodename}: {error}", file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    threading.Thread(target=_obey, args=[process], daemon=True).start()
    return shell_status(process.wait())


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def gpu_share(environment: Mapping[str, str], slot: int, slots: int, gpus: int | None) -> dict[str, str]:
    """Gives each of a host's `slots` processes its own GPUs, since JAX takes most of every one that it sees."""
    if (slots == 1 and gpus is None) or environment.get("JAX_PLATFORMS") == "cpu":
        return {}
    present = _gpus_present(environment)
    if not present and gpus is None:
        return {}
    each = gpus or max(len(present) // slots, 1)
    if each * slots > len(present):
        raise JaxfillError(
            f"The processes here need {each * slots} GPUs, but there are {len(present)}. "
            "Lower --nodes or --gpus, or set JAX_PLATFORMS=cpu."
        )
    return {_VISIBLE: ",".join(present[slot * each : (slot + 1) * each])}


def _gpus_present(environment: Mapping[str, str]) -> list[str]:
    if _VISIBLE in environment:
        return [name for name in environment[_VISIBLE].replace(",", " ").split() if name != "-1"]
    if not (tool := shutil.which("nvidia-smi", path=environment.get("PATH"))):
        return []
    listing = subprocess.run(
        [tool, "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return [] if listing.returncode else listing.stdout.split()


def _obey(process: subprocess.Popen) -> None:
    if not os.read(sys.stdin.fileno(), 1):
        process.terminate()
        threading.Event().wait(SAVING_SECONDS)
    process.kill()


if __name__ == "__main__":
    sys.exit(main())
