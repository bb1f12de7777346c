import signal
import time

import pytest

from jaxfill import stopping


def terminate():
    signal.raise_signal(signal.SIGTERM)


def test_the_signal_waits_for_a_check_or_the_outermost_blocks_end():
    for last_step in (stopping.check, lambda: None):
        steps = []
        with pytest.raises(stopping.Stopped), stopping.on_sigterm():
            with stopping.deferred():
                stopping.check()
                with stopping.deferred():
                    terminate()
                steps.append(stopping.requested())
                last_step()
                steps.append("end of block")
            steps.append("too far")
        assert steps == [True, "end of block"][: 1 if last_step is stopping.check else 2]


def test_a_second_signal_lets_the_saving_finish_and_the_old_handler_returns():
    before, saved = signal.getsignal(signal.SIGTERM), []
    with pytest.raises(stopping.Stopped), stopping.on_sigterm():
        try:
            terminate()
        finally:
            terminate()
            saved.append(True)
    assert saved and signal.getsignal(signal.SIGTERM) == before and not stopping.requested()


def test_a_stop_that_a_library_turns_into_another_error_is_still_a_stop():
    with pytest.raises(stopping.Stopped), stopping.on_sigterm():
        try:
            terminate()
        except stopping.Stopped:
            raise ImportError("initialization failed") from None


def test_a_signal_that_lands_in_a_finaliser_is_not_lost():
    with pytest.raises(stopping.Stopped), stopping.on_sigterm():
        type("Finalised", (), {"__del__": lambda self: terminate()})()
        for _ in range(1000):
            time.sleep(0.01)
