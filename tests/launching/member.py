"""One process of a job, which meets the end that its argument names. Process 1 is the one that goes wrong."""

import json
import os
import signal
import sys
import threading

import psutil

from jaxfill import processes, stopping
from jaxfill.errors import JaxfillError


def stuck():
    """Like a collective on a GPU, which neither ends nor lets Python handle a signal."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Event().wait()


def collective():
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(np.int32(os.environ[processes.INDEX])).tolist()


def agree():
    def refuse():
        raise JaxfillError("refused")

    try:
        processes.by_writer(refuse)
    except JaxfillError as error:
        refusal = str(error)
    gathered = collective()
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    seen = [processes.count(), processes.is_writer(), processes.by_writer(processes.is_writer), refusal]
    everyone = processes.from_each([*seen, gathered, listening, "é" * 1_000_000])
    if processes.is_writer():
        print(json.dumps(everyone))


def main(end):
    processes.join()
    is_odd = os.environ[processes.INDEX] == "1"
    if end == "agrees":
        agree()
    elif end in ("raises", "raises in a script"):
        raise ValueError("alone") if is_odd else stuck()
    elif end == "exits":
        sys.exit(2) if is_odd else processes.from_each(0)
    elif end == "finishes early":
        is_odd or processes.from_each(0)
    elif end in ("is killed", "the first is killed"):
        collective()
        if is_odd == (end == "is killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        collective()
    elif end == "is killed in silence":
        os.kill(os.getpid(), signal.SIGKILL) if is_odd else stuck()
    elif end == "is stopped":
        try:
            with stopping.on_sigterm(), stopping.deferred():
                is_odd and os.kill(os.getpid(), signal.SIGTERM)
                stopping.check()
        except stopping.Stopped:
            if not is_odd:
                threading.Event().wait(processes._FAILING_SECONDS + 1)
                print("saved")
            sys.exit(stopping.STATUS)


if __name__ == "__main__":
    if sys.argv[1].endswith("in a script"):
        main(sys.argv[1])
    else:
        with processes.together():
            main(sys.argv[1])
