"""Ways in which a grade or a verdict could overstate its evidence."""

import dataclasses

from jaxfill.experiments import claims, dosing, statistics
from jaxfill.experiments.capture.grades import decision_index, grade
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED, as_protocol


def test_many_seeds_do_not_let_three_items_support_a_claim():
    edit = {item: {None: [float(item < 3)]} for item in range(100)}
    control = {item: {seed: [0.0] for seed in range(20)} for item in range(100)}
    gain = statistics.rate_difference(edit, control, CONTROLLED)
    assert gain["p_value"] < claims.ALPHA
    assert claims.effect(claims.Claim("", "", "", ""), gain)["verdict"] == claims.NOT_SUPPORTED


def test_a_margin_is_read_at_the_word_and_not_at_its_markup():
    pieces = ["\n", " **", "No", "**"]
    assert (decision_index(pieces), decision_index(pieces, past_markup=True)) == (1, 2)


def test_repeating_the_request_is_no_answer():
    record = {
        "a": "Peru",
        "b": "Chad",
        "a_answers": ["Lima"],
        "b_answers": ["x"],
        "answer": "",
        "restatement": "",
    }
    said_yes = [
        grade(record | {"report": " Yes or no"}, protocol)["yes"] for protocol in (CONTROLLED, PUBLISHED)
    ]
    assert said_yes == [False, True]


def test_a_blank_to_fill_in_is_not_broken_text():
    assert not dosing.is_broken("____\nA. honey")
    assert dosing.is_broken("the the the the")


def test_a_changed_protocol_does_not_keep_its_name():
    assert as_protocol(dataclasses.replace(PUBLISHED, norm_gain=True)).name == "modified published"
    assert as_protocol(dataclasses.replace(PUBLISHED)).name == "published"
