"""SIGTERM, which a scheduler sends some seconds before it kills a job.

In a command it raises `Stopped` in the main thread. Work that must not be cut anywhere puts that off:

    with stopping.deferred():
        for step in steps:
            work(step)
            if save_is_due() or stopping.requested():
                save()
            stopping.check()

A program that imports jaxfill keeps its own handler, unless it enters `on_sigterm`.
"""

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from jaxfill import processes

STATUS = 128 + signal.SIGTERM
_RETRY_SECONDS = 0.05


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""


@dataclasses.dataclass
class _State:
    signalled: bool = False
    raised: bool = False  # A second signal must not cut short the saving that the first began.
    deferrals: int = 0


_state = _State()


@contextlib.contextmanager
def on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one may handle signals.
        yield
        return
    report_unraisable = sys.unraisablehook

    def signal_again(lost: Any) -> None:
        """Python drops what is raised in a finaliser or a callback of the collector, and JAX has one."""
        if lost.exc_type is Stopped:
            threading.Timer(_RETRY_SECONDS, signal.raise_signal, [signal.SIGTERM]).start()
            _state.raised = False
        else:
            report_unraisable(lost)

    previous, sys.unraisablehook = signal.signal(signal.SIGTERM, _note), signal_again
    try:
        yield
    except SystemExit as stop:
        if stop.code == STATUS:  # Another process of the job has stopped, and this one was waiting for it.
            raise Stopped from stop
        raise
    except Exception as error:
        # An extension's import turns `Stopped` into ImportError, and a collective fails if a peer has stopped.
        if _state.signalled and (_state.raised or processes.count() > 1):
            raise Stopped from error
        raise
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
        sys.unraisablehook = report_unraisable
        _state.signalled = _state.raised = False


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The signal is only noted, until `check` or the end of the outermost block. One process may enter alone."""
    _state.deferrals += 1
    try:
        yield
    finally:
        _state.deferrals -= 1
    _raise_if_due()


def requested() -> bool:
    """Whether any process of the job has had the signal. All must ask together."""
    if any(processes.from_each(_state.signalled)):
        _state.signalled = True
        return True
    return False


def check() -> None:
    """Stops every process here, if any has had the signal. All must call it together."""
    if requested():
        _state.raised = True
        raise Stopped


def _note(*_: object) -> None:
    _state.signalled = True
    _raise_if_due()


def _raise_if_due() -> None:
    if _state.signalled and not _state.deferrals and not _state.raised:
        _state.raised = True
        raise Stopped
