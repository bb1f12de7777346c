"""Running rows, within a time limit if there is one."""

import time
from collections.abc import Iterator, Sequence

from benchmarks.apart import Failure, Processes
from benchmarks.results import Json, lines
from benchmarks.row import Conditions, Row, Timing


def measure_row(row: Row, conditions: Conditions, processes: Processes, deadline: float | None) -> list[Json]:
    """A failure keeps what was measured before it."""
    assert conditions.limits is not None
    ours: list[Timing] = []
    peers: list[Timing] = []
    failures, side = [], "preparing"
    try:
        processes.call(row.prepare, conditions, deadline=deadline)
        side = "jaxfill"
        ours.extend(processes.iterate(row.ours, conditions, deadline=deadline))
        side = "peer"
        peers.extend(processes.iterate(row.peers, conditions, ours, deadline=deadline))
    except Failure as failure:
        failures.append({"row": row.name, "work": f"{row.name} ({side})", "failure": str(failure)})
    return [*lines(row.name, ours, peers, conditions.limits), *failures]


def with_deadlines(rows: Sequence[Row], end: float | None) -> Iterator[tuple[Row, float | None]]:
    """A row may take twice its allowance, or twice its share of the time that is left if that is more.

    So one that hangs costs the others little, and on a slow machine the first rows are whole and the last are lost.
    """
    for index, row in enumerate(rows):
        share, now = row.allowance / (sum(each.allowance for each in rows[index:]) or 1), time.monotonic()
        yield row, end and min(end, now + 2 * max(row.allowance, share * (end - now)))
