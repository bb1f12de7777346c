"""What a benchmark is made of: a row times jaxfill, then its peers, each side in a process of its own."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Limits(NamedTuple):
    operations: float  # A second, in a large matmul.
    bytes: float  # A second, read and written by a large copy.


@dataclasses.dataclass(frozen=True)
class Conditions:
    device: str  # As torch names it.
    dtype: str
    full: bool  # Whether to time everything whole, with nothing sampled or left out.
    scratch: Path
    limits: Limits | None = None

    def tolerance(self, float32: float, bfloat16: float) -> float:
        return float32 if self.dtype == "float32" else bfloat16


class Agreement(NamedTuple):
    difference: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.difference <= self.tolerance


@dataclasses.dataclass
class Timing:
    """One side's figures for one piece of work."""

    name: str = ""  # Of the work on our side, and of the peer on the other.
    seconds: float | None = None
    answer: Any = None  # For the peer to check.
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    # What the work cannot do without. They give its floor, and either side may count them.
    operations: float = 0
    bytes: float = 0
    agreement: Agreement | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    targets: dict[str, bool] = dataclasses.field(default_factory=dict)  # Ours: whether each is met.
    speedup: float | None = None  # A peer's: how many times faster we mean to be.
    rival: int = 0  # A peer's: which of our timings it stands beside.


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    _: dataclasses.KW_ONLY
    allowance: float = 0  # Its part of the suite's time limit, if there is one, in seconds.

    def prepare(self, conditions: Conditions) -> None:
        """Makes the files that both sides need."""

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        raise NotImplementedError

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        return iter(())
