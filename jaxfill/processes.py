"""A job of several processes, which all run the same program on one mesh and so must take the same decisions.

`jaxfill launch` tells each its place through the variables below. Alone, a process needs none of this, nor JAX.
Every function here but `is_writer` and `count` must be called by all the processes, in the same order.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from jaxfill.errors import JaxfillError

COORDINATOR, COUNT, INDEX = "JAXFILL_COORDINATOR", "JAXFILL_PROCESSES", "JAXFILL_PROCESS"
_HEARTBEAT_SECONDS = 60

Value = TypeVar("Value")


def join() -> None:
    """Connects to the job's other processes, if there are any. It must come before JAX's first use."""
    if int(os.environ.get(COUNT, 1)) == 1 or _is_joined():
        return
    import jax

    # That service would take SIGTERM for itself, and ignore it.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        os.environ[COORDINATOR],
        int(os.environ[COUNT]),
        int(os.environ[INDEX]),
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def count() -> int:
    return sys.modules["jax"].process_count() if _is_joined() else 1


def is_writer() -> bool:
    """Every process has the same results, so the first alone stores and shows them."""
    return not _is_joined() or sys.modules["jax"].process_index() == 0


def from_each(value: Value) -> list[Value]:
    """Every process's `value`, which must be plain JSON, in their order."""
    if count() == 1:
        return [value]
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    # A power of two, so that few shapes are compiled. JSON ignores the blanks.
    size = 1 << int(process_allgather(np.int32(len(text))).max()).bit_length()
    gathered = process_allgather(np.frombuffer(text.ljust(max(size, 64)), np.uint8))
    return [json.loads(row.tobytes()) for row in gathered]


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


def _is_joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
