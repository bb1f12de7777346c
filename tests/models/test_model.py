import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfill
from jaxfill import JaxfillError
from jaxfill.models.batching import residuals_at
from jaxfill.models.selection import bucket
from tests.tiny import CONFIGS, random_ids, relative_error, write_checkpoint

IDS = random_ids(2, 14)


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


def test_chosen_layers_and_positions_are_slices_of_the_whole(model):
    whole = model.run(IDS, residuals=True, attention=True)
    part = model.run(IDS, residuals=True, attention=True, layers=[-1, 1], positions=[[-1, 2], [0, 5]])
    assert part.layers == (3, 1)
    assert part.mlp_outputs is None
    for row, positions in enumerate([[13, 2], [0, 5]]):
        assert relative_error(part.logits[row], np.asarray(whole.logits)[row, positions]) < 1e-5
        assert (
            relative_error(part.residuals[:, row], np.asarray(whole.residuals)[[3, 1], row][:, positions])
            < 1e-5
        )
        assert (
            relative_error(part.attention[:, row], np.asarray(whole.attention)[[3, 1], row][:, :, positions])
            < 1e-5
        )


def test_padding_is_nan_so_that_it_cannot_pass_for_a_result(model):
    out = model.run([IDS[0], IDS[1, :9]], residuals=True)
    real = np.arange(14) < np.array([[14], [9]])
    np.testing.assert_array_equal(np.isfinite(out.logits).all(-1), real)
    np.testing.assert_array_equal(np.isnan(out.residuals).all((0, 3)), ~real)


def test_text_gets_exactly_one_bos_also_in_a_chat(model):
    for prompt in ("Hello", "<s>Hello", model.tokenizer.chat("Hello")):
        (ids,) = model.encode(prompt)
        assert ids[0] == 0
        assert 0 not in ids[1:]
    assert len(model.encode([model.tokenizer.chat("Hello"), "Bye"])) == 2


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "Prompt 0 is empty"),
        (["a", ""], {}, "Prompt 1 is empty"),
        ([], {}, "Expected texts"),
        (None, {}, "Expected texts"),
        ([[1, 512]], {}, "token 512"),
        (random_ids(257), {}, "needs 257 tokens"),
        (IDS, {"positions": 14}, "14 is out of range"),
        (IDS, {"layers": [1, 1]}, "only once"),
        (IDS, {"experts": True}, "no experts"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, prompts, options, message):
    with pytest.raises(JaxfillError, match=message):
        model.run(prompts, **options)


def test_the_program_does_not_grow_with_depth(tmp_path):
    def program_size(layers):
        model = jaxfill.load(
            write_checkpoint(tmp_path / str(layers), CONFIGS["gemma2"] | {"num_hidden_layers": layers})
        )
        return str(jax.make_jaxpr(lambda: model.run(IDS).logits)()).count("dot_general")

    assert program_size(2) == program_size(12) > 0


def test_bfloat16_stays_near_float32_and_unembeds_in_float32(tiny_model):
    exact, rounded = (
        tiny_model("llama", **options).run(IDS, residuals=True) for options in ({}, {"dtype": "bfloat16"})
    )
    assert (rounded.residuals.dtype.name, rounded.logits.dtype.name) == ("bfloat16", "float32")
    assert 1e-4 < relative_error(rounded.logits, exact.logits) < 0.05
    assert len(np.unique(np.asarray(rounded.logits)[0, 0])) > 500


def test_residuals_of_many_prompts_come_back_in_order(model):
    prompts = [random_ids(length, seed=length) for length in (14, 3, 12, 7, 9)]
    positions = [-1, 0, 10, 6, -2]
    expected = model.run(prompts, residuals=True, positions=[[position] for position in positions]).residuals
    assert relative_error(residuals_at(model, prompts, positions), expected[:, :, 0]) < 1e-5


@given(st.integers(1, 10**6))
def test_a_bucket_wastes_at_most_a_half(size):
    assert size <= bucket(size) <= max(1.5 * size, size + 7)
    assert bucket(bucket(size)) == bucket(size)
