"""Where each family stores the decoder's tensors.

The decoder's own names are Llama's without the `model.` prefix, such as `layers.3.self_attn.q_proj.weight`,
and its matrices are `[out, in]`. Converted checkpoints use them as they are.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxfill.models.config import ModelConfig
from jaxfill.models.host import Deferred


@dataclass(frozen=True)
class View:
    """How to get a tensor out of a stored one of another shape, without reading it."""

    stored_shape: tuple[int, ...]
    extract: Callable[[np.ndarray], Any] | None = None

    def of(self, stored: Any, shape: tuple[int, ...]) -> Any:
        """From a bucket, a tensor that must be rearranged is fetched whole. Only small families have any."""
        if (extract := self.extract) is None:
            return stored
        if isinstance(stored, np.ndarray):
            return extract(stored)
        return Deferred(shape, stored.dtype, lambda index: extract(stored[()])[index])


def _as_stored(name: str, shape: tuple[int, ...], config: ModelConfig) -> View:
    return View(shape)


@dataclass(frozen=True)
class WeightMap:
    prefixes: tuple[str, ...] = ("",)  # Any of them may stand before a stored name.
    renames: dict[str, str] = field(default_factory=dict)  # Patterns in our names, applied in order.
    view: Callable[[str, tuple[int, ...], ModelConfig], View] = _as_stored

    def stored_names(self, name: str) -> list[str]:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return [prefix + name for prefix in self.prefixes]


def _qkv_part(name: str) -> int | None:
    match = re.search(r"\.([qkv])_proj\.", name)
    return "qkv".index(match[1]) if match else None


def _gpt2_view(name: str, shape: tuple[int, ...], config: ModelConfig) -> View:
    """Projections are stored `[in, out]`, with queries, keys and values side by side."""
    if (part := _qkv_part(name)) is not None:
        return View((*shape[1:], 3 * shape[0]), lambda array: np.split(array.T, 3)[part])
    return View(shape[::-1], np.transpose) if "_proj." in name else _as_stored(name, shape, config)


def _gpt_neox_view(name: str, shape: tuple[int, ...], config: ModelConfig) -> View:
    """Each head stores its query, key and value rows together."""
    if (part := _qkv_part(name)) is None:
        return _as_stored(name, shape, config)

    def extract(array: np.ndarray) -> Deferred:
        heads = array.reshape(config.attention.heads, 3, -1, *shape[1:])[:, part]
        return Deferred(shape, array.dtype, lambda index: heads.reshape(shape)[index])

    return View((3 * shape[0], *shape[1:]), extract)


CONVERTED = WeightMap()
_LLAMA_PREFIXES = ("model.", "", "language_model.model.", "language_model.", "model.language_model.")
LLAMA = WeightMap(_LLAMA_PREFIXES)
GEMMA = WeightMap(
    _LLAMA_PREFIXES,
    # In Gemma, post_attention_layernorm follows attention instead of preceding the MLP.
    {
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "attention_output_layernorm": "post_attention_layernorm",
        "mlp_output_layernorm": "post_feedforward_layernorm",
    },
)
GPT2 = WeightMap(
    ("transformer.", ""),
    {
        "^embed_tokens": "wte",
        "^embed_positions": "wpe",
        "^norm": "ln_f",
        "^layers": "h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        r"self_attn\.[qkv]_proj": "attn.c_attn",
        r"self_attn\.o_proj": "attn.c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    },
    _gpt2_view,
)
GPT_NEOX = WeightMap(
    ("gpt_neox.", ""),
    {
        "^embed_tokens": "embed_in",
        "^lm_head": "embed_out",
        "^norm": "final_layer_norm",
        r"self_attn\.[qkv]_proj": "attention.query_key_value",
        r"self_attn\.o_proj": "attention.dense",
        "up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    },
    _gpt_neox_view,
)

_NOT_WEIGHTS = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$"  # Causal masks.
    r"|rotary_emb\.inv_freq$|\.weight_shape$"
    r"|(^|\.)(vision_tower|mm_projector)\."
)


def extra_layer(name: str, config: ModelConfig) -> int | None:
    """The layer of a stored tensor that lies past the config's last."""
    layer = re.search(r"(?:^|model\.)layers\.(\d+)\.", name)
    return int(layer[1]) if layer and int(layer[1]) >= config.layers else None


def is_unused(name: str, config: ModelConfig) -> bool:
    """Whether a stored tensor is known to play no part in the text model's forward pass."""
    # DeepSeek appends a block that predicts a second token.
    predicts_ahead = config.attention.latent is not None and extra_layer(name, config) is not None
    return predicts_ahead or _NOT_WEIGHTS.search(name) is not None
