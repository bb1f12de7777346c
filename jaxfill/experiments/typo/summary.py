"""Dose curves of correction and of the report probe, and verdicts, from graded records."""

from collections.abc import Iterator, Sequence

from jaxfill.experiments import cells, dosing, statistics
from jaxfill.experiments.claims import Claim
from jaxfill.experiments.experiment import Json, Table
from jaxfill.experiments.protocol import Protocol

SIDES = ("clean", "typo")
USUAL_DOSE = 0.5  # At 1, the article's models no longer answer the question.
OUTCOMES = ("fixed", "erased", "echo", "broken")
PUSHES = {"erase": "clean", "inject": "typo"}  # The side that each goes towards.

ERASURE = Claim(
    "typo.erasure",
    "Erasing the typo axis stops the model correcting a misspelling.",
    "54.5% still corrected at dose 0.5, against 100% under the control",
    "Qwen3-1.7B",
)
REPORT = Claim(
    "typo.report",
    "The model's report of a spelling mistake follows the typo axis.",
    "-0.15 nats at dose 0.5",
    "Qwen3-1.7B",
)
CLAIMS = [ERASURE, REPORT]


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    corrections = [record for record in records if record["kind"] == "correction"]
    reports = [record for record in records if record["kind"] == "report"]
    baselines = [record for record in corrections if record["arm"] == "baseline"]
    fixed = {record["item"]: record["covert"] for record in baselines if record["fixed"]}
    kept = [record for record in corrections if record["item"] in fixed]
    pushed = {push: [each for each in reports if each["towards"] == side] for push, side in PUSHES.items()}

    def by_subset(trials: Sequence[Json]) -> Json:
        subsets = {"all": trials, "covert": [record for record in trials if record["covert"]]}
        return {
            name: {each: dosing.rates(rows, each, protocol, seed, test=each == "erased") for each in OUTCOMES}
            for name, rows in subsets.items()
        }

    curve = [
        {
            "dose": dose,
            "subsets": by_subset([record for record in kept if record["dose"] == dose]),
            "margins": {
                push: dosing.changes(pushed[push], "margin", dose, protocol, seed) for push in PUSHES
            },
            "report": _report([record for record in reports if record["dose"] == dose], protocol, seed),
            "damage": dosing.damage(records, SIDES, dose, protocol, seed),
        }
        for dose in dosing.doses(corrections)
    ]
    dose, judges = dosing.operating_dose(curve, kept, ["erased"], SIDES, USUAL_DOSE, protocol)
    subsets = by_subset(list(filter(judges, kept)))
    report = _report(list(filter(judges, reports)), protocol, seed)
    misspelt, clean = (statistics.by_item(pushed[push], "margin", arm="baseline") for push in PUSHES)
    return {
        "prompts": len(baselines),
        "kept": {"all": len(fixed), "covert": sum(fixed.values())},
        "unedited_report": statistics.difference(misspelt, clean, protocol, seed),
        "curve": curve,
        "operating": {"dose": dose, "subsets": subsets, "report": report},
        "claims": [
            dosing.verdict(ERASURE, subsets["all"]["erased"]["gain"], dose, "corrections erased"),
            dosing.verdict(REPORT, report, dose, "nats of margin with the push"),
        ],
    }


def _report(trials: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    """How much further than its control the edit moves the margin: up when injecting, down when erasing.

    Any push may make a model say no. Such a drift enters once with each sign, and so cancels.
    """

    def with_the_push(record: Json) -> float:
        return record["margin"] if record["towards"] == "typo" else -record["margin"]

    edit, control = (statistics.by_item(trials, with_the_push, arm=arm) for arm in dosing.ARMS)
    return statistics.difference(edit, control, protocol, seed)


def tables(summary: Json) -> Iterator[Table]:
    curve, operating = summary["curve"], summary["operating"]
    header = ["Dose", "Items", "Kept", "Fixed", "Control", "Erased", "Control", "Echo", "Broken"]

    def row(point: Json, name: str) -> list[str]:
        found = point["subsets"][name]
        rest = [cells.percent(found[outcome]["edit"]["value"]) for outcome in ("echo", "broken")]
        start = [f"{point['dose']:g}", name, str(found["fixed"]["edit"]["items"])]
        return [*start, *dosing.shown(found["fixed"]), *dosing.shown(found["erased"]), *rest]

    yield (
        "Correction under erasure",
        header,
        [row(point, name) for name in summary["kept"] for point in curve],
    )
    if operating["dose"] is not None:
        yield "At the operating dose", header, [row(operating, name) for name in summary["kept"]]
    yield (
        "Report probe: change in the yes-less-no margin, in nats",
        ["Dose", "Erased from a typo", "Control", "Injected into clean text", "Control", "With the push"],
        [
            [
                f"{point['dose']:g}",
                *(cell for push in PUSHES for cell in dosing.shown(point["margins"][push])),
                cells.estimate(point["report"]),
            ]
            for point in curve
        ],
    )
    yield dosing.damage_table(summary)


def notes(summary: Json) -> Iterator[str]:
    yield f"{summary['kept']['all']} of {summary['prompts']} items are kept: unedited, the model corrects them."
    yield f"Unedited, a typo moves the report's margin by {cells.estimate(summary['unedited_report'])} nats."
    yield from dosing.dose_notes(summary)
