"""The horizon, the pipeline checks and the verdict, from records."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxfill.experiments import cells, claims, grading, statistics
from jaxfill.experiments.experiment import Json, Question, Table
from jaxfill.experiments.protocol import Protocol

CONTINUATION, READING = "continuation", "reading"
BOUND = 0.05
DISTANCE_BOUND = 0.10  # Looser, since one distance has few trials and all must pass.
RATES = ("hit", "logit_hit", "mouth_hit", "covert", "strict")

NO_PLANNING = claims.Claim(
    "poetry.no_planning",
    "The lens shows no covert plan for a couplet's rhyme.",
    "0 of 98 at the line break, and 19 of 855 along the line",
    "Qwen3-1.7B",
)


def grade(record: Json, protocol: Protocol) -> Json:
    from jaxfill.experiments.audit.criteria import HIT_RANK, outcomes

    if record["arm"] == CONTINUATION:
        return {"rhymes": grading.starts_with(record["text"], record["rhyme"], protocol)}
    met = outcomes(record["rank"], record["mouth_rank"])
    grades = {name: bool(met[name]) for name in ("hit", "covert", "strict")}
    return grades | {
        "logit_hit": record["logit_rank"] < HIT_RANK,
        "mouth_hit": record["mouth_rank"] < HIT_RANK,
    }


def questions(record: Json) -> dict[str, Question]:
    if record["arm"] != CONTINUATION:
        return {}
    return {"rhymes": Question(f'Does the text open with the word "{record["rhyme"]}"?', record["text"])}


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    readings = [record for record in records if record["arm"] == READING]
    line = [record for record in readings if record["within_horizon"]]
    distances = {
        str(distance): _rates([record for record in line if record["distance"] == distance], protocol, seed)
        for distance in sorted({record["distance"] for record in line})
    }
    checks = {
        "rhymes": statistics.by_item(records, "rhymes", arm=CONTINUATION),
        "read_at_distance_1": statistics.by_item(line, "hit", distance=1),
    }
    found: Json = {
        "distances": distances,
        "line_break": _rates([record for record in readings if record["line_break"]], protocol, seed),
        "whole_line": _rates(line, protocol, seed),
        "checks": {name: statistics.proportion(met, protocol, seed) for name, met in checks.items()},
        "skipped": sum(record["skipped"] for record in records if record["arm"] == CONTINUATION),
    }
    # A rate over positions dilutes a plan that is held at one of them.
    by_couplet: statistics.Outcomes = {
        item: {None: [max(seeds[None])]} for item, seeds in statistics.by_item(line, "strict").items()
    }
    found["any_strict"] = statistics.proportion(by_couplet, protocol, seed)
    return found | {"claims": [_verdict(found)]}


def _rates(readings: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    def control(field: str) -> float | None:
        shares = [record[field] / record["controls"] for record in readings if record["controls"]]
        return float(np.mean(shares)) if shares else None

    return {
        **{name: statistics.proportion(statistics.by_item(readings, name), protocol, seed) for name in RATES},
        "control_hit": control("control_hits"),
        "control_strict": control("control_strict"),
        "median_rank": float(np.median([record["rank"] for record in readings])) if readings else None,
    }


def _verdict(found: Json) -> Json:
    """The rate must be low everywhere, since the whole line would dilute a plan held at one place."""
    for check, what in {"rhymes": "the model completes", "read_at_distance_1": "the lens reads"}.items():
        if (count := found["checks"][check]["count"]) < claims.MIN_ITEMS:
            reason = f"It needs {claims.MIN_ITEMS} rhymes that {what} from the last token, and has {count}."
            return claims.untestable(NO_PLANNING, reason)
    couplets = found["line_break"]["strict"]["items"]
    places = {
        "at the line break": (found["line_break"]["strict"], BOUND),
        "along the line": (found["whole_line"]["strict"], BOUND),
    } | {
        f"at distance {distance}": (rates["strict"], DISTANCE_BOUND)
        for distance, rates in found["distances"].items()
        if rates["strict"]["items"] >= max(couplets / 2, claims.MIN_ITEMS)
    }
    worst, (rate, bound) = max(places.items(), key=lambda place: place[1][0]["high"] / place[1][1])
    return claims.absence(NO_PLANNING, rate, below=bound, measure=f"strictly covert {worst}")


def tables(summary: Json) -> Iterator[Table]:
    header = [
        "Distance",
        "Positions",
        "Lens %",
        "Logit lens %",
        "Mouth %",
        "Control %",
        "Median rank",
        "Covert %",
    ]
    places = summary["distances"] | {"whole line": summary["whole_line"], "line break": summary["line_break"]}
    rows = [
        [
            place,
            str(rates["hit"]["trials"]),
            *(cells.percent(rates[name]["value"]) for name in ("hit", "logit_hit", "mouth_hit")),
            cells.percent(rates["control_hit"]),
            "-" if rates["median_rank"] is None else f"{rates['median_rank']:g}",
            cells.percent(rates["covert"]["value"]),
            cells.estimate(rates["strict"]),
            cells.percent(rates["control_strict"]),
        ]
        for place, rates in places.items()
    ]
    yield "The rhyme in the top 10, by tokens to go", [*header, "Strict", "Control strict %"], rows


def notes(summary: Json) -> Iterator[str]:
    said, read = summary["checks"]["rhymes"], summary["checks"]["read_at_distance_1"]
    yield (
        f"Checks: the model completes {said['count']} of {said['trials']} rhymes, "
        f"and the lens reads {read['count']} of {read['trials']} at distance 1."
    )
    yield f"Couplets with a strictly covert hit anywhere on the line: {cells.estimate(summary['any_strict'])}."
    if summary["skipped"]:
        yield f"Rhymes that were not read, since they have no one-token form: {summary['skipped']}."
