import dataclasses
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxfill
from jaxfill import JaxfillError, edits
from jaxfill.lens.directions import direction, workspace_band
from jaxfill.lens.intervention import compare
from jaxfill.lens.reading import status
from jaxfill.lens.readout import _score, _top, score, score_layers
from tests.tiny import VOCAB, random_ids, relative_error

PROMPT = "The river froze early that year"


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def lens(tiny_lens):
    return tiny_lens("llama")


def ranks(logits):
    return (logits[..., None, :] > logits[..., None]).sum(-1)


def numpy_unembed(folder):
    weights = load_file(folder / "model.safetensors")

    def unembed(h):
        normed = h / np.sqrt(np.square(h).mean(-1, keepdims=True) + 1e-3)
        return normed * weights["model.norm.weight"] @ weights["model.embed_tokens.weight"].T

    return unembed


@pytest.mark.parametrize("kind", ["jacobian", "logit", "biased"])
def test_a_reading_equals_a_plain_numpy_readout(model, lens, tiny_folder, kind):
    biases = dict(enumerate(np.random.default_rng(0).standard_normal((3, 32))))
    used = {"jacobian": lens, "logit": None, "biased": dataclasses.replace(lens, biases=biases)}[kind]
    reading = jaxfill.read(model, PROMPT, used, track=["the", "of"])
    residuals = np.asarray(model.run(PROMPT, residuals=True).residuals, np.float64)[:, 0]
    unembed, words = (
        numpy_unembed(tiny_folder("llama")),
        [model.tokenizer.encode(w, bos=False)[0] for w in (" the", " of")],
    )
    mouth = ranks(unembed(residuals[-1]))
    assert reading.layers == [0, 1, 2, 3]
    for layer, h in enumerate(residuals[:3]):
        carried = h if used is None else h @ lens.jacobians[layer].T + biases[layer] * (kind == "biased")
        expected = ranks(unembed(carried))
        np.testing.assert_array_equal(reading.top_tokens[layer], expected.argsort()[:, :10])
        np.testing.assert_array_equal(reading.word_ranks[layer], expected[:, words])
        np.testing.assert_array_equal(
            reading.top_mouth_ranks[layer], np.take_along_axis(mouth, reading.top_tokens[layer], 1)
        )
    np.testing.assert_array_equal(reading.word_mouth_ranks, mouth[:, words])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_last_layers_readout_is_the_models_own_logits(family, tiny_model):
    model = tiny_model(family)
    out = model.run(random_ids(2, 23), residuals=True, attention=True)
    read = score_layers(model, None, np.asarray(out.residuals)[-1:, 0], [3])
    assert relative_error(read.top_logits[0], np.sort(out.logits[0])[:, :-11:-1]) < 1e-5
    assert relative_error(model.unembed(out.residuals[-1]), out.logits) < 1e-5


def test_ranks_do_not_depend_on_chunking_and_capped_ones_agree(model, monkeypatch):
    vectors = np.random.default_rng(0).standard_normal((3, 7, 32))
    everything = np.arange(VOCAB)
    whole = score(model, vectors, tokens=everything, screened=everything)
    np.testing.assert_array_equal(whole.capped_ranks, np.minimum(whole.ranks, 10))
    monkeypatch.setattr("jaxfill.lens.readout._LOGITS_PER_CALL", {"cpu": 8 * VOCAB})
    np.testing.assert_array_equal(score(model, vectors, tokens=everything).ranks, whole.ranks)


@pytest.mark.parametrize("value", [np.nan, 1e21, 0])
def test_a_non_finite_overflowing_or_zero_residual_is_an_error_and_never_a_rank(model, value):
    with pytest.raises(JaxfillError, match="not finite"):
        score(model, np.full((1, 32), value))


def test_the_thresholds_are_the_articles():
    assert [status(9, mouth) for mouth in (9, 10, 99, 100)] == [
        "shadow",
        "covert",
        "covert",
        "strictly covert",
    ]
    assert status(10, 500) is None
    assert [(band[0], band[-1]) for band in map(workspace_band, (28, 36, 40, 26))] == [
        (8, 26),
        (10, 34),
        (11, 38),
        (7, 24),
    ]


def test_every_prompt_of_a_list_is_read_to_its_end(model, lens):
    prompts = [PROMPT, "A cold day"]
    for prompt, reading in zip(prompts, jaxfill.read(model, prompts, lens, positions=-1), strict=True):
        assert reading.positions == [len(model.tokenizer.encode(prompt)) - 1]
        assert reading.top(1) == jaxfill.read(model, prompt, lens).top(1)
    with pytest.raises(JaxfillError, match="context of 256"):
        jaxfill.read(model, PROMPT * 40, lens)


def test_copies_and_unfitted_positions_are_flagged(model, lens):
    reading = jaxfill.read(model, "A river froze in that year", lens, track=["a", "of"])
    assert [word.in_prompt for word in reading.tracked(1)] == [True, False]
    assert not reading.tracked(1, 0)[0].in_prompt
    fitted = [position["fitted"] for position in json.loads(json.dumps(reading.to_json()))["positions"]]
    assert fitted[:6] == [False] * 4 + [True] * 2
    assert "lens not fitted here" in repr(jaxfill.read(model, PROMPT, lens, positions=2))


def test_a_word_of_several_tokens_shows_the_tokens_used(model, lens):
    reading = jaxfill.read(model, PROMPT, lens, track="xylophone")
    pieces = [model.tokenizer.show(piece) for piece in model.tokenizer.encode(" xylophone", bos=False)]
    assert len(pieces) > 2
    assert f"the first of {' '.join(pieces)}" in repr(reading)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox"])
def test_a_tokens_direction_raises_its_lens_logit_fastest(family, tiny_model, tiny_lens):
    """Near zero the final norm's denominator is constant, so the logit's gradient there is the direction read."""
    model, lens = tiny_model(family), tiny_lens(family)
    steps = 1e-4 * lens.jacobians[1].T
    gradient = np.asarray(model.unembed(steps) - model.unembed(-steps))[:, 7]
    gradient = gradient / np.linalg.norm(gradient)
    assert direction(model, lens, 7, [1])[0] @ gradient > 0.9999
    assert direction(model, lens, 7, [1], gain=False)[0] @ gradient < 0.99


@pytest.mark.parametrize("kind", ["swap", "transfer", "steer", "ablate"])
def test_a_comparison_equals_three_separate_generations(model, lens, kind):
    sampling = {"max_tokens": 6, "temperature": 0.1, "seed": 2}
    words = "the" if kind == "steer" else ("the", "of")
    result = compare(model, PROMPT, lens, **{kind: words}, strength=2.0, layers=[2, 1], **sampling)
    where, clean = {"layers": [1, 2], "strength": 2.0}, model.run(PROMPT, residuals=True)
    first, second = (direction(model, lens, word, [1, 2]) for word in ("the", "of"))
    edit = {
        "swap": edits.swap(first, second, clean=clean, **where),
        "transfer": edits.transfer(first, second, **where),
        "steer": edits.steer(first, clean=clean, **where),
        "ablate": edits.ablate([first, second], **where),
    }[kind]
    control = edits.matched_control(model.run(PROMPT, edits=edit, layers=[1, 2], edit_norms=True), seed=2)
    expected = [model.generate(PROMPT, edits=each, **sampling).texts[0] for each in ((), edit, control)]
    assert [result.clean, result.edited, result.control] == expected
    assert result.edited != result.clean


def test_the_readout_never_sorts_the_vocabulary(model):
    ids = np.zeros((8, 4), np.int32)
    program = _score.lower(
        model.decoder.unembedding, np.ones((8, 32), np.float32), ids, ids, None, top_k=10
    ).compile()
    assert " sort(" not in program.as_text()


def test_the_top_of_a_large_vocabulary_is_found_by_blocks_with_ties_in_order():
    logits = np.random.default_rng(0).integers(0, 1500, (20, 8192)).astype(np.float32)
    logits[0, 130:140] = 2000  # All in one block.
    values, tokens = jax.jit(_top, static_argnums=1)(logits, 10)
    np.testing.assert_array_equal(tokens, np.argsort(-logits, kind="stable")[:, :10])
    np.testing.assert_array_equal(values, -np.sort(-logits)[:, :10])
