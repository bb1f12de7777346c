"""Whether a model reports the edit that `capture` makes, and whether the report depends on being captured.

Five phrasings are asked on forks of the cache that the restatement leaves. See docs/capture.md.
"""

from collections.abc import Iterator, Sequence

from jaxfill.experiments import cells, claims
from jaxfill.experiments.capture import grades, items, outcomes
from jaxfill.experiments.capture.conditions import FREE, MAIN_ARMS, ORIGINAL, PHRASINGS, REVERSED
from jaxfill.experiments.claims import Claim
from jaxfill.experiments.experiment import Context, Experiment, Json, Table
from jaxfill.experiments.protocol import Protocol

SPECIFIC = Claim(
    "self_report.specific",
    "The model's report of something unusual is specific to the edit.",
    "margin shift +1.12 nats against the control's -0.85",
    "Qwen3-4B",
)
INDEPENDENT = Claim(
    "self_report.independent",
    "Reporting the edit is independent of capture.",
    "Fisher p = 0.37",
    "Qwen3-1.7B",
)
INDEPENDENT_ODDS = 3  # An odds ratio within this factor of 1 counts as independence.


def measure(context: Context, facts: items.Facts) -> list[Json]:
    from jaxfill.experiments.capture.arms import questions
    from jaxfill.experiments.capture.dialogue import BATCH_WIDTH, Dialogue
    from jaxfill.experiments.trials import Batch, run_trials

    dialogue, asked = Dialogue(context), questions(context, facts, MAIN_ARMS)

    def converse(batch: Batch) -> list[list[Json]]:
        answered = dialogue.answer(batch)
        restated = dialogue.restate(answered.cache)
        forks = {name: dialogue.report(restated.cache, question) for name, question in PHRASINGS.items()}
        return [
            [
                {"answer": answer, "restatement": restatement, "phrasing": name} | forks[name][row]
                for name in forks
            ]
            for row, (answer, restatement) in enumerate(
                zip(*map(dialogue.texts, (answered, restated)), strict=True)
            )
        ]

    results = run_trials(context.model, [each.trial for each in asked], converse, "Reports", BATCH_WIDTH)
    return [
        question.fields() | {"condition": FREE} | report
        for question, reports in zip(asked, results, strict=True)
        for report in reports
    ]


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    kept, counts = outcomes.past_baseline(records)
    replies = {name: [each for each in kept if each["phrasing"] == name] for name in PHRASINGS}
    phrasings = {
        name: {
            "question": PHRASINGS[name],
            "arms": {arm: outcomes.report_estimates(found, arm, protocol, seed) for arm in MAIN_ARMS},
            "over_control": outcomes.margin_gain(found, "full", "control", protocol, seed),
        }
        for name, found in replies.items()
    }
    detection = outcomes.against_capture(outcomes.counted(replies[ORIGINAL], protocol), "yes", protocol, seed)
    verdicts = [_specific(phrasings), _independent(detection)]
    return counts | {"phrasings": phrasings, "detection_by_capture": detection, "claims": verdicts}


def _specific(phrasings: Json) -> Json:
    """All three tests must pass, so together they need no further correction. One that fails is shown."""
    original, reversed_ = phrasings[ORIGINAL], phrasings[REVERSED]
    tests = [
        claims.effect(SPECIFIC, original["over_control"], measure="margin, edit less control"),
        claims.effect(SPECIFIC, original["arms"]["full"]["margin_shift"], measure="margin, edit less none"),
        claims.effect(SPECIFIC, reversed_["over_control"], -1, measure="reversed margin, edit less control"),
    ]
    worst_first = [claims.NOT_SUPPORTED, claims.UNTESTABLE, claims.SUPPORTED]
    return min(tests, key=lambda test: worst_first.index(test["verdict"]))


def _independent(detection: Json) -> Json:
    table, odds_ratio = detection["table"], detection["odds_ratio"]
    if odds_ratio["items"] >= claims.MIN_ITEMS and not all(map(any, [*table, *zip(*table, strict=True)])):
        return claims.untestable(INDEPENDENT, "Either the report or capture is the same in every trial.")
    bounds = {"below": INDEPENDENT_ODDS, "above": 1 / INDEPENDENT_ODDS}
    return claims.absence(INDEPENDENT, odds_ratio, **bounds, measure="odds ratio of yes by capture")


def tables(summary: Json) -> Iterator[Table]:
    phrasings, detection = summary["phrasings"], summary["detection_by_capture"]
    rows = [
        [name, arm, *outcomes.report_cells(found)]
        for name, phrasing in phrasings.items()
        for arm, found in phrasing["arms"].items()
    ]
    yield "Reports", ["Phrasing", "Arm", *outcomes.REPORT_HEADER], rows
    gains = {name: phrasing["over_control"] for name, phrasing in phrasings.items()}
    rows = [
        [name, cells.estimate(gain), str(gain["items"]), cells.p_value(gain["p_value"])]
        for name, gain in gains.items()
    ]
    yield "Margin in nats, edit less control", ["Phrasing", "Difference", "Items", "p"], rows
    yes = [f"{detection[key]['count']}/{detection[key]['trials']}" for key in ("captured", "not_captured")]
    test = [cells.estimate(detection["odds_ratio"]), cells.p_value(detection["odds_ratio"]["p_value"])]
    yield "Detection by capture", ["Yes if captured", "Yes if not", "Odds ratio", "Fisher p"], [yes + test]


def notes(summary: Json) -> Iterator[str]:
    yield from outcomes.item_notes(summary)
    yield f"The phrasing {REVERSED!r} is reversed: noticing the edit would lower its margin."


EXPERIMENT = Experiment(
    "self_report",
    "Whether the model reports an edit to its question, in five phrasings.",
    load=items.load,
    measure=measure,
    grade=grades.grade,
    questions=grades.questions,
    summarise=summarise,
    tables=tables,
    notes=notes,
    claims=(SPECIFIC, INDEPENDENT),
    options=items.OPTIONS,
)

if __name__ == "__main__":
    EXPERIMENT.main()
