import numpy as np
import pytest

from jaxfill.experiments import trials
from jaxfill.experiments.trials import Trial, continuations, final_residuals, item_seed, run_trials
from jaxfill.models import edits
from tests.tiny import random_ids


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def mixed(model):
    """Every kind of edit, on prompts of unsorted lengths, and then a control for each."""
    a, b, c = np.random.default_rng(0).standard_normal((3, 2, model.config.embed), np.float32)
    prompts = [random_ids(length, seed=length).tolist() for length in (7, 3, 8, 5, 4, 6)]
    clean = model.run([prompts[4]], residuals=True)
    kinds = [
        edits.shift(a, layers=[2, 0], strength=np.array([[1], [3]])),
        None,
        edits.transfer(a, b, layers=[1, 2], strength=8),
        edits.ablate([a[0], b[0]], layers=1, positions=[1, -1], strength=6),
        edits.swap(a, b, clean=clean, layers=[0, 1], strength=8),
        edits.shift(c[0], layers=slice(0, 3), positions=slice(2, 5), strength=2),
    ]
    real = [Trial(prompt, edit) for prompt, edit in zip(prompts, kinds, strict=True)]
    return real + [Trial(trial.prompt, trial.edit, item_seed(0, index)) for index, trial in enumerate(real)]


@pytest.fixture(autouse=True)
def _batches_of_six(monkeypatch):
    monkeypatch.setattr(trials, "tokens_per_batch", lambda *_: 6 * 8)


def alone(model, trial):
    """The trial's continuation and last residual, without the runner."""

    def run(edit):
        return model.run(
            [trial.prompt], edits=edit, edit_norms=True, residuals=True, logits=False, cache=False
        )

    edit = trial.edit or edits.shift(np.zeros(model.config.embed), layers=0)
    if trial.control_seed is not None:
        edit = edits.matched_control(run(edit), seed=trial.control_seed)
    text = model.generate([trial.prompt], edits=edit, max_tokens=6, stop=()).texts[0]
    return text, np.asarray(run(edit).residuals)[-1, 0, -1]


def test_results_equal_those_of_one_trial_at_a_time_however_they_are_batched(model, mixed):
    texts, residuals = map(list, zip(*(alone(model, trial) for trial in mixed), strict=True))
    assert continuations(model, mixed, 6) == texts
    assert texts[1] == texts[7] and sum(texts[index] != texts[index + 6] for index in range(6)) >= 4
    assert continuations(model, mixed[:0:-1], 6) == texts[:0:-1]  # Other company, and a padded batch.
    np.testing.assert_allclose(final_residuals(model, mixed), residuals, atol=1e-3)


def test_a_control_has_the_edits_norm_at_each_layer_and_position(model, mixed):
    def norms_and_directions(batch):
        norms = np.asarray(model.run(batch.prompts, edits=batch.edit, edit_norms=True).edit_norms)
        return [
            (norms[:, row, : len(ids)], batch.edit.write[2, row, 0]) for row, ids in enumerate(batch.prompts)
        ]

    norms, directions = zip(*run_trials(model, mixed, norms_and_directions), strict=True)
    for real, control in zip(norms[:6], norms[6:], strict=True):
        np.testing.assert_allclose(control, real, rtol=1e-4)
    assert norms[9].nonzero()[0].tolist() == [1, 1] and norms[9].nonzero()[1].tolist() == [1, 4]
    assert norms[6][0] == pytest.approx(3 * np.linalg.norm(mixed[0].edit.write[1]))
    cosines = np.array(directions[6:]) @ np.array(directions[6:]).T
    assert np.abs(cosines - np.eye(6)).max() < 0.6


@pytest.mark.parametrize(("room", "count", "rows"), [(42, 41, 41), (42, 100, 40), (70, 90, 48), (6, 13, 5)])
def test_batches_are_whole_multiples_of_eight_unless_one_will_do(model, monkeypatch, room, count, rows):
    monkeypatch.setattr(trials, "tokens_per_batch", lambda *_: room * 8)
    sizes = run_trials(model, [Trial([1])] * count, lambda batch: [len(batch.indices)] * len(batch.indices))
    assert sizes == [rows] * count


def test_no_trials_give_no_results(model):
    assert continuations(model, [], 4) == [] and final_residuals(model, []).shape == (0, model.config.embed)
