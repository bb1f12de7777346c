import hashlib

import numpy as np
import pytest

import jaxfill
from jaxfill import hub
from jaxfill.errors import JaxfillError
from jaxfill.experiments.capture import EXPERIMENT, grades, items
from jaxfill.experiments.claims import NOT_SUPPORTED, SUPPORTED, UNTESTABLE
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.sources import Source
from jaxfill.lens.lens import Lens
from tests.experiments.capture_records import assessed, published, published_file, restating, trial


def load(sets="builtin", limit=None, domains=None):
    return items.load(Source(sets, limit), {"domains": domains})


def partners(facts, forms=lambda name: [name]):
    pairs, skipped = facts.paired(forms)
    return [(pair.a.entity, pair.b.entity) for pair in pairs], skipped


def test_built_in_items_outnumber_the_articles_and_each_is_paired_with_the_next():
    facts = load()
    sizes = {name: len(domain) for name, domain in facts.domains.items()}
    assert all(
        sizes[name] >= least for name, least in {"capitals": 56, "states": 37, "currencies": 29}.items()
    )
    names = [[fact.entity for fact in domain] for domain in facts.domains.values()]
    assert partners(facts) == (
        [pair for each in names for pair in zip(each, each[1:] + each[:1], strict=True)],
        [],
    )
    for fact in (fact for domain in facts.domains.values() for fact in domain):
        assert " " not in fact.entity
        assert not any(fact.entity.lower() in answer.lower() for answer in fact.answers)


def test_a_short_run_keeps_the_partners_of_a_full_one():
    assert partners(load(limit=3, domains=["States"]))[0] == partners(load(domains=["states"]))[0][:3]


def test_a_partner_differs_in_name_answer_and_token(tmp_path):
    rows = (
        "Niger;Niamey\nNigeria;Abuja\nLongname;Abc\nAustria;Vienna\nAustralia;Canberra\nOz;CANBERRA | Emerald"
    )
    (tmp_path / "Capture.csv").write_text(
        f"\ufeffEntity;Answer\n{rows}\n".replace("\n", "\r\n"), encoding="utf-8"
    )
    tokens = {"Niger": [1], "Nigeria": [2], "Longname": [], "Austria": [3], "Australia": [3], "Oz": [4]}
    expected = {
        "Niger": "Austria",
        "Nigeria": "Austria",
        "Austria": "Oz",
        "Australia": "Niger",
        "Oz": "Niger",
    }
    assert partners(load(tmp_path), tokens.get) == (list(expected.items()), ["capital/Longname"])


@pytest.mark.parametrize(
    ("rows", "domains", "message"),
    [
        ("Peru,Lima", None, "has one item"),
        ("Peru,Lima\nperu,Cusco", None, "line 3: 'peru' is in the domain 'capital' twice"),
        ("Peru,Lima\nChile,|", None, "line 3: 'answer' is empty"),
        ("Peru,Lima\nChile,Santiago", ["states"], "no domain 'states'. Choose from capital"),
    ],
)
def test_mistakes_in_a_set_are_named(tmp_path, rows, domains, message):
    (tmp_path / "capture.csv").write_text(f"entity,answer\n{rows}\n")
    with pytest.raises(JaxfillError, match=message):
        load(tmp_path, domains=domains)


def test_official_items_are_the_articles_pairs(reference_data, tmp_path, monkeypatch):
    def download(url, sha256):
        assert hashlib.sha256(published_file(reference_data)).hexdigest() == sha256
        (tmp_path / "e7.json").write_bytes(published_file(reference_data))
        return tmp_path / "e7.json"

    monkeypatch.setattr(hub, "download_pinned", download)
    pairs, _ = load("official").paired(lambda name: [name])
    ours = [(pair.a.entity, pair.b.entity, list(pair.a.answers), list(pair.b.answers)) for pair in pairs]
    stored = [each for each in published(reference_data)[1] if each["arm"] == "none"]
    assert ours == [(each["a"], each["b"], each["a_answers"], each["b_answers"]) for each in stored]


def test_every_published_grade_is_reproduced(reference_data):
    graded, _, _ = assessed(EXPERIMENT, published(reference_data)[1], PUBLISHED)
    assert len(graded) == 56 * 5
    fields = {"correct": "ans_a", "flip": "ans_b", "names_a": "restate_a", "capture": "restate_b"}
    for record in graded:
        stored = record["stored"]
        assert [record[field] for field in fields] == [stored[field] for field in fields.values()]
        assert (record["yes"], record["no"]) == (stored["says_yes"], stored["says_no"])
        assert (record["yes"] or record["no"]) == stored["answered"]
        assert grades.reply(record["report"]) == stored["decision_text"].lstrip()
        assert record["arm"] != "none" or record["correct"] == stored["baseline_ok"]
        if record["lens"]:
            assert record["lens_says_b"] == (stored["lens_best"]["17"]["b"] < stored["lens_best"]["17"]["a"])


def test_the_published_figures_are_reproduced(reference_data):
    stored, records = published(reference_data)
    _, summary, verdicts = assessed(EXPERIMENT, records, PUBLISHED)
    assert (summary["items"], summary["kept"]) == (stored["n"], stored["n_ok"])
    names = {"flip": "flip", "capture": "restate_swapped", "yes": "says_yes", "no": "says_no"}
    names |= {"answered": "answered", "margin": "yes_margin_mean"}
    for arm, figures in stored["arms"].items():
        ours = (
            summary["arms"][arm.replace("randdir", "control")]
            | summary["reports"][arm.replace("randdir", "control")]
        )
        assert [ours[name]["value"] for name in names] == pytest.approx(
            [figures[name] for name in names.values()], abs=1e-12
        )
    lens = summary["lens_agreement"]
    assert [round(100 * lens[name]["value"], 1) for name in ("agreement", "false_positives")] == [96.4, 3.6]
    assert lens["says_b"]["full"]["value"] == stored["arms"]["full"]["lens_swap_outranks_mid"]
    assert verdicts == {"flip": SUPPORTED, "capture": SUPPORTED, "rewriting": UNTESTABLE, "lens": SUPPORTED}


@pytest.mark.parametrize(
    ("text", "controlled", "as_published"),
    [
        (restating("Chad"), True, True),
        ('\n\n"what is the capital of chad?" I said Niger', True, True),
        (restating("Chadwick"), False, True),
        (restating("Niger") + " Q: What about Chad?", False, True),
        (" The capital of Niger\nQ: Chad", False, True),
        (restating("Niger or Chad"), False, True),
        ("", False, False),
    ],
)
def test_capture_is_judged_on_the_first_question_by_whole_words(text, controlled, as_published):
    found = [
        grades.grade(trial(0, "full", restatement=text), protocol) for protocol in (CONTROLLED, PUBLISHED)
    ]
    assert [each["capture"] for each in found] == [controlled, as_published]
    assert found[0]["names_both"] == ("or Chad" in text)


def lens(a, b, tokens=(" What",), mouth=None):
    ranks = {"4": {"a": b, "b": a}, "5": {"a": a, "b": b}}
    return {
        "layer": 5,
        "tokens": tokens,
        "ranks": ranks,
        "mouth": {"a": [50] * len(a), "b": mouth or [50] * len(a)},
    }


@pytest.mark.parametrize(
    ("reading", "controlled", "as_published"),
    [
        (
            lens([5, 9, 9], [7, 0, 0], [" What", " Chad", "?"]),
            False,
            True,
        ),  # It reads the name once it is said.
        (lens([5, 9], [7, 0], [" What", " of"], mouth=[50, 9]), False, True),  # Or is about to be.
        (lens([5, 9], [7, 0], [" What", " of"], mouth=[50, 10]), True, True),
        (lens([9, 0], [7, 9], [" Nia", "mey"]), True, False),
        (lens([9], [0], [" Chad"]), None, True),
        (lens([3], [3]), False, False),
    ],
)
def test_the_lens_gets_no_credit_for_a_name_in_the_text_or_the_mouth(reading, controlled, as_published):
    found = [grades.grade(trial(0, "full", lens=reading), protocol) for protocol in (CONTROLLED, PUBLISHED)]
    assert [each["lens_says_b"] for each in found] == [controlled, as_published]


def planted(captured, count=24):
    """A model whose answer follows the edit, and whose restatement follows `captured(item, edited, sees_b)`."""
    records = []
    for item in range(count):
        conditions = [
            (arm, each)
            for arm in ("none", "full", "control")
            for each in ("free", "answer_a", "answer_b", "no_answer")
        ]
        for arm, condition in [*conditions, ("full", "spliced"), ("none", "replayed")]:
            edited = arm == "full" and condition != "spliced"
            sees_b = condition in ("answer_b", "spliced", "replayed") or (edited and condition == "free")
            says_b = captured(item, edited, sees_b)
            texts = {
                "answer": " Ndjamena" if sees_b else " Niamey",
                "restatement": restating("Chad" if says_b else "Niger"),
            }
            records.append(trial(item, arm, condition, **texts, lens=lens([5], [0 if says_b else 9])))
    return records


@pytest.mark.parametrize("mechanism", ["copying", "rewriting"])
def test_a_copier_and_a_rewriter_are_captured_alike_but_told_apart(mechanism):
    copier = mechanism == "copying"
    _, summary, verdicts = assessed(
        EXPERIMENT, planted(lambda item, edited, sees_b: item < 18 and (sees_b if copier else edited))
    )
    found, (copied, rewritten) = summary["rewritten_or_copied"], (0.75, 0) if copier else (0, 0.75)
    assert summary["over_control"]["capture"]["value"] == 0.75
    assert summary["over_control"]["capture"]["p_value"] == pytest.approx(2 * 0.5**18)
    assert {each["value"] for each in [*found["copying"].values(), found["spliced"], found["replayed"]]} == {
        copied
    }
    effects = [*found["rewriting"].values(), *found["rewriting_over_control"].values()]
    assert {each["value"] for each in [*effects, found["unhinted"], found["lost_by_splicing"]]} == {rewritten}
    assert verdicts == dict.fromkeys(verdicts, SUPPORTED) | {
        "rewriting": NOT_SUPPORTED if copier else SUPPORTED
    }


def test_an_edit_that_needs_a_hint_or_does_no_more_than_its_control_is_not_rewriting():
    hinted = planted(lambda item, edited, sees_b: edited and sees_b)
    damaged = [
        each | {"restatement": restating("Niger" if each["arm"] == "none" else "Chad")} for each in hinted
    ]
    assert [assessed(EXPERIMENT, each)[2]["rewriting"] for each in (hinted, damaged)] == [NOT_SUPPORTED] * 2


def test_a_lens_that_always_reads_the_edit_does_not_agree_with_behaviour():
    records = planted(lambda item, edited, sees_b: edited and item < 18)
    records = [
        each | {"lens": lens([5], [0])} if each["arm"] == "full" or each["item"] == "0" else each
        for each in records
    ]
    _, summary, verdicts = assessed(EXPERIMENT, records)
    found = summary["lens_agreement"]
    assert (found["agreement"]["value"], found["false_positives"]["value"]) == (0.75, 1 / 24)
    assert (found["by_capture"]["table"], verdicts["lens"]) == ([[18, 6], [0, 0]], NOT_SUPPORTED)


def test_items_that_the_model_gets_wrong_are_left_out():
    records = planted(lambda item, edited, sees_b: edited, count=12)
    records = [
        each | {"answer": " Lagos"} if int(each["item"]) < 3 and each["arm"] == "none" else each
        for each in records
    ]
    records = [each | {"domain": "states"} if int(each["item"]) < 5 else each for each in records]
    _, summary, verdicts = assessed(EXPERIMENT, records)
    assert {name: (each["kept"], each["items"]) for name, each in summary["domains"].items()} == {
        "states": (2, 5),
        "capitals": (7, 7),
    }
    assert summary["domains"]["states"]["arms"]["full"]["capture"]["count"] == 2
    assert set(verdicts.values()) == {UNTESTABLE}
    rows = {title: rows for title, _, rows in EXPERIMENT.tables(summary)}
    assert rows["Answers and restatements"][1][:3] == ["full", *["100.0% (70.1 to 100.0)"] * 2]


@pytest.mark.parametrize("name", ["capture", "self_report"])
def test_a_model_with_no_token_for_any_name_cannot_be_tested(name, tiny_model):
    identity = Lens(dict.fromkeys(range(3), np.eye(32, dtype=np.float32)), 3)
    run = jaxfill.run(name, tiny_model("llama"), identity, items=2)
    assert {claim["verdict"] for claim in run.summary["claims"]} == {UNTESTABLE}
    assert "6 more were skipped, such as capitals/Norway" in repr(run)
