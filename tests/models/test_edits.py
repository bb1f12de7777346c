import jax
import numpy as np
import pytest

from jaxfill import JaxfillError, edits
from tests.tiny import random_ids, relative_error

IDS = random_ids(2, 14)
A, B = np.random.default_rng(0).standard_normal((2, 32)).astype(np.float32)


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


def residuals(model, ids=IDS, **options):
    return np.asarray(model.run(ids, residuals=True, **options).residuals)


def coordinates(h):
    plane = np.stack([A / np.linalg.norm(A), B / np.linalg.norm(B)], axis=1)
    return np.linalg.lstsq(plane, h.reshape(-1, 32).T, rcond=None)[0].T


@pytest.mark.parametrize("family", ["llama", "kimi_k2"])
def test_positions_are_absolute_however_the_text_is_cut_padded_or_batched(family, tiny_model):
    model, edit = tiny_model(family), edits.shift(A, layers=[1], positions=[0, 3, 9])
    whole = np.asarray(model.run(IDS, edits=edit).logits)
    assert relative_error(whole, model.run(IDS).logits) > 0.01

    cache, chunks = True, []
    for chunk in np.split(IDS, [3, 4, 10], axis=1):
        out = model.run(chunk, edits=edit, cache=cache)
        cache = out.cache
        chunks.append(out.logits)
    assert relative_error(np.concatenate(chunks, axis=1), whole) < 1e-5

    ragged = np.asarray(model.run([IDS[1, :10], IDS[0]], edits=edit, cache=False).logits)
    assert relative_error(ragged[0, :10], whole[1, :10]) < 1e-5
    assert relative_error(ragged[1], whole[0]) < 1e-5


@pytest.mark.parametrize(
    ("positions", "in_one_pass"), [(None, slice(0, 9)), ([2], [2]), ([11], [11]), (slice(7, None),) * 2]
)
def test_generation_edits_the_positions_that_one_long_pass_would(model, positions, in_one_pass):
    generation = model.generate(
        IDS[:, :9], edits=edits.shift(A, layers=[1], positions=positions), max_tokens=5, stop=()
    )
    out = model.run(
        np.hstack([IDS[:, :9], generation.tokens]), edits=edits.shift(A, layers=[1], positions=in_one_pass)
    )
    assert relative_error(generation.cache["keys"], out.cache["keys"]) < 1e-5


def test_negative_positions_count_from_each_prompts_end(model):
    out = model.run([IDS[0], IDS[1, :9]], edits=edits.shift(A, layers=[1], positions=-2), edit_norms=True)
    assert np.argwhere(np.asarray(out.edit_norms) > 0).tolist() == [[1, 0, 12], [1, 1, 7]]


@pytest.mark.parametrize("band", [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]])
def test_the_clamped_swap_holds_over_any_band(model, band):
    clean = model.run(IDS, residuals=True)
    edited = residuals(model, edits=edits.swap(A, B, clean=clean, layers=band))
    for layer in band:
        swapped = coordinates(np.asarray(clean.residuals)[layer])[:, ::-1]
        assert relative_error(coordinates(edited[layer]), swapped) < 1e-4


def test_ablation_removes_the_true_rank_and_no_more(model):
    change = residuals(model, edits=edits.ablate([A, 2 * A, B, A - B], layers=[1]))[1] - residuals(model)[1]
    assert np.linalg.matrix_rank(change.reshape(-1, 32), rtol=1e-4) == 2
    assert np.abs(coordinates(residuals(model)[1] + change)).max() < 1e-4


def test_the_attention_sink_does_not_set_the_steering_scale(model):
    sink = edits.shift(1000 * B, layers=[1], positions=[0])
    with_sink = model.run(IDS, residuals=True, edits=sink)
    steer = edits.steer(A, clean=with_sink, layers=[1], strength=0.5)
    pushed = np.linalg.norm(residuals(model, edits=steer)[1] - residuals(model)[1], axis=-1)
    typical = np.linalg.norm(residuals(model)[1, :, 1:], axis=-1).mean(1, keepdims=True)
    np.testing.assert_allclose(pushed, np.broadcast_to(0.5 * typical, pushed.shape), rtol=1e-4)


def test_the_control_matches_the_edits_norm_at_every_layer_and_position(model):
    ids = [IDS[0], IDS[1, :9]]
    edit = edits.transfer(A, B, layers=[1, 2], positions=[[2, 3, 13], [5]])
    edited = model.run(ids, edits=edit, residuals=True, edit_norms=True)
    control = model.run(ids, edits=edits.matched_control(edited), residuals=True, edit_norms=True)
    np.testing.assert_allclose(control.edit_norms, edited.edit_norms, rtol=1e-4)

    # At the first edited layer the changes can be measured without the tap.
    real, random = (np.asarray(out.residuals)[1] - residuals(model, ids)[1] for out in (edited, control))
    np.testing.assert_allclose(np.linalg.norm(random, axis=-1), np.linalg.norm(real, axis=-1), atol=1e-5)
    directions = np.stack([real[0, 2], random[0, 2], random[1, 5]])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    assert np.abs(directions @ directions.T - np.eye(3)).max() < 0.6


def test_new_layers_positions_and_doses_do_not_recompile(model):
    first = model.run(IDS, edits=edits.shift(A, layers=[1]))
    with jax.no_tracing():
        edit = edits.transfer(A, B, layers=[0, 2, 3], positions=[[1], [2, 3]], strength=[2, 3])
        second = model.run(IDS, edits=edit)
    assert relative_error(second.logits, first.logits) > 0.01


def test_a_new_length_in_the_same_bucket_does_not_recompile(model):
    def session(length):
        model.generate(random_ids(length), max_tokens=2, stop=())
        return model.run(random_ids(length), residuals=True).residuals.shape[2]

    session(9)
    with jax.no_tracing():
        assert [session(length) for length in (10, 15, 16)] == [10, 15, 16]


def test_gradients_flow_to_an_edits_vector(model):
    def logit(vector):
        return model.run(IDS, edits=edits.shift(vector, layers=[1]), positions=-1).logits[0, 0, 7]

    step = 1e-2 * B
    difference = float(logit(A + step) - logit(A - step)) / 2
    assert float(jax.grad(logit)(A) @ step) == pytest.approx(difference, rel=2e-2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda clean: edits.shift(A, layers=[4]), "4 is out of range"),
        (lambda clean: edits.shift(A[:5], layers=[1]), "5 entries"),
        (lambda clean: edits.shift(np.stack([A, A, B]), layers=[0, 1]), "covers 2 layers"),
        (lambda clean: edits.shift(A, layers=[1], strength=[1, 2, 3]), "3 rows"),
        (lambda clean: edits.shift(A * np.nan, layers=[1]), "finite"),
        (lambda clean: edits.shift(A, layers=[1], positions=[1.5]), "whole numbers"),
        (lambda clean: edits.shift(A, layers=[1], positions=-15), "before the start"),
        (lambda clean: edits.transfer(A, 0 * B, layers=[1]), "cannot be zero"),
        (lambda clean: edits.swap(A, A, clean=clean, layers=[1]), "the same"),
        (lambda clean: edits.patch(clean, layers=[1]), "run of 9 tokens"),
        (lambda clean: edits.matched_control(clean), "edit_norms=True"),
    ],
)
def test_a_bad_edit_is_refused_with_its_cause(model, make, message):
    with pytest.raises(JaxfillError, match=message):
        model.run(IDS, edits=make(model.run(IDS[:, :9], residuals=True)))


@pytest.mark.parametrize(("positions", "kept"), [(slice(1, None), None), ([2, 20], None), (None, [1])])
def test_a_control_that_would_be_weaker_than_its_edit_is_refused(model, positions, kept):
    edited = model.run(
        IDS, edits=edits.shift(A, layers=[1, 2], positions=positions), layers=kept, edit_norms=True
    )
    with pytest.raises(JaxfillError, match="weaker than the edit"):
        edits.matched_control(edited)
