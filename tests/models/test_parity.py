"""The forward pass against transformers."""

import numpy as np
import pytest

import jaxfill
from jaxfill import hub
from tests import oracle
from tests.tiny import CONFIGS, random_ids, relative_error

REAL_MODELS = [
    "openai-community/gpt2",
    "EleutherAI/pythia-70m-deduped",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def assert_same_forward_pass(model, reference, ids):
    expected, residuals = oracle.run(reference, ids, output_attentions=True)
    out = model.run(ids, residuals=True, attention=True)
    assert relative_error(out.logits, expected.logits) < 1e-4
    for layer in range(model.config.layers):
        assert relative_error(out.residuals[layer], residuals[layer]) < 1e-4
        assert relative_error(out.attention[layer], expected.attentions[layer]) < 1e-4
    assert relative_error(model.unembed(out.residuals[-1]), expected.logits) < 1e-4


@pytest.mark.parametrize("family", CONFIGS)
def test_published_and_resaved_checkpoints_match_transformers(family, tiny_folder, tiny_model, tmp_path):
    reference = oracle.load(tiny_folder(family))
    ids = random_ids(2, 23)  # Longer than every sliding window.
    assert_same_forward_pass(tiny_model(family), reference, ids)
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_forward_pass(jaxfill.load(tmp_path), reference, ids)


@pytest.mark.parametrize("family", CONFIGS)
def test_cached_decoding_matches_transformers(family, tiny_folder, tiny_model):
    ids = random_ids(2, 23)
    generation = tiny_model(family).generate(ids, max_tokens=6, stop=())
    expected, _ = oracle.run(oracle.load(tiny_folder(family)), np.hstack([ids, generation.tokens]))
    assert generation.tokens == expected.logits[:, 22:-1].argmax(-1).tolist()
    logits = tiny_model(family).unembed(generation.cache.last_residual)
    assert relative_error(logits, expected.logits[:, -1]) < 1e-4


@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_weights_match_transformers(name):
    model = jaxfill.load(name)
    ids = model.encode(
        "The river froze early that year, and by December the children were skating to school."
    )
    assert_same_forward_pass(model, oracle.load(hub.model_folder(name)), ids)
