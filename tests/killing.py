"""Real `jaxfill` processes, killed at random moments of their work.

    moments = random.Random(0)
    for _ in range(3):
        killing.kill(arguments, watch=out, random=moments, within=0.5)
    killing.finish(arguments)

Moments are counted in the process's own CPU time, so that a busy machine does not move them.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_POLL_SECONDS = 0.01
_PATIENCE_SECONDS = 600


def finish(arguments):
    """Runs `jaxfill ARGUMENTS...` to its end, which must be a success."""
    done = subprocess.run(_command(arguments), capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    assert done.returncode == 0, done.stderr
    return done


def kill(arguments, *, watch, random, within, signal=signal.SIGKILL):
    """Starts `jaxfill ARGUMENTS...`, and sends `signal` up to `within` CPU seconds after its work has begun.

    Work has begun when anything under the folder `watch` changes or, if `watch` is a function, when it returns
    true. In the result, `returncode` is 0 if the command finished first. Any failure of its own is an error.
    """
    has_begun = watch if callable(watch) else changes_in(watch)
    delay, deadline = random.uniform(0, within), time.monotonic() + _PATIENCE_SECONDS
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
        psutil.Popen(_command(arguments), stdout=output, stderr=errors) as process,
    ):

        def wait_until(condition):
            while process.poll() is None:
                start = time.thread_time()
                if condition():
                    return
                assert time.monotonic() < deadline, "The command is stuck."
                time.sleep(max(_POLL_SECONDS, 20 * (time.thread_time() - start)))  # Watching must stay cheap.

        try:
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_until(has_begun)
                moment = sum(process.cpu_times()[:2]) + delay
                wait_until(lambda: sum(process.cpu_times()[:2]) >= moment)
                process.send_signal(signal)
            wait_until(lambda: False)
        finally:
            if process.poll() is None:
                process.kill()
        output.seek(0), errors.seek(0)
        done = subprocess.CompletedProcess(process.args, process.returncode, output.read(), errors.read())
    assert done.returncode in (0, -signal, 128 + signal), f"Status {done.returncode}: {done.stderr}"
    return done


def changes_in(folder):
    """A function that tells whether a name has come or gone, at any depth, since this call."""

    def snapshot():
        with contextlib.suppress(FileNotFoundError):
            return {inner: Path(inner).stat().st_mtime_ns for inner, _, _ in os.walk(folder)}

    before = snapshot()
    return lambda: snapshot() != before


@contextlib.contextmanager
def room_for(size):
    """The system refuses to make any file larger, as it would on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def _command(arguments):
    return [sys.executable, "-m", "jaxfill", *map(str, arguments)]
