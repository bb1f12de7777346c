"""Small random checkpoints of every family, in the published layouts, written without torch."""

import functools
import json
import zlib

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.checkpoint import describe
from jaxfill.checkpoints.tensors import Tensors
from jaxfill.text.corpus import load_corpus

VOCAB = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_TOKENS = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1}
_DENSE = _TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 1000.0,
    "rms_norm_eps": 1e-3,  # Large, so that using the wrong eps shows.
}
_YARN = {
    "type": "yarn",
    "factor": 16,
    "original_max_position_embeddings": 16,
    "beta_fast": 2,
    "beta_slow": 0.25,
}
_LATENT = _DENSE | {
    "num_key_value_heads": 4,
    "intermediate_size": 64,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_V2 = _LATENT | {"model_type": "deepseek_v2", "n_shared_experts": 2, "norm_topk_prob": False}
_V3 = _LATENT | {"model_type": "deepseek_v3", "norm_topk_prob": True, "routed_scaling_factor": 2.5}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

CONFIGS = {
    "llama": _DENSE | {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": _DENSE
    | {"model_type": "llama", "rope_scaling": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "qwen2": _DENSE
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    "qwen3": _DENSE | {"model_type": "qwen3", "head_dim": 16, "rope_scaling": _YARN},
    "gemma2": _DENSE
    | {
        "model_type": "gemma2",
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": _TOKENS | {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 4, "n_positions": 256},
    "gpt_neox": {
        key: _DENSE[key] for key in _DENSE if key not in ("rope_theta", "rms_norm_eps", "num_key_value_heads")
    }
    | {"model_type": "gpt_neox", "rotary_emb_base": 1000, "rotary_pct": 0.5},
    "qwen3_moe": _DENSE
    | {
        "model_type": "qwen3_moe",
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "deepseek_v2_lite": _V2
    | {
        "q_lora_rank": None,
        "topk_method": "greedy",
        "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v2": _V2
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 3.0},
    "deepseek_v3": _V3 | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 2},
    "moonlight": _V3 | {"q_lora_rank": None, "rope_scaling": None, "n_shared_experts": 2},
    "kimi_k2": _V3
    | {
        "model_type": "kimi_k2",
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_scaling": _LATENT["rope_scaling"] | {"beta_fast": 1, "beta_slow": 1},
    },
}
CONFIGS["gpt_neox_sequential"] = CONFIGS["gpt_neox"] | {"use_parallel_residual": False}


class _RandomTensors(Tensors):
    """Fills whatever the decoder asks for. transformers checks the names independently when it loads them."""

    def __init__(self, config, weight_map, quantization, seed):
        super().__init__(quantization)
        self.config, self.weight_map, self.seed, self.stored = config, weight_map, seed, {}

    def array(self, name, shape, dtypes=None):
        if ".experts." in name:
            for expert in range(shape[0]):
                self._fill(name.replace(".experts.", f".experts.{expert}."), shape[1:])
        else:
            self._fill(name, shape)

    def _fill(self, name, shape):
        stored = self.weight_map.stored_names(name)[name == "lm_head.weight"]
        noise = np.random.default_rng([self.seed, zlib.crc32(stored.encode())]).standard_normal(
            self.weight_map.view(name, shape, self.config).stored_shape, np.float32
        )
        if len(shape) == 2:
            self.stored[stored] = noise * (0.15 if "embed" in name else shape[1] ** -0.5)
        else:
            is_gain = name.endswith("norm.weight") and not self.config.norm.unit_offset
            self.stored[stored] = 0.3 * noise + is_gain


def write_checkpoint(folder, config, *, seed=0, change=None):
    """`change` may edit the dict of stored tensors in place before it is saved."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    described = describe(folder / "config.json")
    tensors = _RandomTensors(*described, seed)
    assemble(described[0], tensors)
    if change:
        change(tensors.stored)
    save_file(tensors.stored, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": True,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@functools.cache
def _tokenizer_json():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        load_corpus(limit=20), VOCAB, special_tokens=["<s>", "</s>"], show_progress=False
    )
    return tokenizer.to_str()


def random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(2, VOCAB, shape)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
