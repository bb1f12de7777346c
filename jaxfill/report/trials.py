"""What the page's script needs from a run's records."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from jaxfill.experiments.experiment import Json
from jaxfill.text.display import visible

PAGE_BUDGET = 12_000_000  # Characters of trials, shared evenly by the runs.
_LONGEST_TEXT, _LONGEST_STRUCTURE = 400, 60
_MOUTH_RANKS = (0, 1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500, 700, 1000, 2000, 5000)


def listing(records: Sequence[Json], budget: int) -> Json:
    """Rows of text. Past the budget it keeps evenly spaced items, each with all of its arms."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    rows = [[_text(record.get(column)) for column in columns] for record in records]
    by_item: dict[str, list[list[str]]] = {}
    for index, (record, row) in enumerate(zip(records, rows, strict=True)):
        by_item.setdefault(str(record.get("item", index)), []).append(row)
    kept, sizes = rows, [len(json.dumps(trials)) for trials in by_item.values()]
    if sum(sizes) > budget:
        stride = math.ceil(sum(sizes) / budget)
        spaced = zip(list(by_item.values())[::stride], itertools.accumulate(sizes[::stride]), strict=True)
        kept = [row for trials, spent in spaced if spent <= budget for row in trials]
    return {"columns": list(map(visible, columns)), "rows": kept, "total": len(rows)}


def _text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    longest = _LONGEST_TEXT if isinstance(value, str) else _LONGEST_STRUCTURE
    return visible(text[:longest]) + "…" * (len(text) > longest)


def mouth_sweep(summary: Json, records: Sequence[Json]) -> Json:
    """An audit's covert rate at each stop of the slider.

    Records keep each word's own ranks, but its controls' hits only as counts at a few thresholds. So the floor,
    and the interval that is compared with it, come from the summary and are missing elsewhere.
    """
    hit, strict = (summary["thresholds"][name] for name in ("hit", "strict"))
    rows = []
    floored: set[int] = set()
    for family, results in summary["families"].items():
        for lens, found in results["lenses"].items():
            words = [r for r in records if (r["family"], r["lens"]) == (family, lens) and not r["skipped"]]
            mouth_ranks = [word["mouth_rank"] for word in words if word["rank"] < hit]
            stored = {0: found["hit"]} | {int(rank): each for rank, each in found["sweep"].items()}
            floored |= stored.keys()
            if words:
                counts = {stop: sum(rank >= stop for rank in mouth_ranks) for stop in _MOUTH_RANKS}
                stops = [stored.get(stop, {}) | {"count": count} for stop, count in counts.items()]
                rows.append({"family": visible(family), "lens": lens, "words": len(words), "stops": stops})
    return {
        "ranks": _MOUTH_RANKS,
        "start": _MOUTH_RANKS.index(strict),
        "floored": sorted(floored),
        "rows": rows,
    }
