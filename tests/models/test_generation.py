import numpy as np
import pytest
from scipy import special, stats

from jaxfill import JaxfillError, edits
from tests.tiny import VOCAB, random_ids, relative_error

PROMPTS = [random_ids(9, seed=1), random_ids(5, seed=2)]


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_stages_on_one_cache_equal_one_long_stage(model, temperature):
    options = {"temperature": temperature, "seed": 3, "stop": ()}
    first = model.generate(PROMPTS, max_tokens=3, **options)
    second = model.generate(cache=first.cache, max_tokens=4, **options)
    whole = model.generate(PROMPTS, max_tokens=7, **options)
    assert np.hstack([first.tokens, second.tokens]).tolist() == whole.tokens


def test_a_later_stage_sees_every_token_so_far_and_no_second_bos(model):
    first = model.generate(["The river", "A"], max_tokens=3, stop=())
    second = model.generate(" and", cache=first.cache, max_tokens=2, stop=())
    encode = model.tokenizer.encode
    so_far = [
        encode(text) + row + encode(" and", bos=False)
        for text, row in zip(["The river", "A"], first.tokens, strict=True)
    ]
    expected = model.generate(so_far, max_tokens=2, stop=())
    assert (second.tokens, second.cache.lengths) == (expected.tokens, expected.cache.lengths)
    assert relative_error(second.cache["values"], expected.cache["values"]) < 1e-5


def test_a_row_ends_at_a_stop_token_while_others_go_on(model):
    options = {"max_tokens": 7, "temperature": 1.0}
    free = model.generate(PROMPTS, stop=(), **options).tokens
    assert free[0][2] not in free[0][:2] + free[1]
    stopped = model.generate(PROMPTS, stop=[free[0][2]], **options)
    assert stopped.tokens == [free[0][:3], free[1]]
    assert stopped.cache.lengths == (9 + 3, 5 + 7)


def test_seeds_repeat_and_rows_are_independent_unless_asked(model):
    def sample(seed):
        return model.generate([PROMPTS[0]] * 2, max_tokens=7, temperature=1.0, seed=seed, stop=()).tokens

    assert sample(0) == sample(0) != sample(1)
    assert sample(0)[0] != sample(0)[1]
    assert sample([5, 5])[0] == sample([5, 5])[1]


def test_samples_follow_the_tempered_softmax(model):
    draws, temperature = 2000, 0.3
    tokens = np.ravel(
        model.generate([PROMPTS[1]] * draws, max_tokens=1, temperature=temperature, stop=()).tokens
    )
    expected = draws * special.softmax(np.asarray(model.run(PROMPTS).logits, np.float64)[1, 4] / temperature)
    common, counts = expected > 10, np.bincount(tokens, minlength=VOCAB)
    assert common.sum() > 5
    pooled = ([*values[common], values[~common].sum()] for values in (counts, expected))
    assert stats.chisquare(*pooled).pvalue > 1e-3


def test_non_finite_logits_are_an_error_and_never_a_token(model):
    with pytest.raises(JaxfillError, match="not finite"):
        model.generate(PROMPTS, max_tokens=7, edits=edits.shift(np.full(32, 3e38), layers=[1], strength=10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 250}, "context of 256"),
        ({"max_tokens": 0}, "at least 1"),
        ({"cache": {}}, "takes a cache"),
        ({"seed": [1]}, "list of 2"),
        ({"stop": ["."]}, "whole numbers"),
    ],
)
def test_bad_settings_are_refused(model, options, message):
    with pytest.raises(JaxfillError, match=message):
        model.generate(PROMPTS, **options)


def test_a_batch_decodes_in_bfloat16_under_latent_attention(tiny_model):
    rounded = tiny_model("deepseek_v3", dtype="bfloat16").generate(PROMPTS * 2, max_tokens=1, stop=())
    texts = [np.append(prompt, new) for prompt, new in zip(PROMPTS * 2, rounded.tokens, strict=True)]
    exact = tiny_model("deepseek_v3").run(texts).cache.last_residual
    assert relative_error(rounded.cache.last_residual.astype(np.float32), exact) < 0.1
