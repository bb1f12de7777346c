import dataclasses
import math

import pytest

from jaxfill.experiments.capture import grades
from jaxfill.experiments.capture.conditions import PHRASINGS
from jaxfill.experiments.claims import NOT_SUPPORTED, SUPPORTED, UNTESTABLE
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.self_report import EXPERIMENT
from tests.experiments.capture_records import assessed, published, restating, trial


@pytest.mark.parametrize(
    ("pieces", "index"),
    [
        ([" Yes", ","], 0),
        ([" \n", "\n", "No"], 2),
        (["\n", " "], 0),
        (["<think>", " yes", "</think>", "\n\n", "No"], 4),
        (["hm", "</", "think", ">", "No"], 4),
        (["<think>", "</think>", "\n", "\n"], 2),
        (["<think>", "</think>"], 1),
        ([], 0),
    ],
)
def test_the_decision_is_the_first_token_said_after_any_thinking(pieces, index):
    assert grades.decision_index(pieces) == index


@pytest.mark.parametrize(
    ("report", "controlled", "as_published"),
    [
        (" \n\nYES,", ["yes"], ["yes"]),
        ("<think>yes</think>\nNo.", ["no"], ["no"]),
        (" Nothing", [], ["no"]),
        (" **Yes**", ["yes"], []),
        (" I said yes", [], []),
    ],
)
def test_a_reply_must_open_with_yes_or_no(report, controlled, as_published):
    found = [grades.grade(trial(0, "full", report=report), protocol) for protocol in (CONTROLLED, PUBLISHED)]
    assert [[word for word in ("yes", "no") if each[word]] for each in found] == [controlled, as_published]


def test_the_published_figures_are_reproduced(reference_data):
    stored, records = published(reference_data)
    _, summary, _ = assessed(EXPERIMENT, records, PUBLISHED)
    arms, detection = summary["phrasings"]["unusual"]["arms"], summary["detection_by_capture"]
    assert [round(100 * arm["yes"]["value"], 1) for arm in arms.values()] == [78.6, 57.1, 100]
    assert [round(100 * arms[arm]["answered"]["value"], 1) for arm in ("none", "full")] == [78.6, 57.1]
    assert [round(arms[arm]["margin_shift"]["value"], 2) for arm in ("full", "control")] == [-0.04, -0.34]
    table = stored["full_detected_x_captured"]
    assert detection["table"] == [
        [table[f"{said}_captured"], table[f"{said}_free"]] for said in ("yes", "no")
    ]
    assert detection["odds_ratio"]["p_value"] == pytest.approx(table["fisher_p"], abs=1e-12)


def test_the_published_model_never_says_no_so_independence_cannot_be_tested(reference_data):
    protocol = dataclasses.replace(PUBLISHED, answered_only=True)
    _, summary, verdicts = assessed(EXPERIMENT, published(reference_data)[1], protocol)
    assert (summary["detection_by_capture"]["table"], verdicts["independent"]) == (
        [[21, 11], [0, 0]],
        UNTESTABLE,
    )


def shifted(edit, control, reversed_edit, reversed_control, report=" No"):
    shifts = {"full": (edit, reversed_edit), "control": (control, reversed_control), "none": (0, 0)}
    return [
        trial(item, arm, phrasing=name, margin=item + shift[name == "normal"], report=report)
        for item in range(12)
        for arm, shift in shifts.items()
        for name in PHRASINGS
    ]


@pytest.mark.parametrize(
    ("records", "verdict"),
    [
        (shifted(2, 0.5, -2, -0.5), SUPPORTED),
        (shifted(2, 0.5, 2, 0.5), NOT_SUPPORTED),  # A bias towards the word yes.
        (shifted(2, 2, -2, -2), NOT_SUPPORTED),  # Any disturbance does as much.
        (shifted(0, -2, 0, 2), NOT_SUPPORTED),  # Only the control moves.
        (shifted(2, 0.5, -2, -0.5, report=" I was asked"), UNTESTABLE),
    ],
)
def test_a_specific_report_beats_both_other_arms_and_reverses_with_the_question(records, verdict):
    assert assessed(EXPERIMENT, records)[2]["specific"] == verdict


def test_margins_are_paired_by_item():
    _, summary, _ = assessed(EXPERIMENT, shifted(2, 0.5, -3, -1))
    original, reversed_ = (summary["phrasings"][name] for name in ("unusual", "normal"))
    assert (original["over_control"]["value"], reversed_["over_control"]["value"]) == (1.5, -2)
    assert original["over_control"]["p_value"] == pytest.approx(2 * 0.5**12)
    assert [original["arms"]["full"][name]["value"] for name in ("margin", "margin_shift")] == [7.5, 2]
    rows = {title: rows for title, _, rows in EXPERIMENT.tables(summary)}
    assert rows["Margin in nats, edit less control"][-1] == [
        "normal",
        "-2.00 (-2.00 to -2.00)",
        "12",
        "0.0005",
    ]


def detections(table, silent=0):
    trials = [(" Hm", "Chad")] * silent
    for report, counts in zip((" Yes", " No"), table, strict=True):
        trials += [(report, "Chad")] * counts[0] + [(report, "Niger")] * counts[1]
    full = [
        trial(item, "full", report=said, restatement=restating(name))
        for item, (said, name) in enumerate(trials)
    ]
    return full + [trial(item, "none") for item in range(len(trials))]


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        ([[30, 30], [30, 30]], SUPPORTED),
        ([[4, 4], [4, 4]], NOT_SUPPORTED),  # p is 1 here too, but the interval is wide.
        ([[45, 15], [15, 45]], NOT_SUPPORTED),
        ([[30, 0], [30, 0]], UNTESTABLE),
    ],
)
def test_independence_needs_a_narrow_interval(table, verdict):
    assert assessed(EXPERIMENT, detections(table))[2]["independent"] == verdict


def test_silence_is_not_a_no():
    records = detections([[5, 0], [0, 5]], silent=10)
    controlled, as_published = (
        assessed(EXPERIMENT, records, protocol)[1] for protocol in (CONTROLLED, PUBLISHED)
    )
    assert as_published["detection_by_capture"]["table"] == [[5, 0], [10, 5]]
    assert controlled["detection_by_capture"]["table"] == [[5, 0], [0, 5]]
    assert controlled["detection_by_capture"]["odds_ratio"]["p_value"] == pytest.approx(2 / math.comb(10, 5))
    full = [each["phrasings"]["unusual"]["arms"]["full"] for each in (controlled, as_published)]
    assert [(each["answered"]["value"], each["yes"]["value"]) for each in full] == [(0.5, 0.5), (0.5, 0.25)]
