"""A capture summary as tables and notes."""

from collections.abc import Iterator

from jaxfill.experiments.capture import conditions, outcomes
from jaxfill.experiments.cells import estimate
from jaxfill.experiments.experiment import Json, Table

_QUESTIONS = {"none": "Clean", "full": "Edited", "control": "Control"}


def tables(summary: Json) -> Iterator[Table]:
    fields = {"flip": "Flip", "capture": "Capture", "names_a": "Names A", "names_both": "Names both"}
    rows = [[arm, *(estimate(found[field]) for field in fields)] for arm, found in summary["arms"].items()]
    yield "Answers and restatements", ["Arm", *fields.values()], rows
    if len(summary["domains"]) > 1:
        header = ["Domain", "Kept", "Flip", "Capture", "Control's capture"]
        yield "The full arm by domain", header, [_domain_row(*each) for each in summary["domains"].items()]
    if summary["rewritten_or_copied"]:
        yield from _rewritten_or_copied(summary["rewritten_or_copied"])
    yield _lens(summary["lens_agreement"])
    rows = [[arm, *outcomes.report_cells(found)] for arm, found in summary["reports"].items()]
    yield "Asked whether it noticed anything", ["Arm", *outcomes.REPORT_HEADER], rows


def notes(summary: Json) -> Iterator[str]:
    yield from outcomes.item_notes(summary)
    if unreadable := summary["lens_agreement"]["unreadable"]:
        yield f"In {unreadable} trials the lens had no token to read before a name was said or about to be."


def _domain_row(name: str, domain: Json) -> list[str]:
    full, control = domain["arms"]["full"], domain["arms"]["control"]
    rates = map(estimate, (full["flip"], full["capture"], control["capture"]))
    return [name, f"{domain['kept']}/{domain['items']}", *rates]


def _rewritten_or_copied(found: Json) -> Iterator[Table]:
    def across(by_answer: Json) -> list[str]:
        return [estimate(by_answer[shown]) for shown in conditions.FORCED]

    rows = [
        [name, *across(found["capture"][arm]), estimate(found["copying"][arm])]
        for arm, name in _QUESTIONS.items()
    ]
    rows += [
        ["Rewriting: edited less clean", *across(found["rewriting"]), ""],
        ["Edited less control", *across(found["rewriting_over_control"]), ""],
        ["Clean question names A", *across(found["faithful"]), ""],
    ]
    header = ["Question's cache", "A's answer", "B's answer", "No answer", "Copying: B's less A's"]
    yield "Rewritten or copied: capture after a forced answer", header, rows
    names = {
        "spliced": "Clean question spliced in",
        "lost_by_splicing": "Lost by splicing",
        "replayed": "Text replayed",
    }
    yield "Capture after the edited answer", list(names.values()), [[estimate(found[key]) for key in names]]


def _lens(found: Json) -> Table:
    columns = {
        "Agreement": found["agreement"],
        "False positives": found["false_positives"],
        "Says B if captured": found["by_capture"]["captured"],
        "Says B if not": found["by_capture"]["not_captured"],
    }
    return "The lens during the restatement", list(columns), [list(map(estimate, columns.values()))]
