"""Every experiment, on the hardest model at once: int4 experts, latent attention, a sharded mesh and a chat."""

import pytest

import jaxfill
from jaxfill.experiments import catalogue, claims
from jaxfill.lens.lens import Lens
from tests.claude_mock import answer
from tests.experiments.worded import write_worded_kimi
from tests.tiny import random_ids

SLOW = {"capture", "self_report", "language", "typo", "two_hop"}  # A minute together, nearly all compiling.
SHORT = {
    "audit": {"families": "typo"},
    "capture": {"domains": "capitals"},
    "self_report": {"domains": "capitals"},
    "language": {"doses": 0.125},
    "typo": {"doses": 0.5},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jaxfill.load(write_worded_kimi(tmp_path_factory.mktemp("kimi")), mesh="expert=2,tensor=2")


@pytest.fixture(scope="module")
def lens(model):
    matrices = random_ids(model.config.layers - 1, model.config.embed, model.config.embed) / 256 - 1
    return Lens(dict(enumerate(matrices.astype("float32"))), model.config.layers - 1)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in catalogue.names()]
)
def test_it_runs_and_can_be_regraded_and_judged(name, model, lens, claude, tmp_path):
    experiment, choices = catalogue.find(name), SHORT.get(name, {})
    if name == "lens_comparison":
        tuned = tmp_path / "tuned.safetensors"
        jaxfill.tune(model, prompts=10, max_tokens=16, out=tuned)
        choices = {"families": "typo", "tuned_lens": tuned}
    run = jaxfill.run(name, model, lens, items=3, chat=not experiment.load_ends, out=tmp_path, **choices)
    measured = [record for record in run.records if not record.get("skipped")]
    assert len(measured) > len(run.records) / 2
    assert [claim["id"] for claim in run.summary["claims"]] == [claim.id for claim in experiment.claims]
    assert {claim["verdict"] for claim in run.summary["claims"]} <= {claims.UNTESTABLE}
    assert "first 3 items" in repr(run)
    assert list(jaxfill.regrade(tmp_path).values()) == [run]

    claude.reply = lambda question, text: answer(False)
    (judged,) = jaxfill.regrade(tmp_path, grading="published", judge="claude-mock").values()
    assert ("The judge, claude-mock" in repr(judged)) == bool(claude.requests) == bool(experiment.questions)
