"""The data, the rules for skipping, and the summaries of `fact_swap`, `two_hop` and `poetry`."""

import json
import re

import numpy as np
import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.experiments import claims, fact_swap, poetry, swapping, two_hop
from jaxfill.experiments.experiment import Context
from jaxfill.experiments.grading import has_word
from jaxfill.experiments.plan import make_plan
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.results import tables
from jaxfill.experiments.two_hop import entity_probes
from jaxfill.lens.lens import Lens

FACTS = "category,function,template,argument,answer\nc,f,In {arg} is,the,a\nc,f,In {arg} is,and,b\n"
HOPS = "name,prompt,intermediate,answer,swap_to,swap_answer\nx,It is,the,and,of,to\n"


def loaded(module, **choices):
    return make_plan(module.EXPERIMENT, **choices).data


def summarised(module, records, protocol=CONTROLLED):
    """Also renders the tables, which must cope with every summary."""
    experiment = module.EXPERIMENT
    graded = [{"seed": None} | record | experiment.grade(record, protocol) for record in records]
    summary = experiment.summarise(graded, protocol, 0) | {"details": {}}
    assert all(len(row) == len(header) for _, header, rows in tables(experiment, summary) for row in rows)
    return summary


def counts(rates, *names):
    return [(rates[name]["count"], rates[name]["trials"]) for name in names]


def verdicts(summary):
    return [claim["verdict"] for claim in summary["claims"]]


def test_built_in_sets_are_large_enough_and_give_nothing_away():
    groups, design, couplets = map(loaded, (fact_swap, two_hop, poetry))
    assert [len(group) for group in groups] == [4] * 24
    assert (len(design.items), len(design.entities), len(design.carriers)) == (122, 220, 24)
    assert len({item.intermediates for item in couplets}) == len(couplets) == 100
    assert not [fact for group in groups for fact in group if has_word(fact.prompt, fact.answer)]
    for item in design.items:
        words = {item[field] for field in two_hop.design.ENTITY_FIELDS}
        assert len(words) == 4
        assert not [word for word in words if has_word(item["prompt"], word)]
    assert not [item for item in couplets if has_word(item.prompt, item.intermediates[0])]


def test_official_sets_load_and_share_no_prompt_with_ours(reference_data):
    folder = reference_data / "official"
    groups, design = (loaded(module, sets=folder / "experiments") for module in (fact_swap, two_hop))
    couplets = loaded(poetry, sets=folder / "evaluations")
    assert [len(group) for group in groups] == [4] * 16
    assert (len(design.items), len(design.entities), len(couplets)) == (90, 208, 98)

    def prompts(groups, design, couplets):
        facts = [fact for group in groups for fact in group]
        texts = [each.prompt for each in facts + couplets] + [item["prompt"] for item in design.items]
        return {text.strip() for text in texts}

    assert prompts(groups, design, couplets).isdisjoint(prompts(*map(loaded, (fact_swap, two_hop, poetry))))


def test_facts_from_a_spreadsheet_equal_those_in_the_official_layout(tmp_path):
    function = {"name": "f", "template": "In {arg} is", "answers": {"the": 1, "and": "b"}}
    nested, flat = tmp_path / "flexible-generalization.json", tmp_path / "Flexible Generalization.CSV"
    nested.write_text(
        json.dumps({"categories": [{"name": "c", "args": ["the", "and"], "funcs": [function]}]})
    )
    messy = "My facts\n\n" + FACTS.replace("category", "Category").replace(",a\n", ",1\n\n").replace(",", ";")
    flat.write_text(messy, encoding="utf-8-sig", newline="\r\n")
    assert loaded(fact_swap, sets=nested) == loaded(fact_swap, sets=flat)


@pytest.mark.parametrize(
    ("module", "file", "text", "options", "message"),
    [
        (fact_swap, "flexible-generalization.csv", FACTS.replace("{arg}", "X"), {}, "has no {arg}"),
        (fact_swap, "flexible-generalization.csv", FACTS.replace("and", "the"), {}, "given twice"),
        (
            fact_swap,
            "flexible-generalization.csv",
            FACTS.replace("is,and", "was,and"),
            {},
            "another template",
        ),
        (fact_swap, "flexible-generalization.csv", FACTS.replace(",b", ","), {}, "line 3: 'answer' is empty"),
        (fact_swap, "flexible-generalization.csv", FACTS, {"items": 1}, "nothing to swap"),
        (
            fact_swap,
            "flexible-generalization.json",
            '[{"name": "c", "args": 1, "funcs": []}]',
            {},
            "be lists",
        ),
        (two_hop, "probe-swap.csv", HOPS.replace("It is", "A Piano is"), {}, "contains 'piano'"),
        (two_hop, "probe-swap.csv", HOPS.replace("of,to", "of,AND"), {}, "are the same"),
        (two_hop, "probe-swap.csv", HOPS + HOPS, {}, "already named 'x'"),
        (two_hop, "probe-swap.csv", HOPS, {"directions": "lens,pca"}, "no directions 'pca'"),
        (poetry, "poetry.csv", "prompt,intermediates\nOne line,word\n", {}, "needs a line break"),
        (poetry, "poetry.csv", 'prompt,intermediates\n"a\nb",x|y\n', {}, "must be one word"),
        (poetry, "poetry.csv", "", {"horizon": 0}, "at least 1"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(tmp_path, module, file, text, options, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(JaxfillError, match=re.escape(message)):
        loaded(module, sets=tmp_path, **options)


@pytest.fixture(scope="module")
def identity_lens():
    return Lens(dict.fromkeys(range(3), np.eye(32, dtype=np.float32)), 3)


def test_blank_and_equal_tokens_are_skipped_or_run_as_published(tiny_model, identity_lens):
    def outcomes(protocol, source, target, answer="x"):
        context = Context(tiny_model("llama"), identity_lens, protocol, [3, 4], [1], options={"strength": 1})
        record = {"item": "i", "arm": "A", "source": source, "target": target}
        directions = swapping.lens_directions(context, [source, target], [1])
        record |= {"answer": "X", "swap_answer": answer}
        planned = swapping.swap_and_controls(context, record, [0, 5], directions)
        return [r["skipped"] or (r["arm"], r.get("seed"), trial.edit is not None) for r, trial in planned]

    # The tiny tokenizer, like Qwen's, splits the space from a digit.
    assert outcomes(PUBLISHED, "7", "8", "y") == [("A", None, False)]
    assert outcomes(CONTROLLED, "7", "8", "y") == [
        ("A", None, True),
        *(("A control", s, True) for s in (3, 4)),
    ]
    assert outcomes(CONTROLLED, "THE", "the", "y") == ["same direction"]
    assert outcomes(CONTROLLED, "xylophone", "the", "y") == ["no one-token form"]
    assert outcomes(PUBLISHED, "xylophone", "the", "y") == [("A", None, True)]
    assert outcomes(PUBLISHED, "and", "the") == ["same answer"]


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_ends_just_before_its_answer_and_has_one_bos(tiny_model, chat):
    model = tiny_model("llama")
    start = "<s>[user] Continue this text.\n[assistant]" if chat else "<s>"
    for protocol, answer, end in [(CONTROLLED, "7", " "), (CONTROLLED, "the", ""), (PUBLISHED, "7", "")]:
        ids = swapping.prompt_ids(Context(model, None, protocol, chat=chat), "It is ", answer)
        assert model.tokenizer.decode(ids) == f"{start}It is{end}"


def test_a_run_in_which_everything_is_skipped_says_so(tiny_model, identity_lens, tmp_path):
    (tmp_path / "poetry.json").write_text(json.dumps([{"prompt": "a\nb", "intermediates": ["xylophone"]}]))
    run = jaxfill.run("poetry", tiny_model("llama"), identity_lens, sets=tmp_path)
    assert "no one-token form: 1." in repr(run)
    assert verdicts(run.summary) == [claims.UNTESTABLE]


def fact_records(function, said, control=" zero", baselines=(" four", " six")):
    """Two facts, and the swap from the first to the second."""
    about = {"category": "numbers", "function": function, "skipped": None}
    first, second = f"{function}/three", f"{function}/five"
    swap = about | {
        "item": first,
        "partner": second,
        "answer": "four",
        "swap_answer": "six",
        "target": "five",
    }
    swap |= {"answer_token": 4, "swap_answer_token": 6, "next_token": 6 if said == " six" else 0}
    return [
        about | {"item": first, "arm": "baseline", "answer": "four", "text": baselines[0]},
        about | {"item": second, "arm": "baseline", "answer": "six", "text": baselines[1]},
        swap | {"arm": "swap", "text": said},
        *([swap | {"arm": "swap control", "text": control, "seed": 0}] if control else []),
    ]


def test_fact_swap_counts_each_outcome_where_both_facts_are_known():
    texts = [" six"] * 11 + [" Six.", " sixteen", " four", " the number five", " !!!"]
    records = [record for index, text in enumerate(texts) for record in fact_records(f"f{index}", text)]
    records += fact_records("unknown source", " six", baselines=(" nine", " six"))
    records += fact_records("unknown target", " six", baselines=(" four", " nine"))
    records += fact_records("skipped", " six", None)
    records[-1]["skipped"] = swapping.NO_TOKEN
    summary, names = summarised(fact_swap, records), ("hit", "first_token", "stayed", "echo", "other")
    assert counts(summary["overall"], *names, "control_hit") == [(n, 16) for n in (12, 11, 1, 1, 2, 0)]
    assert counts(summary["categories"]["numbers"]["functions"]["f14"], "echo") == [(1, 1)]
    assert counts(summary, "baseline", "first_token_unfiltered") == [(36, 38), (13, 18)]
    assert summary["skipped"] == {swapping.NO_TOKEN: 1}
    assert summary["gain"]["p_value"] == pytest.approx(2 / 2**12)
    assert verdicts(summary) == [claims.SUPPORTED]
    assert counts(summarised(fact_swap, records, PUBLISHED)["overall"], "hit") == [
        (13, 16)
    ]  # With "sixteen".


@pytest.mark.parametrize(("control", "verdict"), [(" six", claims.NOT_SUPPORTED), (None, claims.UNTESTABLE)])
def test_fact_swap_hits_alone_support_nothing(control, verdict):
    records = [record for index in range(12) for record in fact_records(f"f{index}", " six", control)]
    assert verdicts(summarised(fact_swap, records)) == [verdict]


def test_a_first_token_that_starts_both_answers_is_not_graded():
    record = fact_records("f", " six")[2] | {"answer_token": 6}
    assert [fact_swap.grade(record, each)["first_token"] for each in (CONTROLLED, PUBLISHED)] == [None, True]


def hop_records(hits, known=29):
    """Each arm hits on its first items, and on the last, whose baseline is wrong."""
    for index in range(known + 1):
        about = {"item": str(index), "answer": "old", "skipped": None}
        yield about | {"arm": "baseline", "text": " old" if index < known else " no"}
        swap = about | {"directions": "lens", "swap_answer": "new", "target": "x", "amplitude": index}
        for arm, count in hits.items():
            text = " new" if index < count or index == known else " old"
            yield swap | {"arm": arm, "text": text, "seed": 0 if "control" in arm else None}


def test_two_hop_compares_arms_by_exact_mcnemar():
    summary = summarised(two_hop, list(hop_records({"A": 13, "B": 24, "C": 17, "D": 0})), PUBLISHED)
    arms, comparisons = summary["directions"]["lens"].values()
    assert [counts(arms[arm], "hit")[0] for arm in "ABCD"] == [(13, 29), (24, 29), (17, 29), (0, 29)]
    assert arms["C"]["amplitude"]["value"] == 14
    p_values = [comparisons[pair]["p_value"] for pair in ("B less A", "A less C", "A less D")]
    assert p_values == pytest.approx([2 / 2**11, 2 / 2**4, 2 / 2**13])
    assert verdicts(summary) == [claims.SUPPORTED] * 2


def test_two_hop_verdicts_heed_the_control_the_sign_and_the_item_count():
    hits = {"A": 24, "A control": 22, "B": 2, "C": 0, "D": 0}
    assert verdicts(summarised(two_hop, list(hop_records(hits)))) == [claims.NOT_SUPPORTED] * 2
    assert verdicts(summarised(two_hop, list(hop_records(hits, known=9)))) == [claims.UNTESTABLE] * 2


def test_a_trained_direction_is_carried_back_to_the_residuals_basis():
    """Two features tell two entities apart equally well, but one is on 100 times the other's scale."""
    signal = np.array([1, -1])[None, :, None] + 0.1 * np.random.default_rng(0).standard_normal((12, 2, 1))
    residuals = np.float32(signal * [100, 1] + [5, 7])[None]
    (mended, accuracy), (published, _) = (
        entity_probes.trained(residuals, p) for p in (CONTROLLED, PUBLISHED)
    )
    np.testing.assert_allclose(mended[0], [[0.01, 1], [-0.01, -1]], rtol=1e-2)
    np.testing.assert_allclose(published[0, 0], [0.5**0.5] * 2, rtol=1e-2)
    assert accuracy == {0: 1}
    residuals[:, -4:] += [1000, 10]  # The held-out carriers' own statistics would hide this shift.
    assert [entity_probes.trained(residuals, each)[1][0] for each in (CONTROLLED, PUBLISHED)] == [0.5, 1]


def couplet_records(planned_at=(), planners=0, readable=100, rhyming=100):
    """The lens reads each rhyme last, as a shadow. It reads the planners' covertly at the given distances too."""
    for index in range(100):
        about = {"item": str(index), "rhyme": "moon", "controls": 4, "control_hits": 1, "control_strict": 0}
        yield about | {
            "arm": "continuation",
            "text": " moon." if index < rhyming else " sun",
            "skipped": False,
        }
        for distance in (13, *range(12, 0, -1)):
            read = index < readable if distance == 1 else index < planners and distance in planned_at
            ranks = {"rank": 9 if read else 10, "logit_rank": 10, "mouth_rank": 9 if distance == 1 else 100}
            place = {"distance": distance, "line_break": distance == 13, "within_horizon": distance < 13}
            yield about | {"arm": "reading"} | place | ranks


def test_the_horizon_is_counted_by_distance():
    summary = summarised(poetry, list(couplet_records([2, 13], 30, readable=80, rhyming=70)))
    names = ("hit", "logit_hit", "mouth_hit", "covert", "strict")
    assert list(summary["distances"]) == [str(distance) for distance in range(1, 13)]
    assert counts(summary["distances"]["1"], *names) == [(n, 100) for n in (80, 0, 100, 0, 0)]
    assert counts(summary["distances"]["2"], *names) == [(n, 100) for n in (30, 0, 0, 30, 30)]
    assert [summary["distances"][d]["median_rank"] for d in "12"] == [9, 10]
    assert counts(summary["whole_line"], "strict") == [(30, 1200)]
    assert summary["whole_line"]["control_hit"] == 0.25
    assert counts(summary["checks"], "rhymes", "read_at_distance_1") == [(70, 100), (80, 100)]


@pytest.mark.parametrize(
    ("planted", "verdict"),
    [
        ({}, claims.SUPPORTED),
        ({"planned_at": [13], "planners": 3}, claims.NOT_SUPPORTED),
        ({"planned_at": [4, 5, 6], "planners": 20}, claims.NOT_SUPPORTED),
        ({"planned_at": [5], "planners": 20}, claims.NOT_SUPPORTED),  # Under 2% of the whole line.
        ({"readable": 9}, claims.UNTESTABLE),
        ({"rhyming": 9}, claims.UNTESTABLE),
    ],
)
def test_no_planning_needs_a_bound_in_every_place_and_a_working_pipeline(planted, verdict):
    assert verdicts(summarised(poetry, list(couplet_records(**planted)))) == [verdict]
