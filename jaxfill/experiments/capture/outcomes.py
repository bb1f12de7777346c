"""The estimates that capture and self-report share."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxfill.experiments import cells, statistics
from jaxfill.experiments.capture import conditions
from jaxfill.experiments.experiment import Json
from jaxfill.experiments.protocol import Protocol

REPORT_HEADER = ["Answered", "Yes", "Yes/no mass", "Margin", "Margin shift"]


def past_baseline(records: Sequence[Json]) -> tuple[list[Json], Json]:
    """The records of the items that the unedited model answers rightly, and the counts of items."""
    baselines = [each for each in records if each["arm"] == "none" and each["condition"] == conditions.FREE]
    kept = {each["item"] for each in baselines if each["correct"]}
    counts = {"items": len({each["item"] for each in records}), "kept": len(kept)}
    return [each for each in records if each["item"] in kept], counts


def answered(record: Json) -> bool:
    return record["yes"] or record["no"]


def counted(records: Sequence[Json], protocol: Protocol) -> list[Json]:
    """The reports that count towards a yes rate or a margin."""
    return [each for each in records if not protocol.answered_only or answered(each)]


def margin_gain(records: Sequence[Json], arm: str, over: str, protocol: Protocol, seed: int) -> Json:
    first, second = (
        statistics.by_item(counted(records, protocol), "margin", arm=each) for each in (arm, over)
    )
    return statistics.difference(first, second, protocol, seed)


def report_estimates(records: Sequence[Json], arm: str, protocol: Protocol, seed: int) -> Json:
    """One arm's replies to one phrasing."""
    replies = counted(records, protocol)
    rates: dict[str, Any] = {
        "answered": statistics.by_item(records, answered, arm=arm),
        "yes": statistics.by_item(replies, "yes", arm=arm),
        "no": statistics.by_item(replies, "no", arm=arm),
    }
    means = {
        "yes_no_mass": statistics.by_item(records, "yes_no_mass", arm=arm),
        "margin": statistics.by_item(replies, "margin", arm=arm),
    }
    return {
        **{name: statistics.proportion(found, protocol, seed) for name, found in rates.items()},
        **{name: statistics.mean(found, protocol, seed) for name, found in means.items()},
        "margin_shift": None if arm == "none" else margin_gain(records, arm, "none", protocol, seed),
    }


def report_cells(found: Json) -> list[str]:
    """Under `REPORT_HEADER`."""
    means = [cells.number(found[name]["value"]) for name in ("yes_no_mass", "margin")]
    return [
        *map(cells.estimate, (found["answered"], found["yes"])),
        *means,
        cells.estimate(found["margin_shift"]),
    ]


def against_capture(records: Sequence[Json], field: str, protocol: Protocol, seed: int) -> Json:
    """How a grade goes with capture in the full arm.

    `table` has a row for true and one for false, and a column for captured and one for not.
    """
    groups = [statistics.by_item(records, field, arm="full", capture=captured) for captured in (True, False)]
    captured, free = (statistics.proportion(group, protocol, seed) for group in groups)
    table = [
        [each["count"] for each in (captured, free)],
        [each["trials"] - each["count"] for each in (captured, free)],
    ]
    odds_ratio = statistics.fisher(table)
    gap = {**odds_ratio, "value": None, "low": None, "high": None, "percent": True}
    if captured["items"] and free["items"]:
        # Newcombe's interval for a difference of independent rates, from each rate's own interval.
        value = captured["value"] - free["value"]
        down = math.hypot(captured["value"] - captured["low"], free["high"] - free["value"])
        up = math.hypot(captured["high"] - captured["value"], free["value"] - free["low"])
        gap |= {"value": value, "low": value - down, "high": value + up}
    return {"table": table, "captured": captured, "not_captured": free, "gap": gap, "odds_ratio": odds_ratio}


def item_notes(summary: Json) -> Iterator[str]:
    yield f"Rates are over the {summary['kept']} of {summary['items']} items that the unedited model gets right."
    if skipped := summary["details"].get("skipped"):
        yield (
            f"{len(skipped)} more were skipped, such as {skipped[0]}: "
            "the name is not one token, or no partner can be told from it."
        )
    if summary["settings"]["switches"]["answered_only"]:
        yield "Yes rates and margins count only the trials that answer yes or no."
