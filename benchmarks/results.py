"""The figures of a run, as JSON and as a Markdown table."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import GIB
from benchmarks.row import Limits, Timing

Json = dict[str, Any]

_HEADER = (
    "Work|jaxfill|Peer|Its time|Speed-up|Target|Of the limit|Compiling|Peak GiB (peer's)|Difference|Notes"
)
_LEGEND = (
    "jaxfill's times are warm, and compiling is apart. The limit is the time that the work's operations would take "
    "at the matmul rate or its bytes at the copy rate, whichever is longer. Peak memory is the GPU's if there is "
    "one, and otherwise resident memory beyond that of the libraries, up to that point in the row. The difference "
    "is between the two answers."
)


def lines(row: str, ours: Sequence[Timing], peers: Sequence[Timing], limits: Limits) -> Iterator[Json]:
    """One for each of our timings beside each of its peers."""
    for index, timing in enumerate(ours):
        rivals = [peer for peer in peers if peer.rival == index]
        floor = max(
            max(each.operations / limits.operations, each.bytes / limits.bytes) for each in (timing, *rivals)
        )
        for peer in rivals or [Timing()]:
            speedup = peer.seconds / timing.seconds if peer.seconds and timing.seconds else None
            aimed = {f"{peer.speedup:.3g}x": speedup >= peer.speedup} if speedup and peer.speedup else {}
            agreement = peer.agreement or timing.agreement
            yield {
                "row": row,
                "work": timing.name,
                "seconds": timing.seconds,
                "compile_seconds": timing.compile_seconds,
                "peak_bytes": timing.peak_bytes,
                "share_of_limit": floor / timing.seconds if floor and timing.seconds else None,
                "peer": peer.name or None,
                "peer_seconds": peer.seconds,
                "peer_peak_bytes": peer.peak_bytes,
                "speedup": speedup,
                "targets": aimed | timing.targets,
                "difference": agreement and _finite(agreement.difference),
                "tolerance": agreement and agreement.tolerance,
                "notes": timing.notes + peer.notes,
                "failure": None if agreement is None or agreement.holds else "the answers disagree",
            }


@dataclasses.dataclass
class Results:
    folder: Path
    about: Json
    lines: list[Json] = dataclasses.field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(line["failure"] for line in self.lines)

    def add(self, new: Sequence[Json]) -> None:
        """Rewrites both files, so that a run that is cut off keeps every row that it finished."""
        from jaxfill import files

        self.lines += new
        self.folder.mkdir(parents=True, exist_ok=True)
        files.write_json(self.folder / "results.json", self.about | {"lines": self.lines})
        files.write_text(self.folder / "results.md", self.markdown())

    def markdown(self) -> str:
        about, columns = self.about, _HEADER.split("|")
        versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
        heading = (
            f"`{about['command']}` on {about['machine']}, in {about['dtype']}, with {versions}. Times are "
            f"{about['clock']}. The machine multiplies at {about['operations_per_second'] / 1e9:,.0f} GFLOP/s and "
            f"copies at {about['bytes_per_second'] / 1e9:,.0f} GB/s."
        )
        table = [_joined(columns), "|---" * len(columns) + "|", *map(table_row, self.lines)]
        return "\n".join([heading, "", *table, "", _LEGEND, ""])


def table_row(line: Json) -> str:
    def shown(key: str, form: Any) -> str:
        return "" if line.get(key) is None else form(line[key])

    targets = [f"{name}: {'met' if met else '**missed**'}" for name, met in line.get("targets", {}).items()]
    peaks = [shown("peak_bytes", lambda size: f"{size / GIB:.1f}")]
    peaks.append(shown("peer_peak_bytes", lambda size: f"({size / GIB:.1f})"))
    notes = [shown("failure", "**FAILED**: {}".format), *line.get("notes", [])]
    return _joined(
        [
            line["work"],
            shown("seconds", _duration),
            shown("peer", str),
            shown("peer_seconds", _duration),
            shown("speedup", "{:.2f}x".format),
            "; ".join(targets),
            shown("share_of_limit", "{:.0%}".format),
            shown("compile_seconds", "{:.1f} s".format),
            " ".join(filter(None, peaks)),
            shown("difference", lambda gap: f"{gap:.0e}" if gap else "0"),
            "; ".join(filter(None, notes)),
        ]
    )


def _joined(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (1e3 * seconds, "ms")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
