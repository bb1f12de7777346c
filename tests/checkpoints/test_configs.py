"""What a `config.json` means, and which are refused."""

import json
import math

import numpy as np
import pytest

from jaxfill.checkpoints.checkpoint import describe
from jaxfill.errors import JaxfillError
from jaxfill.models.rope import frequencies
from tests.packing import fp8_config, int4_config
from tests.tiny import CONFIGS

# The softmax scale, and the pairs between which YaRN's ramp rises, worked out from the published formulas.
LATENT_MODELS = {
    "DeepSeek-V2-Lite": (0.1147214, (10, 23)),
    "DeepSeek-V2": (0.1147214, (10, 23)),
    "Moonlight-16B-A3B": (0.0721688, None),
    "DeepSeek-V3": (0.1352338, (10, 23)),
    "DeepSeek-R1": (0.1352338, (10, 23)),
    "Kimi-K2-Instruct": (0.1308608, (19, 20)),
    "Kimi-K2-Thinking": (0.1446796, (19, 20)),
    "Kimi-K2.5": (0.1446796, (8, 20)),
}
YARN = CONFIGS["qwen3"]["rope_scaling"]


@pytest.fixture
def described(tmp_path):
    def read(settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return describe(tmp_path / "config.json")

    return read


@pytest.mark.parametrize("name", LATENT_MODELS)
def test_published_latent_models_get_their_scale_and_ramp(name, reference_data):
    attention = describe(reference_data / "configs" / f"{name}.json")[0].attention
    (scale, ramp), rope, pair = LATENT_MODELS[name], attention.rope, np.arange(32)
    expected = rope.theta ** (-pair / 32)
    if ramp:
        slowed = np.clip((pair - ramp[0]) / (ramp[1] - ramp[0]), 0, 1)
        expected *= 1 - slowed + slowed / rope.scaling.factor
        assert rope.scaling.magnitude == 1
    assert math.isclose(attention.scale, scale, abs_tol=1e-7)
    assert rope.interleaved
    np.testing.assert_allclose(frequencies(rope), expected, rtol=1e-12)


def test_published_configs_have_no_unknown_keys_and_the_right_packing(reference_data, caplog):
    packing = {path.stem: describe(path)[2] for path in (reference_data / "configs").glob("*.json")}
    assert not caplog.records
    assert {name: each.int4_group for name, each in packing.items() if each.int4_group} == {
        "Kimi-K2-Thinking": 32,
        "Kimi-K2.5": 32,
    }
    assert {name for name, each in packing.items() if each.fp8_block == (128, 128)} == {
        "DeepSeek-V3",
        "DeepSeek-R1",
        "Kimi-K2-Instruct",
    }


def test_both_spellings_of_a_config_mean_the_same(reference_data, described, caplog):
    transformers = pytest.importorskip("transformers")
    published = [json.loads(path.read_text()) for path in (reference_data / "configs").glob("*.json")]
    for settings in (*CONFIGS.values(), *published):
        expected, text = described(settings)[0], json.loads(json.dumps(settings.get("text_config", settings)))
        kind = text.pop("model_type").replace("kimi_k2", "deepseek_v3")
        resaved = json.loads(transformers.AutoConfig.for_model(kind, **text).to_json_string())
        assert "rope_theta" not in resaved
        assert described(resaved)[0] == expected
    assert not [record for record in caplog.records if record.name.startswith("jaxfill")]


def test_an_unknown_key_is_warned_of(described, caplog):
    described(CONFIGS["llama"] | {"residual_multiplier": 0.2})
    assert "residual_multiplier" in caplog.text


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"model_type": "mamba"}, "model_type 'mamba'"),
        ("llama", {"rope_theta": None}, "no rope_theta"),
        ("llama", {"rope_theta": None, "rope_parameters": {"rope_type": "default"}}, "no rope_theta"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta cannot be 0"),
        ("gpt_neox", {"rotary_emb_base": None}, "no rope_theta"),
        ("gpt_neox", {"rotary_pct": 0.4}, "cannot pair up 3"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor cannot be 0"),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3", {"original_max_position_embeddings": 64}, "original_max_position_embeddings = 64"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_size": "32"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ("qwen3", {"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("kimi_k2", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("kimi_k2", {"scoring_func": "softmax"}, "scoring_func"),
        ("kimi_k2", {"topk_method": "greedy"}, "topk_method"),
        ("kimi_k2", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("kimi_k2", {"n_group": 3}, "cannot choose"),
        ("kimi_k2", {"n_group": 16, "topk_group": 8}, "cannot choose"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(family, change, named, described):
    with pytest.raises(JaxfillError, match=named):
        described(CONFIGS[family] | change)


def int4_with(**changes):
    settings = int4_config()
    settings["config_groups"]["group_0"]["weights"] |= changes
    return settings


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        (int4_config() | {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        (int4_with(symmetric=False), "symmetric"),
        (int4_with(actorder="group"), "actorder"),
        (int4_with(num_bits=8), "num_bits"),
        (int4_with(strategy="channel"), "strategy"),
        (int4_with(group_size=12), "multiple of 8"),
        (fp8_config() | {"fmt": "e5m2"}, "fmt"),
        (fp8_config() | {"weight_block_size": None}, "weight_block_size"),
    ],
)
def test_other_quantization_schemes_are_refused_by_name(quantization, named, described):
    with pytest.raises(JaxfillError, match=named):
        described(CONFIGS["kimi_k2"] | {"quantization_config": quantization})
