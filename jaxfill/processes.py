"""A job of several processes, which all run the same program on one mesh and so must take the same decisions.

`jaxfill launch` tells each its place through the variables below. Alone, a process needs none of this, nor JAX.
`from_each` and `by_writer` must be called by all the processes, in the same order.

They also end together. JAX's own exit waits for every process, so one that failed alone would wait for others
that wait for it in a collective. Instead it announces its status, and all exit with that. If one is killed,
JAX aborts the rest when its heartbeat stops.
"""

import atexit
import contextlib
import hashlib
import itertools
import json
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from jaxfill.errors import JaxfillError

logger = logging.getLogger(__name__)

VARIABLES = COORDINATOR, COUNT, INDEX = "JAXFILL_COORDINATOR", "JAXFILL_PROCESSES", "JAXFILL_PROCESS"
LOOPBACK = "127.0.0.1"
STOPPED, LOST = 128 + signal.SIGTERM, 128 + signal.SIGABRT  # LOST is how JAX ends those who outlive a peer.
SAVING_SECONDS = 25  # After SIGTERM. Schedulers allow 30.
_FAILING_SECONDS = 3  # For the others to meet the same error, and report it themselves.
_HEARTBEAT_SECONDS = 30
_JOINING_SECONDS = 900  # Pods start one by one, each after pulling its image.
_SCRIPT_SECONDS = 300
_DAY_SECONDS = (
    86400  # For a wait as long as the job, which would otherwise leave a request behind each second.
)
_PIECE = 2**20  # Characters. The coordinator takes messages of 4 MB.
_END = "jaxfill/end"

Value = TypeVar("Value")


class Place(NamedTuple):
    host: str
    port: int
    processes: int
    process: int


def place() -> Place | None:
    """This process's place in a job of several, from the environment."""
    address, size, index = (os.environ.get(name, "").strip() for name in VARIABLES)
    if not (size or index or address):
        return None
    if not size.isdecimal() or int(size) < 1:
        raise JaxfillError(f"{COUNT} must be the number of processes in the job, not {size!r}.")
    if int(size) == 1 and index in ("", "0"):
        return None
    if not index.isdecimal() or int(index) >= int(size):
        raise JaxfillError(f"{INDEX} must be a number from 0 to {int(size) - 1}, not {index!r}.")
    return Place(*split_address(address, COORDINATOR), int(size), int(index))


def split_address(address: str, name: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if host.split() != [host] or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise JaxfillError(f"{name} must be the first process's HOST:PORT, not {address!r}.")
    return host, int(port)


def join() -> None:
    """Connects to the job's other processes, if there are any. It must come before JAX's first use."""
    if _job() or not (here := place()):
        return
    _connect(here)
    _reserve_output()
    if job := _job():
        job.watcher.start()
        # A script's status is not known at exit, short of an uncaught exception, so its wait has a limit.
        atexit.register(lambda: job.leave(int(hasattr(sys, "last_value")), _SCRIPT_SECONDS))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Encloses a whole program. However it ends in one process, it then ends in all, with the same status."""
    try:
        yield
    except SystemExit as stop:
        if job := _job():
            job.leave(stop.code if isinstance(stop.code, int) else int(stop.code is not None))
        raise
    except Exception:
        if (job := _job()) and job.watcher.is_alive():
            sys.excepthook(*sys.exc_info())  # A command's hides secrets.
            job.leave(1)
        raise
    if job := _job():
        job.leave(0)


def count() -> int:
    return job.size if (job := _job()) else 1


def is_writer() -> bool:
    """Every process has the same results, so the first alone stores and shows them."""
    return not (job := _job()) or job.index == 0


def from_each(value: Value) -> list[Value]:
    """Every process's `value`, which must be plain JSON, in their order. It waits as long as they take."""
    if not (job := _job()):
        return [value]
    texts = job.exchange(json.dumps(value))
    if "" in texts:
        raise JaxfillError(f"Process {texts.index('')} has finished early. All must run the same command.")
    return [json.loads(text) for text in texts]


def by_writer(action: Callable[[], Value]) -> Value:
    """Runs `action` in the writer alone. All wait for it, and get its JSON result or its error."""
    if count() == 1:
        return action()
    outcome: dict[str, Any] = {}
    if is_writer():
        try:
            outcome = {"value": action()}
        except (JaxfillError, OSError) as error:
            from_each({"error": str(error)})
            raise
    outcome = from_each(outcome)[0]
    if "error" in outcome:
        raise JaxfillError(outcome["error"])
    return outcome["value"]


def require_same(what: str, value: Callable[[], Any]) -> None:
    """Each host reads its own files. If they differed, the job would compute with a mixture and not notice."""
    if count() == 1:
        return
    digests = from_each(hashlib.sha256(json.dumps(value(), sort_keys=True).encode()).hexdigest())
    if (odd := next((index for index, each in enumerate(digests) if each != digests[0]), None)) is not None:
        raise JaxfillError(
            f"Processes 0 and {odd} do not have the same {what}. Give every host the same files, and a hub "
            "model as ID@REVISION."
        )


class _Job:
    """Talks through the key-value store of `jax.distributed`, which needs no device and compiles nothing."""

    def __init__(self, state: Any) -> None:
        self.index: int = state.process_id
        self.size: int = state.num_processes
        self.watcher = threading.Thread(target=self._watch, daemon=True)
        self._client, self._service = state.client, state.service
        self._rounds = itertools.count()
        self._leaving = threading.Event()
        self._failure = 0

    def exchange(self, text: str, seconds: float = math.inf) -> list[str]:
        now, deadline = next(self._rounds), time.monotonic() + seconds
        self._put(f"jaxfill/{now}/{self.index}", text)
        texts = [self._get(f"jaxfill/{now}/{index}", deadline) for index in range(self.size)]
        if now:  # All have written in this round, so all have read the last.
            self._client.key_value_delete(f"jaxfill/{now - 1}/{self.index}")
        return texts

    def leave(self, status: int, seconds: float = math.inf) -> None:
        """Returns only if every process has succeeded."""
        if not self.watcher.is_alive():
            return
        if status == 0:
            try:
                status = int(any(self.exchange("", seconds)))
            except SystemExit:
                status = self._failure
            except (RuntimeError, TimeoutError, KeyboardInterrupt):
                status = 1
        with contextlib.suppress(RuntimeError):  # The first announcement stands.
            self._client.key_value_set(_END, f"{self.index} {status}")
        self._leaving.set()
        self.watcher.join()

    def _put(self, key: str, text: str) -> None:
        """A long text goes on in keys below `key`, which are deleted with it."""
        first, *rest = (text[start : start + _PIECE] for start in range(0, len(text) or 1, _PIECE))
        for number, piece in enumerate(rest):
            self._client.key_value_set(f"{key}/{number}", piece)
        self._client.key_value_set(key, f"{len(rest)} {first}")

    def _get(self, key: str, deadline: float) -> str:
        more, _, first = self._wait_for(key, deadline).partition(" ")
        return first + "".join(self._wait_for(f"{key}/{number}", deadline) for number in range(int(more)))

    def _wait_for(self, key: str, deadline: float = math.inf, step_seconds: int = 1) -> str:
        """Python handles a signal only between steps."""
        while True:
            try:
                return self._client.blocking_key_value_get(key, 1000 * step_seconds)
            except RuntimeError as error:
                if self._failure:
                    raise SystemExit(self._failure) from None
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise SystemExit(LOST) from error
            if time.monotonic() > deadline:
                raise TimeoutError(key)

    def _watch(self) -> None:
        """A thread, because the main one may be in a collective that will never end."""
        status = LOST
        try:
            first, self._failure = map(int, self._wait_for(_END, step_seconds=_DAY_SECONDS).split())
            if not self._failure:
                status = 0
                return
            if not self._leaving.wait(SAVING_SECONDS if self._failure == STOPPED else _FAILING_SECONDS):
                logger.warning("Process %d has ended with status %d, so this one does.", first, self._failure)
            _flush()
            # This waits for all. If the failure only followed from a peer's death, JAX aborts here instead.
            self._client.shutdown()
            status = self._failure
            if self._service:
                self._service.shutdown()
        finally:
            if status:
                os._exit(status)


_joined: list[_Job] = []


def _job() -> _Job | None:
    """Also finds a job that the caller has set up with `jax.distributed.initialize`."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if not _joined and state and state.client and state.num_processes > 1:
        _joined.append(_Job(state))
    return _joined[0] if _joined else None


def _connect(here: Place) -> None:
    import jax

    address, is_local = f"{here.host}:{here.port}", here.host in (LOOPBACK, "localhost")
    if here.process == 0:
        _require_free(LOOPBACK if is_local else "", here.port)
    # gRPC would send even this connection to the https_proxy that a cluster sets for downloads.
    direct = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = f"{here.host},{direct}"  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    # That service would take SIGTERM for itself, and ignore it.
    jax.config.update("jax_enable_preemption_service", False)
    if here.process == 0 and not is_local:
        logger.info("Waiting for %d processes at %s.", here.processes, address)
    with _unhandled_signals():
        jax.distributed.initialize(
            address,
            here.processes,
            here.process,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOINING_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=f"{LOOPBACK}:{here.port}" if is_local else None,
        )
    if is_local:
        _keep_collectives_on_loopback()


def _require_free(host: str, port: int) -> None:
    """JAX would crash."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise JaxfillError(f"Cannot listen on port {port} for the job's other processes: {error}.") from error


@contextlib.contextmanager
def _unhandled_signals() -> Iterator[None]:
    """Python's handlers could not run until every process had connected, and there is nothing to save yet."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _keep_collectives_on_loopback() -> None:
    """They would listen on the host's own address. For CPUs, JAX has no setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def cpu_client() -> Any:
        client: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=LOOPBACK))

    xla_bridge.register_backend_factory("cpu", cpu_client, fail_quietly=False)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _reserve_output() -> None:
    """Gloo and NCCL log to standard output, where they would spoil a command's --json."""
    if (old := sys.__stdout__) and old is sys.stdout:
        _flush()
        sys.stdout = os.fdopen(os.dup(1), "w", 1, encoding=old.encoding, errors=old.errors)
        os.dup2(2, 1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
