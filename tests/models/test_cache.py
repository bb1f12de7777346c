import jax
import numpy as np
import pytest

from jaxfill import JaxfillError, edits
from tests.tiny import random_ids, relative_error

IDS = random_ids(2, 14)
START, REST = IDS[:, :9], IDS[:, 9:]


@pytest.fixture(params=["llama", "kimi_k2"])
def model(request, tiny_model):
    return tiny_model(request.param)


def test_latent_attention_caches_only_the_latent_and_one_rotated_key(tiny_model):
    cache = tiny_model("kimi_k2").run(IDS).cache
    assert {name: cache[name].shape for name in cache.entries} == {
        "latents": (4, 2, 14, 32),
        "rope_keys": (4, 2, 14, 8),
    }
    with pytest.raises(JaxfillError, match="holds latents and rope_keys"):
        cache["keys"]


def test_forks_continue_independently_and_leave_the_original_alone(model):
    cache = model.run(START).cache.rows([0])
    before = jax.tree.map(np.array, cache)
    forked = model.run(REST, cache=cache.fork(2))
    expected = model.run(np.hstack([START[[0, 0]], REST]))
    assert relative_error(forked.logits, expected.logits[:, 9:]) < 1e-5
    jax.tree.map(np.testing.assert_array_equal, cache, before)


def test_rows_of_different_lengths_continue_from_their_own_ends(model):
    cache = model.run([IDS[0, :9], IDS[1, :6]]).cache
    out = model.run([IDS[0, 9:], IDS[1, 6:]], cache=cache, positions=[11, -1])
    assert out.lengths == (14, 14)
    assert relative_error(out.logits, np.asarray(model.run(IDS).logits)[:, [11, 13]]) < 1e-5


def test_truncating_forgets_the_later_tokens(model):
    cache = model.run(np.hstack([START, REST[::-1]])).cache.truncate(9)
    assert relative_error(model.run(REST, cache=cache).logits, model.run(IDS).logits[:, 9:]) < 1e-5
    with pytest.raises(JaxfillError, match="needs some new text"):
        model.generate(cache=cache)


def test_splicing_takes_exactly_the_chosen_entries(model):
    clean = model.run(START).cache
    edited = model.run(START, edits=edits.shift(np.ones(32), layers=[0])).cache
    spliced = edited.splice(clean, positions=[[2, 3], [-1]], layers=[2])
    for name in clean.entries:
        expected = np.array(edited[name])
        expected[2, 0, 2:4], expected[2, 1, 8] = (
            np.asarray(clean[name])[2, 0, 2:4],
            np.asarray(clean[name])[2, 1, 8],
        )
        np.testing.assert_array_equal(spliced[name], expected)
    restored, untouched = (model.run(REST, cache=cache).logits for cache in (edited.splice(clean), clean))
    np.testing.assert_array_equal(restored, untouched)
    with pytest.raises(JaxfillError, match="needs some new text"):
        model.generate(cache=spliced)  # Its first token would not feel the splice.
    with pytest.raises(JaxfillError, match="source cache ends"):
        edited.splice(clean.truncate(4), positions=[5])


def test_attention_reads_an_edited_cache(tiny_model):
    """Keys of zero score zero against any query, so they all get the same attention."""
    model = tiny_model("llama")
    cache = model.run(START).cache.edit("keys", lambda keys: 0 * keys, positions=slice(2, 6), layers=[1])
    pattern = np.asarray(model.run(REST, cache=cache, attention=True).attention)
    assert pattern.shape == (4, 2, 4, 5, 14)
    assert np.ptp(pattern[1, ..., 2:6], axis=-1).max() < 1e-7
    assert np.ptp(pattern[0, ..., 2:6], axis=-1).min() > 1e-4


def test_prompts_must_match_the_caches_rows(tiny_model):
    model = tiny_model("llama")
    with pytest.raises(JaxfillError, match="3 prompts for a cache of 2 rows"):
        model.run(random_ids(3, 4), cache=model.run(START).cache)
    with pytest.raises(JaxfillError, match="another model's"):
        model.run(REST, cache=jax.tree.map(lambda stored: stored[:2], model.run(START).cache))
    with pytest.raises(JaxfillError, match="cannot be negative"):
        model.run(
            REST, cache=model.run(START).cache, edits=edits.shift(np.ones(32), layers=[0], positions=-1)
        )
