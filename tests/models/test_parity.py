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


def assert_same_forward_pass(model, reference, ids, attention_tolerance=lambda layer: 1e-4):
    expected, residuals = oracle.run(reference, ids, output_attentions=True)
    out = model.run(ids, residuals=True, attention=True)
    assert relative_error(out.logits, expected.logits) < 1e-4
    for layer in range(model.config.layers):
        assert relative_error(np.asarray(out.residuals)[layer], residuals[layer]) < 1e-4
        error = relative_error(np.asarray(out.attention)[layer], expected.attentions[layer])
        assert error < attention_tolerance(layer)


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


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "deepseek_v2_lite", "deepseek_v2", "deepseek_v3", "moonlight", "kimi_k2"]
)
def test_chosen_experts_and_their_weights_match_transformers(family, tiny_folder, tiny_model):
    reference, ids, routed = oracle.load(tiny_folder(family)), random_ids(2, 23), {}
    for layer, block in enumerate(oracle.blocks(reference)):
        if hasattr(block.mlp, "experts"):
            block.mlp.experts.register_forward_pre_hook(
                lambda _, args, layer=layer: routed.update({layer: args[1:]})
            )
    oracle.run(reference, ids)
    out = tiny_model(family).run(ids, experts=True, logits=False, cache=False)
    assert len(routed) >= 2
    for layer, (chosen, weights) in enumerate(
        zip(np.asarray(out.experts), np.asarray(out.expert_weights), strict=True)
    ):
        if layer not in routed:
            assert (chosen == -1).all()
            continue
        expected_chosen, expected_weights = (np.reshape(part.numpy(), chosen.shape) for part in routed[layer])
        np.testing.assert_array_equal(np.sort(chosen), np.sort(expected_chosen))
        by_expert = np.take_along_axis(weights, chosen.argsort(), -1)
        assert (
            relative_error(by_expert, np.take_along_axis(expected_weights, expected_chosen.argsort(), -1))
            < 1e-4
        )


def test_branch_outputs_embeddings_and_cached_keys_match_transformers(tiny_folder, tiny_model):
    reference, ids, seen = oracle.load(tiny_folder("gemma2")), random_ids(2, 23), {}
    block = oracle.blocks(reference)[2]
    block.post_attention_layernorm.register_forward_hook(lambda *args: seen.update(attention=args[2]))
    block.post_feedforward_layernorm.register_forward_hook(lambda *args: seen.update(mlp=args[2]))
    expected, _ = oracle.run(reference, ids, output_hidden_states=True, use_cache=True)
    out = tiny_model("gemma2").run(ids, layers=[2], embeddings=True, attention_outputs=True, mlp_outputs=True)
    assert relative_error(out.embeddings, expected.hidden_states[0]) < 1e-5
    assert relative_error(out.attention_outputs[0], seen["attention"]) < 1e-4
    assert relative_error(out.mlp_outputs[0], seen["mlp"]) < 1e-4
    cached = expected.past_key_values.layers[1]
    assert relative_error(out.cache["keys"][1], cached.keys.transpose(1, 2)) < 1e-4
    assert relative_error(out.cache["values"][1], cached.values.transpose(1, 2)) < 1e-4


@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_weights_match_transformers(name):
    model, reference = jaxfill.load(name), oracle.load(hub.model_folder(name))
    ids = model.encode(
        "The river froze early that year, and by December the children were skating to school."
    )
    if "pythia" not in name:
        return assert_same_forward_pass(model, reference, ids)
    # Pythia's late attention scores are so large that float32 fixes the patterns only to about 1e-3:
    # transformers differs that much from itself in float64. There, its own error is the yardstick.
    single, double = (
        oracle.run(each, ids, output_attentions=True)[0].attentions
        for each in (reference, oracle.load(hub.model_folder(name)).double())
    )
    return assert_same_forward_pass(
        model, reference, ids, lambda layer: max(1e-4, 3 * relative_error(single[layer], double[layer]))
    )
