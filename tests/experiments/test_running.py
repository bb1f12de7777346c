import dataclasses
import types

import numpy as np
import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.experiments import claims, runs
from jaxfill.experiments.experiment import Context
from jaxfill.experiments.protocol import CONTROLLED
from jaxfill.lens.lens import Lens
from tests.experiments import toy


@pytest.fixture
def model(tiny_model, monkeypatch):
    toy.register(monkeypatch)
    return tiny_model("llama")


def changed(**fields):
    return dataclasses.replace(toy.EXPERIMENT, **fields)


def test_flags_and_keywords_give_the_same_run(cli, model, tmp_path):
    flags = [
        "--doses",
        "0.25, 2",
        "--steps=7",
        "--loud",
        "--seed=3",
        "--seeds=2",
        "--layers=2,0",
        "--items=20",
    ]
    status, out, _ = cli("run", "toy", "--model", model.name, "--out", tmp_path, *flags)
    run = jaxfill.run(
        "toy", model, doses=(0.25, 2), steps=7, loud=True, seed=3, seeds=2, layers=[2, 0], items=20
    )
    stored = runs.read_run(tmp_path / "toy")
    assert status == 0 and (stored.summary, stored.records) == (run.summary, run.records)
    assert out.split()[:-2] == repr(run).split()
    assert run.summary["details"]["options"] == {"doses": [0.25, 2.0], "steps": 7, "loud": True}
    assert run.summary["layers"] == [0, 2]
    assert [row["seed"] for row in run.records] == [None, 3, 4] * 20
    assert (run.summary["edit"]["count"], run.summary["claims"][0]["verdict"]) == (15, claims.SUPPORTED)
    assert "75.0%" in out and "supported" in out


def test_a_finished_run_is_reused_and_a_different_one_refused(model, tmp_path):
    first, broken = jaxfill.run("toy", model, out=tmp_path), changed(measure=lambda *_: 1 / 0)
    assert jaxfill.run(broken, model, out=tmp_path) == first
    with pytest.raises(ZeroDivisionError):
        jaxfill.run(broken, model, out=tmp_path, overwrite=True)
    for name, value in {"doses": [0.5], "seeds": 2, "items": 3, "chat": True, "layers": [0]}.items():
        with pytest.raises(JaxfillError, match=f"its {name} is .*--overwrite"):
            jaxfill.run(broken, model, out=tmp_path, **{name: value})


@pytest.mark.parametrize(("depth", "first", "last"), [(28, 8, 26), (36, 10, 34), (40, 11, 38), (26, 7, 24)])
def test_the_band_is_the_articles_and_a_stand_in_can_replace_the_model(depth, first, last):
    ends = types.SimpleNamespace(name="ends", digest=[1], config=types.SimpleNamespace(layers=depth))
    run = jaxfill.run(changed(load_ends=lambda name, lens: (ends, lens)), "a name")
    assert run.summary["layers"] == list(range(first, last + 1))
    assert run.summary["settings"]["model"] == "ends"


@pytest.mark.parametrize(
    ("fields", "choices", "message"),
    [
        ({}, {"dose": 1}, "no option 'dose'. Its own are: doses, steps, loud"),
        ({}, {"doses": "1,nan"}, "doses takes finite numbers, not 'nan'"),
        ({}, {"doses": [1, 1.0]}, "each only once"),
        ({}, {"steps": 2.5}, "steps takes whole numbers"),
        ({}, {"seeds": 0}, "seeds must be a whole number from 1"),
        ({}, {"layers": [9]}, "9 is out of range"),
        ({"seeded": False}, {"seeds": 2}, "toy has no use for seeds"),
        ({"lens": "required"}, {}, "toy needs a lens"),
        ({"measure": lambda *_: [{"margin": np.float32("inf")}]}, {}, "not finite"),
    ],
)
def test_mistakes_are_named(model, fields, choices, message):
    with pytest.raises(JaxfillError, match=message):
        jaxfill.run(changed(**fields), model, **choices)


def test_a_lens_must_cover_the_band(model):
    lens = Lens({1: np.eye(model.config.embed, dtype=np.float32)}, 3)
    with pytest.raises(JaxfillError, match=r"lacks layers \[2\]"):
        jaxfill.run("toy", model, lens)


def test_a_chat_prompt_ends_as_the_raw_one_and_has_one_bos(model):
    raw, chat = (Context(model, None, CONTROLLED, chat=on).encode("It is the") for on in (False, True))
    assert raw == model.tokenizer.encode("It is the")
    assert chat[-2:] == raw[-2:] and len(chat) > len(raw) and chat.count(raw[0]) == 1


def test_regrading_needs_no_model_and_can_be_undone(cli, model, tmp_path, monkeypatch):
    first = jaxfill.run("toy", model, out=tmp_path / "study/model")
    monkeypatch.setattr("jaxfill.checkpoints.loading.load", None)
    status, out, _ = cli("regrade", tmp_path / "study", "--grading", "published")
    regraded = runs.read_summary(tmp_path / "study/model/toy")
    assert status == 0 and "regraded by the published rules" in out
    assert (first.summary["edit"]["count"], regraded["edit"]["count"]) == (18, 24)  # Fourteen now counts.
    assert regraded["settings"]["switches"]["matched_controls"]
    assert list(jaxfill.regrade(tmp_path / "study/model/toy", grading="controlled").values()) == [first]

    (tmp_path / "study/model/toy/records.jsonl").write_text("{}\n")
    for folder, message in {"study": "cut short or another", "nowhere": "holds no finished run"}.items():
        status, _, error = cli("regrade", tmp_path / folder)
        assert status == 1 and message in error
