"""Handing a job's other processes what the writer has read, however large it is."""

import json
from collections.abc import Callable
from typing import TypeVar

from jaxfill import processes

Value = TypeVar("Value")

_PIECE = 2**20  # Characters. The job's coordinator takes messages of 4 MB, and quoting can double a piece.


def from_writer(read: Callable[[], Value]) -> Value:
    """As `processes.by_writer`, for a result such as a whole run's records."""
    if processes.count() == 1:
        return read()
    pieces: list[str] = []

    def cut() -> int:
        text = json.dumps(read())
        pieces.extend(text[start : start + _PIECE] for start in reversed(range(0, len(text), _PIECE)))
        return len(pieces)

    return json.loads("".join(processes.by_writer(pieces.pop) for _ in range(processes.by_writer(cut))))
