"""Running a function in a process of its own, so that its memory is its own and a deadline can end it."""

import atexit
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks.row import Timing

# Imported once, by the process that the others are forked from. None of these starts a device.
_LIBRARIES = ["jax", "flax.struct", "scipy.stats", "torch", "transformers.modeling_utils"]
_SECONDS_TO_EXIT = 2


class Failure(Exception):
    pass


class Processes:
    def __init__(self, fork: bool) -> None:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = (
            "1"  # torch's other way to look for a GPU spoils a fork.
        )
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
        self._context: Any = multiprocessing.get_context("forkserver" if fork else "spawn")
        self._context.set_forkserver_preload(_LIBRARIES)
        # Unless the server is waited for, `time` and a scheduler's accounts miss all that its children used.
        atexit.register(multiprocessing.forkserver._forkserver._stop)

    def call(self, function: Callable[..., Any], *arguments: Any, deadline: float | None = None) -> Any:
        (result,) = self.iterate(functools.partial(_one, function), *arguments, deadline=deadline)
        return result

    def iterate(self, function: Callable[..., Iterable], *arguments: Any, deadline: float | None) -> Iterator:
        """What `function` yields, as it comes. `deadline` is a reading of `time.monotonic`."""
        ours, theirs = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_serve, args=(theirs, function, arguments), daemon=True)
        process.start()
        theirs.close()
        try:
            while ours.poll(deadline and max(deadline - time.monotonic(), 0)):
                kind, value = ours.recv()
                if kind != "value":
                    process.join(_SECONDS_TO_EXIT)
                if kind == "end":
                    return
                if kind == "failure":
                    raise Failure(value)
                yield value
            raise Failure("cut off at its deadline")
        except EOFError:
            process.join()
            raise Failure(f"its process ended with the code {process.exitcode}") from None
        finally:
            process.kill()
            process.join()


def _one(function: Callable[..., Any], *arguments: Any) -> Iterator:
    yield function(*arguments)


def _serve(pipe: Connection, function: Callable[..., Iterable], arguments: tuple) -> None:
    import jax

    gc.freeze()  # One side's collections should not have to walk the other side's libraries.
    jax.config.update("jax_enable_compilation_cache", False)  # So that compile times are real.
    libraries = psutil.Process().memory_info().rss
    try:
        for value in function(*arguments):
            if isinstance(value, Timing) and value.peak_bytes is None:
                value.peak_bytes = _peak_bytes(libraries)
            pipe.send(("value", value))
        pipe.send(("end", None))
    except Exception as error:  # One failure should not cost the other measurements.
        traceback.print_exc()
        pipe.send(("failure", f"{type(error).__name__}: {error}".splitlines()[0]))


def _peak_bytes(libraries: int) -> int:
    """So far, on the GPU if there is one, and otherwise in resident memory."""
    import jax

    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if jax.live_arrays() and (stats := jax.local_devices()[0].memory_stats()):
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - libraries
