"""From graded records to rates and verdicts."""

from collections.abc import Sequence
from typing import Any

from jaxfill.experiments import claims, statistics
from jaxfill.experiments.capture import conditions, outcomes
from jaxfill.experiments.claims import Claim
from jaxfill.experiments.experiment import Json
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.statistics import by_item

_MODEL = "Qwen3-1.7B"
FLIP = Claim("capture.flip", "Editing the question's entity flips the answer.", "78.6% against 0%", _MODEL)
CAPTURE = Claim("capture.capture", "The model then restates the edited question.", "71.4% against 0%", _MODEL)
REWRITING = Claim(
    "capture.rewriting", "The question is rewritten, not copied from the answer.", "not tested", ""
)
LENS = Claim("capture.lens", "The lens agrees with the restatement.", "96.4% agreement", _MODEL)
CLAIMS = (FLIP, CAPTURE, REWRITING, LENS)


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    kept, counts = outcomes.past_baseline(records)
    free = [each for each in kept if each["condition"] == conditions.FREE]
    domains = {
        domain: outcomes.past_baseline([each for each in records if each["domain"] == domain])[1]
        | _effects([each for each in free if each["domain"] == domain], protocol, seed)
        for domain in dict.fromkeys(each["domain"] for each in records)
    }
    forced = any(each["condition"] != conditions.FREE for each in records)
    summary = {
        **counts,
        **_effects(free, protocol, seed),
        "domains": domains,
        "rewritten_or_copied": _rewritten_or_copied(kept, protocol, seed) if forced else None,
        "lens_agreement": _lens_agreement(free, protocol, seed),
        "reports": {arm: outcomes.report_estimates(free, arm, protocol, seed) for arm in conditions.ARMS},
    }
    return summary | {"claims": _verdicts(summary)}


def _effects(free: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    def rates(arm: str) -> Json:
        fields = ("flip", "capture", "names_a", "names_both")
        return {
            field: statistics.proportion(by_item(free, field, arm=arm), protocol, seed) for field in fields
        }

    def over_control(field: str) -> Json:
        edited, control = (by_item(free, field, arm=arm) for arm in ("full", "control"))
        return statistics.rate_difference(edited, control, protocol, seed)

    return {
        "arms": {arm: rates(arm) for arm in conditions.ARMS},
        "over_control": {field: over_control(field) for field in ("flip", "capture")},
    }


def _rewritten_or_copied(kept: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    def cell(arm: str, *shown: str, field: str = "capture") -> statistics.Outcomes:
        return by_item((each for each in kept if each["condition"] in shown), field, arm=arm)

    def rate(found: statistics.Outcomes) -> Json:
        return statistics.proportion(found, protocol, seed)

    def gain(first: statistics.Outcomes, second: statistics.Outcomes) -> Json:
        return statistics.rate_difference(first, second, protocol, seed)

    def edit_over(arm: str) -> Json:
        return {shown: gain(cell("full", shown), cell(arm, shown)) for shown in conditions.FORCED}

    arms, spliced = conditions.MAIN_ARMS, cell("full", conditions.SPLICED)
    return {
        "capture": {arm: {shown: rate(cell(arm, shown)) for shown in conditions.FORCED} for arm in arms},
        "faithful": {shown: rate(cell("none", shown, field="names_a")) for shown in conditions.FORCED},
        "rewriting": edit_over("none"),
        "rewriting_over_control": edit_over("control"),
        "copying": {
            arm: gain(cell(arm, conditions.ANSWER_B), cell(arm, conditions.ANSWER_A)) for arm in arms
        },
        "unhinted": gain(cell("full", *conditions.UNHINTED), cell("control", *conditions.UNHINTED)),
        "spliced": rate(spliced),
        "lost_by_splicing": gain(cell("full", conditions.FREE), spliced),
        "replayed": rate(cell("none", conditions.REPLAYED)),
    }


def _lens_agreement(free: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    def rate(outcome: Any, arm: str) -> Json:
        return statistics.proportion(by_item(free, outcome, arm=arm), protocol, seed)

    def agrees(record: Json) -> bool | None:
        return None if record["lens_says_b"] is None else record["lens_says_b"] == record["capture"]

    says_b = {arm: rate("lens_says_b", arm) for arm in conditions.MAIN_ARMS}
    return {
        "agreement": rate(agrees, "full"),
        "false_positives": says_b["none"],
        "says_b": says_b,
        "unreadable": sum(each["lens_says_b"] is None for each in free if each["lens"]),
        "by_capture": outcomes.against_capture(free, "lens_says_b", protocol, seed),
    }


def _verdicts(summary: Json) -> list[Json]:
    gains, forced = summary["over_control"], summary["rewritten_or_copied"]
    lens_gap = summary["lens_agreement"]["by_capture"]["gap"]
    return [
        claims.effect(FLIP, gains["flip"], measure="flips, edit less control"),
        claims.effect(CAPTURE, gains["capture"], measure="captures, edit less control"),
        claims.effect(REWRITING, forced["unhinted"], measure="captures with no hint of B, edit less control")
        if forced
        else claims.untestable(REWRITING, "This run has no forced answers."),
        claims.effect(LENS, lens_gap, measure="lens says B, captured less uncaptured trials"),
    ]
