import os
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
from safetensors import safe_open

import jaxfill
from jaxfill import JaxfillError, Lens, edits
from jaxfill.lens import pullback, sweep
from jaxfill.lens.merging import merge
from jaxfill.lens.running_mean import RunningMean
from tests.tiny import CONFIGS, random_ids, relative_error, write_checkpoint

PROMPTS = random_ids(6, 24)
SHORT = {"max_tokens": 24, "skip_first": 4}


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def each_prompt(model):
    """[prompt, layer, out, in]"""
    return np.array([stack(jaxfill.fit(model, [ids], **SHORT)) for ids in PROMPTS])


def stack(lens):
    return np.stack([lens.jacobians[layer] for layer in lens.layers])


def interrupted_fit(monkeypatch, after, *arguments, **options):
    close = RunningMean.close

    def close_or_stop(self, prompts, check_error):
        if self.provenance.prompts == after:
            raise KeyboardInterrupt
        close(self, prompts, check_error)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunningMean, "close", close_or_stop)
        patch.setattr("jaxfill.lens.saved_fit._SAVING_SHARE", np.inf)
        jaxfill.fit(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("gpt2", [9, 10]),
        ("smollm2-135m", [27, 28]),
        pytest.param("gpt2", range(11), marks=pytest.mark.slow),
        pytest.param("smollm2-135m", range(29), marks=pytest.mark.slow),
    ],
)
def test_real_models_match_the_reference_jacobians(reference_data, name, layers):
    with safe_open(reference_data / "golden" / f"{name}.safetensors", "numpy") as file:
        about, ids, probes, expected = (
            file.metadata(),
            *map(file.get_tensor, ("input_ids", "probes", "jacobian_times_probes")),
        )
    model, max_tokens = jaxfill.load(about["model"]), int(about["max_tokens"])
    assert model.encode(about["text"])[0][:max_tokens].tolist() == ids.ravel().tolist()
    lens = jaxfill.fit(model, [about["text"]], max_tokens=max_tokens, layers=layers)
    assert max(relative_error(lens.jacobians[layer] @ probes, expected[layer]) for layer in layers) < 1e-3


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "kimi_k2"])
def test_a_jacobian_predicts_the_effect_of_a_small_shift(family, tiny_model):
    model, valid = tiny_model(family), slice(4, 23)
    lens = jaxfill.fit(model, PROMPTS[:1], layers=[0], target_layer=2, **SHORT)
    vector = np.random.default_rng(0).standard_normal(32)
    shift = edits.shift(vector, layers=[0], positions=valid, strength=[1e-4, -1e-4])
    up, down = np.asarray(model.run(PROMPTS[[0, 0]], edits=shift, residuals=True).residuals)[2, :, valid]
    assert lens.layers == [0]
    assert relative_error(lens.jacobians[0] @ vector, (up - down).mean(0) / 2e-4) < 5e-3


@pytest.mark.parametrize("count", [5, 6])
def test_the_mean_and_split_half_error_equal_their_definitions(model, each_prompt, count):
    lens = jaxfill.fit(model, PROMPTS, prompts=count, **SHORT)
    assert relative_error(stack(lens), each_prompt[:count].mean(0)) < 1e-6
    one, other = each_prompt[:count:2].mean(0), each_prompt[1:count:2].mean(0)
    expected = np.linalg.norm(one - other, axis=(1, 2)) / np.linalg.norm(one + other, axis=(1, 2))
    np.testing.assert_allclose(list(lens.split_half_errors().values()), expected, rtol=1e-4)
    assert lens.quick
    assert "quick" in lens.label


def test_a_fit_stops_at_the_first_prompt_that_meets_the_convergence_rule(model):
    prompts = random_ids(20, 24, seed=5)
    means = (
        np.cumsum([stack(jaxfill.fit(model, [ids], **SHORT)) for ids in prompts], 0)
        / np.arange(1, 21)[:, None, None, None]
    )
    changes = (
        np.linalg.norm(np.diff(means, axis=0), axis=(2, 3)) / np.linalg.norm(means[:-1], axis=(2, 3))
    ).mean(1)
    threshold = 1.001 * changes[3:13].mean()  # The ten that end with prompt 14.
    lens = jaxfill.fit(model, prompts, converge=threshold, min_prompts=1, **SHORT)
    assert (lens.provenance.prompts, lens.provenance.converged) == (14, True)
    assert relative_error(stack(lens), means[13]) < 1e-6
    assert jaxfill.fit(model, prompts, converge=threshold, min_prompts=17, **SHORT).provenance.prompts == 17


def test_merging_equals_one_fit_of_all_the_prompts(model, each_prompt):
    merged = merge([jaxfill.fit(model, part, **SHORT) for part in (PROMPTS[:3], PROMPTS[3:4], PROMPTS[4:])])
    whole = jaxfill.fit(model, PROMPTS, **SHORT)
    assert relative_error(stack(merged), each_prompt.mean(0)) < 1e-6
    assert merged.split_half_errors() == pytest.approx(whole.split_half_errors(), rel=1e-4)
    assert merged.provenance.prompts == 6


def test_overlapping_or_unlike_fits_do_not_merge(model, tiny_model):
    lens = jaxfill.fit(model, PROMPTS[:2], **SHORT)
    for other, message in [
        (lens, "2 prompts are in both"),
        (jaxfill.fit(model, PROMPTS[1:3], **SHORT), "1 prompts are in both"),
        (jaxfill.fit(model, PROMPTS[2:3], max_tokens=25, skip_first=4), "max_tokens is 24 in one and 25"),
        (jaxfill.fit(tiny_model("gpt_neox"), PROMPTS[2:3], **SHORT), "the models are"),
    ]:
        with pytest.raises(JaxfillError, match=message):
            merge([lens, other])


def test_an_interrupted_fit_resumes_to_the_same_bits(model, tmp_path, monkeypatch):
    out = tmp_path / "lens.safetensors"
    interrupted_fit(monkeypatch, 3, model, PROMPTS, out=out, **SHORT)
    assert not out.exists()
    with pytest.raises(JaxfillError, match="unfinished"):
        Lens.load(f"{out}.partial")

    whole, swept = jaxfill.fit(model, PROMPTS, **SHORT), []
    monkeypatch.setattr("jaxfill.lens.fit.sweep", lambda *args: swept.append(1) or sweep.sweep(*args))
    for _ in range(2):  # The second time, it is finished already.
        np.testing.assert_array_equal(stack(jaxfill.fit(model, PROMPTS, out=out, **SHORT)), stack(whole))
        assert len(swept) == 3
    assert Lens.load(out).provenance.prompt_hashes == whole.provenance.prompt_hashes
    assert not list(tmp_path.glob("*.partial"))


def test_a_killed_command_resumes(model, tiny_folder, tmp_path, cli):
    out = tmp_path / "lens.safetensors"
    arguments = ["fit", "--model", tiny_folder("llama"), "--out", out, "--max_tokens=24", "--skip_first=4"]
    as_users_run_it = os.environ | {"XLA_FLAGS": ""}
    with subprocess.Popen([sys.executable, "-m", "jaxfill", *arguments], env=as_users_run_it) as process:
        while process.poll() is None and not list(tmp_path.glob("*.partial")):
            time.sleep(0.005)
        process.kill()
    assert not out.exists()
    status, _, log = cli(*arguments)
    assert status == 0
    assert "already holds" in log
    np.testing.assert_allclose(stack(Lens.load(out)), stack(jaxfill.fit(model, **SHORT)), atol=1e-6)


@pytest.mark.parametrize("finished", [False, True])
def test_another_fit_in_the_same_place_is_refused_by_name(model, tmp_path, monkeypatch, finished):
    options = {"out": tmp_path / "lens.safetensors", **SHORT}
    if finished:
        jaxfill.fit(model, PROMPTS, **options)
    else:
        interrupted_fit(monkeypatch, 2, model, PROMPTS, **options)
    sibling = jaxfill.load(write_checkpoint(tmp_path / "sibling", CONFIGS["llama"], seed=1))
    for other_model, prompts, changes, message in [
        (model, PROMPTS[::-1], {}, "prompts differ"),
        (model, PROMPTS[:1], {}, "prompts differ"),
        (model, PROMPTS, {"max_tokens": 20}, "max_tokens is 24 in one and 20"),
        (model, PROMPTS, {"layers": [1]}, "layers is"),
        (sibling, PROMPTS, {}, "weights differ"),
    ]:
        with pytest.raises(JaxfillError, match=message):
            jaxfill.fit(other_model, prompts, **options | changes)
    jaxfill.fit(model, PROMPTS[-1:], overwrite=True, **options)
    assert Lens.load(options["out"]).provenance.prompts == 1


def test_an_abandoned_replacement_does_not_overwrite_a_finished_lens(model, tmp_path, monkeypatch):
    options = {"out": tmp_path / "lens.safetensors", **SHORT}
    jaxfill.fit(model, PROMPTS[:1], **options)
    interrupted_fit(monkeypatch, 2, model, PROMPTS, overwrite=True, **options)
    with pytest.raises(JaxfillError, match="another fit"):
        jaxfill.fit(model, PROMPTS[:2], **options)
    assert Lens.load(options["out"]).provenance.prompts == 1


def test_two_fits_cannot_write_one_file(model, tmp_path):
    with filelock.FileLock(tmp_path / ".lens.lock"), pytest.raises(JaxfillError, match="Another fit"):
        jaxfill.fit(model, PROMPTS, out=tmp_path / "lens", **SHORT)


@pytest.mark.parametrize(("dtype", "fault"), [("float32", 1.02), ("bfloat16", 1.5)])
def test_the_self_check_passes_a_true_gradient_and_stops_a_wrong_one(
    tiny_model, tmp_path, monkeypatch, dtype, fault
):
    model = tiny_model("llama", dtype=dtype)
    assert (
        0 < jaxfill.fit(model, PROMPTS[:1], **SHORT).provenance.check_error < sweep.CHECK_TOLERANCE[dtype] / 3
    )
    slopes = pullback._slopes
    monkeypatch.setattr(pullback, "_slopes", lambda *args: [fault * slope for slope in slopes(*args)])
    sweep.retreat.clear_cache()
    try:
        with pytest.raises(JaxfillError, match="failed its self-check"):
            jaxfill.fit(model, PROMPTS[:1], out=tmp_path / "lens", **SHORT)
    finally:
        sweep.retreat.clear_cache()
    assert not list(tmp_path.glob("lens*"))


def test_a_prompt_with_a_non_finite_jacobian_stops_the_fit(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][1] = np.nan

    model = jaxfill.load(write_checkpoint(tmp_path, CONFIGS["llama"], change=poison))
    with pytest.raises(JaxfillError, match="prompt 1 is not finite"):
        jaxfill.fit(model, [PROMPTS[0], np.ones(24, int)], **SHORT)


def test_short_texts_are_skipped_and_long_ones_cut(model, each_prompt):
    lens = jaxfill.fit(model, [[], PROMPTS[1, :5], [*PROMPTS[0], *PROMPTS[1]]], **SHORT)
    assert lens.provenance.prompts == 1
    np.testing.assert_array_equal(stack(lens), each_prompt[0])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one text", {}, "list of texts"),
        (["too short"], {}, "No text has the 18 tokens"),
        (["a", float("nan")], {}, "Text 1 is nan"),
        (None, {"layers": [3]}, "before the target"),
        (None, {"max_tokens": 17}, "from 18 to 256"),
        (None, {"out": "lens.pt"}, "jaxfill export"),
    ],
)
def test_bad_settings_are_refused(model, texts, options, message):
    with pytest.raises(JaxfillError, match=message):
        jaxfill.fit(model, texts, **options)


def test_offsets_count_usable_prompts_so_that_shards_never_overlap(model):
    texts = [PROMPTS[0, :3], *PROMPTS]
    shards = [jaxfill.fit(model, texts, offset=offset, prompts=3, **SHORT) for offset in (0, 3)]
    assert (
        merge(shards).provenance.prompt_hashes
        == jaxfill.fit(model, PROMPTS, **SHORT).provenance.prompt_hashes
    )


def test_every_compiled_shape_is_checked_once(model, monkeypatch):
    groups = []
    monkeypatch.setattr("jaxfill.lens.fit.sweep", lambda *args: groups.extend(args[1]) or sweep.sweep(*args))
    jaxfill.fit(model, [PROMPTS[0, :8], PROMPTS[1], PROMPTS[2, :9], PROMPTS[3]], **SHORT)
    assert [group.check_error > 0 for group in groups] == [True, True, False, False]


def test_a_fit_without_room_for_its_gradients_is_refused(model, monkeypatch):
    monkeypatch.setattr("jaxfill.lens.fit.free_memory_each", lambda mesh: 10_000)
    with pytest.raises(JaxfillError, match="gradients need"):
        jaxfill.fit(model, PROMPTS, **SHORT)
