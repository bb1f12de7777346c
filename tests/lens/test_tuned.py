"""The tuned lens."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.lens import tuned_training
from jaxfill.lens.running_mean import prompt_hash
from jaxfill.lens.tuned import tune
from tests import tiny

PROMPTS = [row[: 24 - index % 3].tolist() for index, row in enumerate(tiny.random_ids(80, 24))]


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def tuned(model):
    return tune(model, PROMPTS, epochs=2)


def test_the_reported_kl_is_that_of_the_stored_lens_on_prompts_it_never_saw(model, tuned, tiny_folder):
    weights, tuning = load_file(tiny_folder("llama") / "model.safetensors"), tuned.provenance.tuning

    def read(h):
        normed = h / np.sqrt(np.mean(h**2, -1, keepdims=True) + 1e-3) * weights["model.norm.weight"]
        return log_softmax(normed @ weights["model.embed_tokens.weight"].T, -1)

    held = [row for row in PROMPTS if prompt_hash(np.array(row)) in tuning.held_out_hashes]
    assert (len(held), len({*tuning.held_out_hashes, *tuned.provenance.prompt_hashes})) == (8, 80)
    padded = np.asarray(model.run(held, residuals=True, logits=False, cache=False).residuals, np.float64)
    residuals = np.concatenate([padded[:, row, 1 : len(ids)] for row, ids in enumerate(held)], axis=1)
    target = read(residuals[3])
    for layer, h in enumerate(residuals[:3]):
        translated = h @ tuned.jacobians[layer].T + tuned.biases[layer]
        before, after = ((np.exp(target) * (target - read(x))).sum(-1).mean() for x in (h, translated))
        assert tuning.logit_lens_kl[layer] == pytest.approx(before, rel=1e-4)
        assert tuning.held_out_kl[layer] == pytest.approx(after, rel=1e-4)
        assert after < before


def test_held_out_prompts_have_no_effect_on_the_lens(model, tuned):
    held = tuned.provenance.tuning.held_out_hashes
    changed = [row[::-1] if prompt_hash(np.array(row)) in held else row for row in PROMPTS]
    other = tune(model, changed, epochs=2)
    np.testing.assert_allclose(other.jacobians[1], tuned.jacobians[1], atol=1e-6)
    assert other.provenance.tuning.held_out_kl != tuned.provenance.tuning.held_out_kl


def test_training_starts_at_the_identity_and_recovers_a_planted_affine_map(model):
    rng = np.random.default_rng(0)
    source = np.float32(40 * rng.standard_normal((2048, 32)) + 20)
    final = np.float32(
        source @ (np.eye(32) + rng.standard_normal((32, 32)) / 8).T + 30 * rng.standard_normal(32)
    )
    matrix, bias = tuned_training.Translator.identity(source).affine()
    assert (matrix == np.eye(32)).all() and not bias.any()

    steps = rng.integers(0, 1792, (200, 128))
    (translator,) = tuned_training.train(model, [source], final, steps, 0.1, lambda _: None)

    matrix, bias = translator.affine()
    unseen = [source[1792:], source[1792:] @ matrix.T + bias]
    before, after = tuned_training.mean_divergences(model, unseen, final[1792:], 128)
    assert after < before / 100


def test_the_seed_decides_the_lens_and_repeats_count_once(model, tuned):
    again, other = tune(model, PROMPTS * 2, epochs=2), tune(model, PROMPTS, epochs=2, seed=1)
    np.testing.assert_array_equal(again.jacobians[0], tuned.jacobians[0])
    assert again.provenance == tuned.provenance
    assert other.provenance.tuning.held_out_hashes != tuned.provenance.tuning.held_out_hashes


def test_layers_trained_one_at_a_time_are_the_same(model, tuned, monkeypatch):
    monkeypatch.setattr("jaxfill.lens.tuned.free_memory_each", lambda mesh: 0)
    apart = tune(model, PROMPTS, epochs=2)
    np.testing.assert_array_equal(apart.jacobians[2], tuned.jacobians[2])
    assert apart.provenance == tuned.provenance


@pytest.mark.parametrize("options", [{"mesh": "data=2,tensor=2"}, {"stream": True}], ids=str)
def test_sharded_and_streamed_models_give_the_same_lens(options, tiny_model, tuned):
    other = tune(tiny_model("llama", **options), PROMPTS, epochs=2)
    assert tiny.relative_error(other.jacobians[0], tuned.jacobians[0]) < 1e-3
    assert other.provenance.tuning.held_out_kl == pytest.approx(tuned.provenance.tuning.held_out_kl, rel=1e-3)


def test_a_bfloat16_model_is_tuned_in_float32(tiny_model, tuned):
    other = tune(tiny_model("llama", dtype="bfloat16"), PROMPTS, epochs=2)
    assert other.jacobians[0].dtype == other.biases[0].dtype == np.float32
    assert other.provenance.tuning.held_out_kl == pytest.approx(tuned.provenance.tuning.held_out_kl, rel=0.05)


def test_it_is_stored_and_read_as_a_tuned_lens_and_never_passes_for_a_jacobian_one(model, tuned, tmp_path):
    tuned.save(tmp_path / "tuned.safetensors")
    loaded = jaxfill.Lens.load(tmp_path / "tuned.safetensors", model)
    assert loaded.provenance == tuned.provenance
    np.testing.assert_array_equal(loaded.biases[2], tuned.biases[2])
    assert (loaded.kind, loaded.label) == ("tuned", "tuned lens, 72 prompts of 23 tokens")
    text = repr(jaxfill.read(model, "the sea", loaded))
    assert "through the tuned lens" in text and "Jacobian" not in text
    with pytest.raises(JaxfillError, match="merged"):
        jaxfill.merge([loaded, tuned])
    with pytest.raises(JaxfillError, match="biases"):
        loaded.save(tmp_path / "tuned.pt")
    with pytest.raises(JaxfillError, match="holds another fit: rule is tuned"):
        jaxfill.fit(model, PROMPTS, max_tokens=24, out=tmp_path / "tuned.safetensors")


def test_a_lens_that_is_worse_than_none_is_reported(model, caplog):
    tune(model, PROMPTS, learning_rate=100.0)
    assert "no better than the logit lens" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": [1, 3]}, "before the last"),
        ({"max_tokens": 1}, "max_tokens"),
        ({"epochs": 0}, "epochs"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"texts": ["the same", "the same", ""]}, "two different prompts"),
        ({"texts": "corpus.txt"}, "list of texts"),
        ({"out": "tuned.pt"}, "cannot hold a tuned lens"),
    ],
)
def test_mistakes_are_named(options, cause, model):
    with pytest.raises(JaxfillError, match=cause):
        tune(model, **{"texts": PROMPTS} | options)


def test_the_command_writes_the_lens_and_shows_its_held_out_kl(tiny_folder, tiny_model, tmp_path, capsys):
    from jaxfill import app
    from jaxfill.cli import tune as command

    out = tmp_path / "tuned.safetensors"
    flags = [f"--model={tiny_folder('llama')}", f"--out={out}", "--prompts=80", "--max_tokens=24"]
    with pytest.raises(SystemExit, match="0"):
        app.run("jaxfill tune", command, flags)
    shown, tuning = capsys.readouterr().out, jaxfill.Lens.load(out).provenance.tuning
    assert "8 held-out prompts" in shown
    assert all(f"{value:.3f}" in shown for value in tuning.held_out_kl.values())
    with pytest.raises(JaxfillError, match="exists already"):
        tune(tiny_model("llama"), PROMPTS, out=out)


def test_an_interrupted_tuning_keeps_its_finished_layers_and_a_finished_one_is_not_repeated(
    model, tuned, tmp_path, monkeypatch
):
    out, trained = tmp_path / "tuned", []

    def train(*arguments):
        trained.append(len(arguments[1]))
        if len(trained) == 2:
            raise KeyboardInterrupt
        return tuned_training.train(*arguments)

    monkeypatch.setattr("jaxfill.lens.tuned.train", train)
    monkeypatch.setattr("jaxfill.lens.tuned.free_memory_each", lambda _: 0)
    with pytest.raises(KeyboardInterrupt):
        tune(model, PROMPTS, epochs=2, out=out)
    with pytest.raises(JaxfillError, match="tuned.partial .* epochs is 2 in one and 3"):
        tune(model, PROMPTS, epochs=3, out=out)
    for _ in range(2):
        resumed = tune(model, PROMPTS, epochs=2, out=out)
        assert trained == [1, 1, 1, 1]
        assert resumed.provenance.tuning.held_out_kl == pytest.approx(
            tuned.provenance.tuning.held_out_kl, rel=1e-3
        )
        np.testing.assert_allclose(resumed.jacobians[0], tuned.jacobians[0], atol=1e-3)
    assert not (tmp_path / "tuned.partial").exists()
