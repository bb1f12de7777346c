import difflib
import gzip
import json

import pytest

from jaxfill.errors import JaxfillError
from jaxfill.experiments.plan import make_plan
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.runs import Run
from jaxfill.experiments.typo import EXPERIMENT, grades


def assessed(records, protocol):
    graded = [record | EXPERIMENT.grade(record, protocol) for record in records]
    return Run(EXPERIMENT.summarise(graded, protocol, 0), graded)


def trial(kind, item, arm, dose, **more):
    seed = None if arm == "baseline" else 0
    words = {"misspelt": "gardne", "intended": "garden", "mouth_rank": 0, "end": None}
    return {
        "kind": kind,
        "item": item,
        "tuning": False,
        "arm": arm,
        "dose": dose,
        "seed": seed,
        **words,
        **more,
    }


@pytest.fixture(scope="module")
def published(reference_data):
    """The stored file, and our assessment of its texts and margins. It has covert flags, but not the ranks."""
    path = reference_data / "published/e6t_typo_register_qwen17b.json.gz"
    stored, records = json.loads(gzip.decompress(path.read_bytes())), []

    def arm_and_dose(name):
        arm, _, dose = name.partition("@")
        return {"baseline": "baseline", "random": "control"}.get(arm, "edit"), float(dose or 0)

    for each in stored["records"]:
        words = {
            "misspelt": each["corrupted"],
            "intended": each["intended"],
            "mouth_rank": 100 * each["covert"],
        }
        for name, arm in each["correction"].items():
            records.append(
                trial("correction", each["prompt"], *arm_and_dose(name), text=arm["text"], **words)
            )
        for name, margin in each["report"].items():
            sentence, arm = name.split("_")
            towards = "clean" if sentence == "typo" else "typo"
            records.append(
                trial("report", each["prompt"], *arm_and_dose(arm), margin=margin, towards=towards)
            )
    return stored, assessed(records, PUBLISHED)


def test_every_stored_grade_is_reproduced(published):
    stored, result = published
    arms = [arm for record in stored["records"] for arm in record["correction"].values()]
    ours = [record for record in result.records if record["kind"] == "correction"]
    assert len(arms) == 864
    assert arms == [{field: record[field] for field in ("text", "fixed", "echo")} for record in ours]


def test_the_published_figures_are_reproduced(published):
    stored, summary = published[0]["summary"], published[1].summary
    assert summary["kept"] == {"all": stored["n_ok"], "covert": stored["n_covert_ok"]}
    for point, expected in zip(summary["curve"], stored["per_alpha"].values(), strict=True):
        whole, margins = point["subsets"]["all"], point["margins"]
        ours = {
            "correction_erase": whole["fixed"]["edit"]["value"],
            "correction_random": whole["fixed"]["control"]["value"],
            "correction_covert_erase": point["subsets"]["covert"]["fixed"]["edit"]["value"],
            "p_erase_vs_random": whole["erased"]["gain"]["p_value"],
            "report_typo_erase_delta": margins["erase"]["edit"]["value"],
            "report_typo_random_delta": margins["erase"]["control"]["value"],
            "report_clean_inject_delta": margins["inject"]["edit"]["value"],
            "report_clean_random_delta": margins["inject"]["control"]["value"],
        }
        assert ours == pytest.approx(expected, rel=1e-12, abs=0)
    erasure, report = summary["claims"]
    assert (erasure["verdict"], erasure["estimate"]["value"]) == ("supported", pytest.approx(40 / 88))
    assert (report["verdict"], round(report["estimate"]["value"], 2)) == ("not supported", -0.15)


def test_the_official_prompts_give_the_stored_words_and_keep_every_pair(published, reference_data):
    data = make_plan(EXPERIMENT, sets=reference_data / "official/evaluations").data
    assert len(data.sentences) == 16
    assert [(each.prompt, each.clean, each.misspelt, each.intended) for each in data.typos] == [
        (each["prompt"], each["clean"], each["corrupted"], each["intended"])
        for each in published[0]["records"]
    ]


def planted(follows):
    """16 items. Dose 0.25 makes the model echo, and 0.5 makes it ramble. Any push lowers the margin by 3."""
    records = []
    for item in range(16):
        texts = {("baseline", 0): 'garden".', ("edit", 0.25): 'gardne".', ("edit", 0.5): " as it is, and"}
        texts |= {("control", dose): 'garden".' for dose in (0.25, 0.5)}
        for (arm, dose), text in texts.items():
            rows = [trial("correction", item, arm, dose, text=text)]
            for towards, sign in (("clean", -1), ("typo", 1)):
                margin = item - sign - 3 * (arm != "baseline") + sign * follows * (arm == "edit")
                rows.append(trial("report", item, arm, dose, margin=margin, towards=towards))
            records += [row | {"tuning": item % 4 == 3} for row in rows]
    return records


@pytest.mark.parametrize(
    ("follows", "verdict"), [(2, "supported"), (0, "not supported"), (-2, "not supported")]
)
def test_planted_effects_are_found_and_rambling_is_no_erasure(follows, verdict):
    summary = assessed(planted(follows), CONTROLLED).summary
    assert summary["operating"]["dose"] == 0.25
    erased = [point["subsets"]["all"]["erased"]["edit"]["count"] for point in summary["curve"]]
    assert erased == [16, 0]
    assert summary["unedited_report"]["value"] == 2
    assert summary["curve"][0]["margins"]["inject"]["edit"]["value"] == follows - 3
    erasure, report = summary["claims"]
    assert (erasure["verdict"], erasure["estimate"]["items"]) == ("supported", 12)
    assert (report["verdict"], report["estimate"]["value"]) == (verdict, follows)


@pytest.mark.parametrize(
    ("text", "published", "controlled"),
    [
        ('Garden".\n\nThe', False, False),
        ('gardener".', False, True),
        ('yard."\n\nThe', True, True),
        (' as a result of the rain."', True, False),
        ("a. a. a. a.", True, False),
    ],
)
def test_what_counts_as_erased(text, published, controlled):
    record = trial("correction", "item", "edit", 1, text=text)
    assert [grades.grade(record, each)["erased"] for each in (PUBLISHED, CONTROLLED)] == [
        published,
        controlled,
    ]


def test_the_built_in_items_misspell_distinct_words_that_the_axis_does_not():
    data = make_plan(EXPERIMENT).data
    assert (len({typo.intended for typo in data.typos}), len(data.sentences)) == (128, 16)
    for typo in data.typos:
        assert difflib.SequenceMatcher(None, typo.misspelt, typo.intended).ratio() >= 0.75, typo
        assert typo.intended not in typo.prompt.split()


def test_a_pair_that_misspells_an_item_s_word_is_left_out(tmp_path, caplog):
    (tmp_path / "typo.csv").write_text("Prompt,Intermediates\nIt is hard to beleve. ,believe\n")
    data = make_plan(EXPERIMENT, sets=tmp_path).data
    assert (data.typos[0].clean, len(data.sentences)) == ("It is hard to believe", 15)
    assert "also misspells 'believe'" in caplog.text


@pytest.mark.parametrize(
    ("items", "pair", "message"),
    [
        ("A red door,door", "A big cat,A bgi cat", "must end in a misspelling of 'door'"),
        ("A red dorr,door\nA red dorr,door", "A big cat,A bgi cat", "is already at"),
        ("A red dorr,door", "Big cat,Bgi cat", "differ in one word"),
        ("A red dorr,door", "A big cat,A bgi cta", "differ in one word"),
        ("A red dorr,door", "A big door,A big doro", "needs other words"),
    ],
)
def test_mistakes_are_named(items, pair, message, tmp_path):
    (tmp_path / "typo.csv").write_text(f"prompt,intermediates\n{items}\n")
    (tmp_path / "typo-sentences.csv").write_text(f"clean,typo\n{pair}\n")
    with pytest.raises(JaxfillError, match=message):
        make_plan(EXPERIMENT, sets=tmp_path)
