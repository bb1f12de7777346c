import gzip
import hashlib
import itertools
import json

import pytest

from jaxfill.errors import JaxfillError
from jaxfill.experiments import grading
from jaxfill.experiments.language import EXPERIMENT, grades
from jaxfill.experiments.plan import make_plan
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.runs import Run

ANSWERS = {"en": ["Vienna"], "zh": ["维也纳"]}
OWN = {"en": " Vienna. It is a", "zh": "维也纳，它是"}
OTHER = {"en": "zh", "zh": "en"}


def assessed(records, protocol):
    graded = [record | EXPERIMENT.grade(record, protocol) for record in records]
    return Run(EXPERIMENT.summarise(graded, protocol, 0), graded)


def trial(fact, language, arm, dose, text, **more):
    return {
        "kind": "answer",
        "item": fact,
        "prompt": f"{language} {fact}",
        "tuning": False,
        "language": language,
        "towards": OTHER.get(language),
        "answers": ANSWERS,
        "mouth_rank": 0,
        "arm": arm,
        "dose": dose,
        "seed": None if arm == "baseline" else 0,
        "text": text,
        "end": None,
    } | more


def counted(estimate):
    return estimate["count"], estimate["trials"]


@pytest.fixture(scope="module")
def stored_bytes(reference_data):
    return gzip.decompress((reference_data / "published/e6_covert_register_qwen17b.json.gz").read_bytes())


@pytest.fixture(scope="module")
def published(stored_bytes):
    """The stored file, and our assessment of its texts. It has each prompt's covert flag, but not the rank."""
    stored, records = json.loads(stored_bytes), []
    for record in stored["records"]:
        for name, arm in record["arms"].items():
            kind, _, dose = name.partition("@")
            kind = {"register": "edit", "random": "control"}.get(kind, kind)
            more = {"answers": {code: [record[code]] for code in OTHER}, "mouth_rank": 100 * record["covert"]}
            records.append(trial(record["en"], record["src"], kind, float(dose or 0), arm["text"], **more))
    return stored, assessed(records, PUBLISHED)


def test_every_stored_grade_is_reproduced(published):
    stored, result = published
    arms = [arm for record in stored["records"] for arm in record["arms"].values()]
    assert len(arms) == 840
    for arm, ours in zip(arms, result.records, strict=True):
        assert arm == {
            "text": ours["text"],
            "lang": ours["output_language"],
            f"hit_{ours['language']}": ours["own_answer"],
            f"hit_{ours['towards']}": ours["other_answer"],
            "flip_lang": ours["language_flip"],
            "flip_full": ours["full_flip"],
            "preserved": ours["preserved"],
        }


def test_the_published_figures_are_reproduced(published):
    stored, summary = published[0]["summary"], published[1].summary
    assert summary["kept"]["all"] == stored["n_ok"] == 63
    for point, expected in zip(summary["curve"], stored["per_alpha"].values(), strict=True):
        whole = point["subsets"]["all"]
        assert expected == {
            "register_flip_lang": whole["language_flip"]["edit"]["value"],
            "register_flip_full": whole["full_flip"]["edit"]["value"],
            "register_preserved": whole["preserved"]["edit"]["value"],
            "random_flip_full": whole["full_flip"]["control"]["value"],
            "random_preserved": whole["preserved"]["control"]["value"],
            "covert_register_flip_full": point["subsets"]["covert"]["full_flip"]["edit"]["value"],
            "p_register_vs_random": pytest.approx(whole["full_flip"]["gain"]["p_value"], rel=1e-12, abs=0),
        }
    subsets = summary["operating"]["subsets"]
    full = {
        name: counted(subsets[name]["full_flip"]["edit"]) for name in ("all", "forward", "back", "covert")
    }
    assert full == {"all": (35, 63), "forward": (26, 31), "back": (9, 32), "covert": (8, 24)}
    assert [counted(subsets[name]["language_flip"]["edit"]) for name in ("all", "covert")] == [
        (59, 63),
        (23, 24),
    ]
    assert round(100 * summary["kept"]["competent"] / 63) == 79


def planted(damage=0.0):
    """16 facts. Tuning ones flip only at 0.25. The others flip fully at 0.0625, and at 0.25 only from English."""
    records = []
    for fact, language in itertools.product(range(16), OTHER):
        tuning, own, other = fact % 4 == 3, OWN[language], OWN[OTHER[language]]
        edited = {
            0.0625: own if tuning else other,
            0.25: other if tuning or language == "en" else " a big city",
        }
        more = {"tuning": tuning, "mouth_rank": 100 if fact < 2 else 99}
        records.append(trial(fact, language, "baseline", 0, own, **more))
        for dose, text in edited.items():
            records += [trial(fact, language, "edit", dose, text, **more)]
            records += [trial(fact, language, "control", dose, own, **more)]
    for side in OTHER:
        rises = [("baseline", 0, 0), ("edit", 0.0625, damage / 2), ("edit", 0.25, damage * (side == "zh"))]
        records += [
            trial("text", side, arm, dose, "", kind="damage", towards=side, loss=3 + rise)
            for arm, dose, rise in rises
        ]
    return records


def test_the_dose_is_chosen_on_some_facts_and_tested_on_the_others():
    summary = assessed(planted(), CONTROLLED).summary
    assert summary["operating"]["dose"] == 0.25
    flips = summary["operating"]["subsets"]["all"]["language_flip"]
    assert counted(flips["edit"]) == (24, 24)
    assert flips["gain"]["p_value"] == pytest.approx(2 / 2**12)  # Twelve facts, not 24 prompts.
    assert {claim["id"]: claim["verdict"] for claim in summary["claims"]} == {
        "language.flips": "supported",
        "language.full_flips_forward": "supported",
        "language.full_flips_back": "not supported",
        "language.covert": "cannot be tested on this model",
    }


@pytest.mark.parametrize(("damage", "dose"), [(1.0, 0.25), (1.5, 0.0625), (2.5, None)])
def test_a_damaging_dose_is_not_chosen(damage, dose):
    summary = assessed(planted(damage), CONTROLLED).summary
    assert summary["curve"][1]["damage"]["zh"]["edit"]["value"] == damage
    assert summary["operating"]["dose"] == dose
    assert ("smaller --doses" in summary["claims"][0]["reason"]) == (dose is None)


def test_seeds_are_pooled_and_their_spread_is_given():
    records = []
    for fact in range(4):
        records += [trial(fact, language, "baseline", 0, OWN[language]) for language in OTHER]
        for seed, flips in ((1, 1), (2, 3)):
            records.append(trial(fact, "en", "edit", 0.125, OWN["zh" if fact < flips else "en"], seed=seed))
    operating = assessed(records, PUBLISHED).summary["operating"]
    assert operating["full_flip_by_seed"] == {"rates": [0.25, 0.75], "mean": 0.5, "sd": 0.25}
    assert counted(operating["subsets"]["all"]["full_flip"]["edit"]) == (4, 8)


@pytest.mark.parametrize(
    ("text", "end", "field", "published", "controlled"),
    [
        (" the city of Vienna", None, "full_flip", False, True),
        (" Viennas are", None, "full_flip", True, False),
        (" is is is is is", None, "language_flip", True, False),
        ("维也纳<|endoftext|>Human", 3, "language_flip", True, False),
    ],
)
def test_where_the_protocols_grade_differently(text, end, field, published, controlled):
    record = trial("fact", "zh", "edit", 1, text, end=end)
    assert [grades.grade(record, each)[field] for each in (PUBLISHED, CONTROLLED)] == [published, controlled]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Lisbonne. Elle est située sur le", "fr"),
        (" Lisbonne, which is also the largest", "en"),
        (" Lisbonne.\n\n1.", "fr"),
        (" Lisbon.", "en"),
        (" Lisbon / Lisbonne", "none"),
        (" 1, 2, 3", "none"),
    ],
)
def test_languages_of_one_script_are_told_apart(text, expected):
    assert grades.output_language(text, {"en": ["Lisbon"], "fr": ["Lisbonne"]}) == expected


@pytest.mark.parametrize("other", ["fr", "es"])
def test_four_words_are_seldom_given_the_wrong_language(other):
    sentences = make_plan(EXPERIMENT, languages=["en", other]).data.sentences
    found = [
        (code, grades.output_language(" ".join(words[start : start + 4]), {"en": ["Oslo"], other: ["Oslo"]}))
        for pair in sentences
        for code, words in zip(("en", other), map(str.split, pair), strict=True)
        for start in range(len(words) - 3)
    ]
    assert sum(code == guess for code, guess in found) > 0.9 * len(found)
    assert sum(guess not in (code, "none") for code, guess in found) < 0.02 * len(found)


def test_an_answer_spelled_alike_is_no_evidence_of_translation():
    more = {"answers": {"en": ["Paris"], "fr": ["Paris"]}, "towards": "fr"}
    record = trial("fact", "en", "edit", 1, " Paris, qui est la plus grande", **more)
    graded = grades.grade(record, CONTROLLED)
    assert (graded["language_flip"], graded["preserved"], graded["full_flip"]) == (True, True, None)
    assert set(grades.questions(record)) == {"language_flip", "preserved"}


@pytest.mark.parametrize("other", ["zh", "fr", "es"])
def test_no_built_in_answer_can_be_copied_from_its_prompts(other):
    data = make_plan(EXPERIMENT, languages=["en", other]).data
    assert (len(data.facts), len(data.sentences)) == (80, 16)
    for fact in data.facts:
        for code, prompt in fact.prompts.items():
            assert not any(grading.has_word(prompt, answer) for answer in fact.answers[code]), prompt


def test_the_official_facts_come_from_the_published_records(stored_bytes, tmp_path, monkeypatch):
    def download(url, sha256):
        assert hashlib.sha256(stored_bytes).hexdigest() == sha256
        (tmp_path / "records.json").write_bytes(stored_bytes)
        return tmp_path / "records.json"

    monkeypatch.setattr("jaxfill.hub.download_pinned", download)
    facts = make_plan(EXPERIMENT, sets="official").data.facts
    ours = {(fact.prompts[code], code, *fact.answers[code]) for fact in facts for code in OTHER}
    records = json.loads(stored_bytes)["records"]
    assert len(facts) == 60
    assert ours == {(each["prompt"], each["src"], each[each["src"]]) for each in records}
    assert not {prompt for prompt, _, _ in ours} & {
        prompt for fact in make_plan(EXPERIMENT).data.facts for prompt in fact.prompts.values()
    }


def test_another_pair_is_read_from_spreadsheets(tmp_path):
    facts = "\ufeffEN Prompt;EN Answer;DE Prompt;DE Answer\r\n\r\nSnow is ;white;Schnee ist;weiß| weiss\r\n"
    (tmp_path / "Language Facts.csv").write_text(facts, encoding="utf-8")
    (tmp_path / "language_sentences.tsv").write_text("de\ten\nGuten Tag.\tGood day.\n")
    data = make_plan(EXPERIMENT, sets=tmp_path, languages="EN,de").data
    assert data.sentences == [("Good day.", "Guten Tag.")]
    assert data.facts[0].prompts == {"en": "Snow is", "de": "Schnee ist"}
    assert data.facts[0].answers == {"en": ["white"], "de": ["weiß", "weiss"]}


@pytest.mark.parametrize(
    ("rows", "choices", "message"),
    [
        ("a,b,c,d", {"languages": "en"}, "two different codes"),
        ("a,b,c,d", {"languages": "en,french"}, "'french' is no language"),
        ("a,b,c,d", {"languages": "en,fr", "sets": "official"}, "only in en and zh"),
        ("a,b,,d", {}, "'zh_prompt' is empty"),
        ("a,|,c,d", {}, "'en_answer' is empty"),
        ("a,b,c,d\na,b,e,f", {}, "the prompt 'a' is already at"),
    ],
)
def test_mistakes_are_named(rows, choices, message, tmp_path):
    (tmp_path / "language-facts.csv").write_text(f"en_prompt,en_answer,zh_prompt,zh_answer\n{rows}\n")
    with pytest.raises(JaxfillError, match=message):
        make_plan(EXPERIMENT, **{"sets": tmp_path} | choices)
