"""Running out of memory, on a device or on the host, as an error that says what to change."""

import contextlib
from collections.abc import Iterator

from jaxfill.errors import JaxfillError

_XLA_WORDS = ("RESOURCE_EXHAUSTED", "Out of memory")  # XLA has no exception type for it.


class OutOfMemory(JaxfillError):
    """Unlike most errors, it can strike one process of a job and spare the rest."""


@contextlib.contextmanager
def explained(kept: str | None = None) -> Iterator[None]:
    """`kept` names the work that has been saved, if the same command can take it up."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not any(words in str(error) for words in _XLA_WORDS):
            raise
        advice = "Try --stream, --dtype=bfloat16, a larger --mesh or shorter prompts."
        if kept:
            advice = (
                f"{kept} are kept: add --stream or a larger --mesh to go on from them. "
                "--dtype=bfloat16 or shorter prompts also need less, but start again."
            )
        raise OutOfMemory(f"Out of memory. {advice}") from error
