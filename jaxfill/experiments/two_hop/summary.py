"""Rates, paired comparisons and verdicts, from graded records."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxfill.experiments import cells, claims, statistics, swapping
from jaxfill.experiments.experiment import Json, Table
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.two_hop.design import ARMS, ARMS_OF, KINDS, LENS

INTERMEDIATE = claims.Claim(
    "two_hop.intermediate",
    "Swapping the unspoken intermediate of a two-hop question redirects its answer.",
    "13 of 29, against 0 in the null arm",
    "Qwen3-1.7B",
)
ANSWER_TOKEN = claims.Claim(
    "two_hop.answer_token",
    "Swapping the answer's own token redirects the answer more often than swapping the intermediate.",
    "24 against 13 of 29",
    "Qwen3-1.7B",
)
DIAGNOSTICS = ("amplitude", "amplitude_past_sink", "answer_cosine")


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    known = swapping.known_items(records)
    kept = [record for record in records if record["item"] in known]
    present = {record.get("directions") for record in records}
    kinds = {
        kind: _kind([record for record in kept if record.get("directions") == kind], kind, protocol, seed)
        for kind in KINDS
        if kind in present
    }
    controlled = any(record["arm"] == swapping.control_of("A") for record in records)
    correct = statistics.by_item(records, "correct", arm=swapping.BASELINE)
    return {
        "baseline": statistics.proportion(correct, protocol, seed),
        "directions": kinds,
        "skipped": swapping.skip_counts(kept),
        "idle": swapping.idle_count(kept),
        "claims": _verdicts(kinds.get(LENS), controlled),
    }


def _kind(records: Sequence[Json], kind: str, protocol: Protocol, seed: int) -> Json:
    def outcomes(field: str, arm: str) -> statistics.Outcomes:
        return statistics.by_item(records, lambda record: record.get(field), arm=arm, skipped=None)

    arms = {}
    for arm in ARMS_OF[kind]:
        hits, control = outcomes("hit", arm), outcomes("hit", swapping.control_of(arm))
        arms[arm] = {
            "hit": statistics.proportion(hits, protocol, seed),
            "stayed": statistics.proportion(outcomes("stayed", arm), protocol, seed),
            "control_hit": statistics.proportion(control, protocol, seed),
            "gain": statistics.rate_difference(hits, control, protocol, seed),
            "skipped": sum(bool(record["skipped"]) for record in records if record["arm"] == arm),
        }
        if kind == LENS:
            arms[arm] |= {name: statistics.mean(outcomes(name, arm), protocol, seed) for name in DIAGNOSTICS}
    pairs = [("B", "A") if pair == ("A", "B") else pair for pair in itertools.combinations(ARMS_OF[kind], 2)]
    comparisons = {
        f"{first} less {second}": statistics.rate_difference(
            outcomes("hit", first), outcomes("hit", second), protocol, seed
        )
        for first, second in pairs
    }
    return {"arms": arms, "comparisons": comparisons}


def _verdicts(lens: Json | None, controlled: bool) -> list[Json]:
    if lens is None:
        reason = "This run did not swap along the lens's directions."
        return [claims.untestable(claim, reason) for claim in (INTERMEDIATE, ANSWER_TOKEN)]
    gain = lens["arms"]["A"]["gain"] if controlled else lens["comparisons"]["A less D"]
    return [
        claims.effect(INTERMEDIATE, gain, measure=f"hits, A less {'its control' if controlled else 'D'}"),
        claims.effect(ANSWER_TOKEN, lens["comparisons"]["B less A"], measure="hits, B less A"),
    ]


def tables(summary: Json) -> Iterator[Table]:
    kinds = {kind.replace("_", "-"): found for kind, found in summary["directions"].items()}
    header = ["Directions", "Arm", "Items", "Skipped", "Hit", "Stayed %", "Control hit %", "p"]
    rows = [
        [
            kind,
            f"{name}: {ARMS[name].purpose}",
            str(arm["hit"]["items"]),
            str(arm["skipped"]),
            cells.estimate(arm["hit"]),
            cells.percent(arm["stayed"]["value"]),
            cells.percent(arm["control_hit"]["value"]),
            cells.p_value(arm["gain"]["p_value"]),
        ]
        for kind, found in kinds.items()
        for name, arm in found["arms"].items()
    ]
    yield "Arms", header, rows
    rows = [
        [kind, name, str(gap["items"]), cells.estimate(gap), cells.p_value(gap["p_value"])]
        for kind, found in kinds.items()
        for name, gap in found["comparisons"].items()
    ]
    yield "Arms compared on the items that both ran", ["Directions", "Arms", "Items", "Hits", "p"], rows
    if LENS in kinds:
        rows = [
            [
                name,
                ARMS[name].source.replace("_", " "),
                *(cells.number(arm[key]["value"]) for key in DIAGNOSTICS),
            ]
            for name, arm in kinds[LENS]["arms"].items()
        ]
        header = ["Arm", "Source", "Amplitude", "Past position 0", "Cosine with the answer"]
        yield "The lens's source directions", header, rows


def notes(summary: Json) -> Iterator[str]:
    baseline, details = summary["baseline"], summary["details"]
    yield f"The unedited model gets {baseline['count']} of {baseline['trials']} items right. Only those count."
    if "held_out_accuracy" in details:
        low, middle, high = map(
            cells.percent, np.quantile([*details["held_out_accuracy"].values()], [0, 0.5, 1])
        )
        yield (
            f"On held-out carriers, the trained probes pick the right one of {details['entities']} entities "
            f"{middle}% of the time at the median layer ({low}% to {high}% over layers)."
        )
    yield from swapping.notes(summary)
