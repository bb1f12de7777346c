"""Each family's `config.json` as the one decoder's config. transformers' classes are the specification."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxfill.checkpoints import weight_maps
from jaxfill.checkpoints.settings import Settings
from jaxfill.checkpoints.weight_maps import WeightMap
from jaxfill.errors import JaxfillError
from jaxfill.models.config import (
    AttentionConfig,
    LatentConfig,
    LinearScaling,
    Llama3Scaling,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    NormConfig,
    RopeConfig,
    RouterConfig,
    YarnScaling,
)

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}


def _llama(settings: Settings, head_dim: int | None = None, tied: bool = False) -> ModelConfig:
    embed, heads, layers = map(settings.size, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    head_dim = settings.size("head_dim", head_dim or embed // heads)
    bias = settings.flag("attention_bias", False)
    return ModelConfig(
        vocab=settings.size("vocab_size"),
        embed=embed,
        layers=layers,
        context=_context(settings),
        tied=settings.flag("tie_word_embeddings", tied),
        norm=NormConfig(settings.number("rms_norm_eps", 1e-6)),
        attention=AttentionConfig(
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=_rope(settings, head_dim),
            windows=(None,) * layers,
            input_bias=bias,
            output_bias=bias,
        ),
        mlp=MlpConfig(
            settings.size("intermediate_size"),
            settings.choice("hidden_act", _ACTIVATIONS, "silu"),
            bias=settings.flag("mlp_bias", False),
        ),
    )


def _with_attention(config: ModelConfig, **changes: Any) -> ModelConfig:
    return replace(config, attention=replace(config.attention, **changes))


def _qwen(settings: Settings, head_dim: int | None, first_local: int) -> ModelConfig:
    config = _llama(settings, head_dim)
    window = _window(settings) if settings.flag("use_sliding_window", False) else None
    return _with_attention(
        config, windows=_windows(settings, config, window, lambda layer: layer >= first_local)
    )


def _qwen2(settings: Settings) -> ModelConfig:
    config = _qwen(settings, None, settings.count("max_window_layers", 28))
    return _with_attention(config, input_bias=True, output_bias=False)


def _qwen3(settings: Settings) -> ModelConfig:
    return _with_attention(_qwen(settings, 128, settings.count("max_window_layers", 28)), head_norms=True)


def _qwen3_moe(settings: Settings) -> ModelConfig:
    config = _with_attention(_qwen(settings, None, first_local=0), head_norms=True)
    dense, step = settings.get("mlp_only_layers", list, []), settings.size("decoder_sparse_step", 1)
    router = RouterConfig(
        experts=settings.size("num_local_experts" if "num_local_experts" in settings else "num_experts"),
        top_k=settings.size("num_experts_per_tok"),
        scoring="softmax",
        normalize=settings.flag("norm_topk_prob", False),
    )
    layers = tuple(layer for layer in range(config.layers) if layer not in dense and (layer + 1) % step == 0)
    return replace(config, moe=MoeConfig(layers, router, settings.size("moe_intermediate_size")))


def _gemma2(settings: Settings) -> ModelConfig:
    config = _llama(settings, head_dim=256, tied=True)
    return replace(
        _with_attention(
            config,
            scale=settings.positive("query_pre_attn_scalar", 256) ** -0.5,
            softcap=settings.nullable("attn_logit_softcapping", 50.0),
            windows=_windows(settings, config, _window(settings), lambda layer: layer % 2 == 0),
        ),
        norm=replace(config.norm, unit_offset=True),
        mlp=replace(
            config.mlp, activation=settings.choice("hidden_activation", _ACTIVATIONS, "gelu_pytorch_tanh")
        ),
        output_norms=True,
        embedding_scale=math.sqrt(config.embed),
        logit_softcap=settings.nullable("final_logit_softcapping", 30.0),
    )


def _deepseek(settings: Settings, version: int) -> ModelConfig:
    settings.only("attention_bias", False)
    settings.only("mlp_bias", False)
    settings.only("moe_layer_freq", 1)
    config, rope_dim = _llama(settings), settings.size("qk_rope_head_dim")
    head_dim = settings.size("qk_nope_head_dim") + rope_dim
    rope = replace(_rope(settings, rope_dim), interleaved=settings.flag("rope_interleave", True))
    scale = head_dim**-0.5
    if isinstance(rope.scaling, YarnScaling):
        scale *= _yarn_gain(rope.scaling.factor, _rope_settings(settings).number("mscale_all_dim", 0)) ** 2
    query_rank = settings.nullable("q_lora_rank", 1536)
    latent = LatentConfig(
        query_rank=None if query_rank is None else int(query_rank),
        rank=settings.size("kv_lora_rank"),
        value_dim=settings.size("v_head_dim"),
        norm_eps=1e-6,  # Whatever rms_norm_eps is, in transformers and in the models' own code.
    )
    heads, width = config.attention.heads, settings.size("moe_intermediate_size")
    moe = MoeConfig(
        layers=tuple(range(settings.count("first_k_dense_replace"), config.layers)),
        router=_deepseek_router(settings, version),
        width=width,
        shared_width=width * settings.count("n_shared_experts", 0),
    )
    config = _with_attention(config, kv_heads=heads, head_dim=head_dim, scale=scale, rope=rope, latent=latent)
    return replace(config, moe=moe)


def _deepseek_router(settings: Settings, version: int) -> RouterConfig:
    methods = ["greedy", "group_limited_greedy"] if version == 2 else ["noaux_tc"]
    method = settings.choice("topk_method", {name: name for name in methods}, methods[0])
    scoring: Any = "softmax" if version == 2 else "sigmoid"
    settings.only("scoring_func", scoring)
    if version == 2:
        settings.only("norm_topk_prob", False)  # Implementations disagree on what it means there.
    groups, kept = (1, 1) if method == "greedy" else map(settings.size, ("n_group", "topk_group"))
    return RouterConfig(
        experts=settings.size("n_routed_experts"),
        top_k=settings.size("num_experts_per_tok"),
        scoring=scoring,
        normalize=settings.flag("norm_topk_prob", version == 3),
        scale=settings.number("routed_scaling_factor", 1.0 if version == 2 else 2.5),
        biased=version == 3,
        groups=groups,
        kept_groups=kept,
        group_top=2 if version == 3 else 1,
    )


def _gpt2(settings: Settings) -> ModelConfig:
    settings.only("scale_attn_by_inverse_layer_idx", False)
    embed, heads, layers = map(settings.size, ("n_embd", "n_head", "n_layer"))
    head_dim = embed // heads
    scale = head_dim**-0.5 if settings.flag("scale_attn_weights", True) else 1.0
    activation = settings.choice("activation_function", _ACTIVATIONS, "gelu_new")
    return ModelConfig(
        vocab=settings.size("vocab_size"),
        embed=embed,
        layers=layers,
        context=settings.size("n_positions"),
        tied=settings.flag("tie_word_embeddings", True),
        norm=NormConfig(settings.number("layer_norm_epsilon", 1e-5), centered=True),
        attention=AttentionConfig(
            heads, heads, head_dim, scale, None, (None,) * layers, input_bias=True, output_bias=True
        ),
        mlp=MlpConfig(settings.size("n_inner", 4 * embed), activation, gated=False, bias=True),
    )


def _gpt_neox(settings: Settings) -> ModelConfig:
    config, bias = _llama(settings), settings.flag("attention_bias", True)
    share = _rope_settings(settings).number("partial_rotary_factor", settings.number("rotary_pct", 0.25))
    rope = _rope(settings, config.attention.head_dim, share)
    return replace(
        _with_attention(config, rope=rope, input_bias=bias, output_bias=bias),
        norm=NormConfig(settings.number("layer_norm_eps", 1e-5), centered=True),
        mlp=MlpConfig(
            config.mlp.width, settings.choice("hidden_act", _ACTIVATIONS, "gelu"), gated=False, bias=True
        ),
        parallel=settings.flag("use_parallel_residual", True),
    )


def _window(settings: Settings) -> int | None:
    window = settings.nullable("sliding_window", 4096)
    return None if window is None else int(window)


def _windows(
    settings: Settings, config: ModelConfig, window: int | None, is_local: Callable[[int], bool]
) -> tuple[int | None, ...]:
    usual = ["sliding_attention" if is_local(layer) else "full_attention" for layer in range(config.layers)]
    kinds = settings.get("layer_types", list, usual)
    if len(kinds) != config.layers or any(
        kind not in ("sliding_attention", "full_attention") for kind in kinds
    ):
        raise settings.unsupported("layer_types")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _rope_settings(settings: Settings) -> Settings:
    """Published configs and those that transformers 5 writes spell this differently."""
    published = settings.get("rope_scaling", dict, {})
    return settings.section("rope_scaling" if published else "rope_parameters")


def _context(settings: Settings) -> int:
    context, scaling = settings.size("max_position_embeddings", 2048), _rope(settings, 2).scaling
    # Qwen's recipe for long context adds YaRN and leaves max_position_embeddings as it was.
    return (
        max(context, int(scaling.original_context * scaling.factor))
        if isinstance(scaling, YarnScaling)
        else context
    )


def _rope(settings: Settings, head_dim: int, share: float = 1.0) -> RopeConfig:
    rope = _rope_settings(settings)
    outer_name = "rotary_emb_base" if "rotary_emb_base" in settings else "rope_theta"
    theta = rope.positive("rope_theta", settings.number(outer_name, 0) or None)
    if settings.get("model_type", str) != "gpt_neox":
        settings.only("partial_rotary_factor", 1)
        rope.only("partial_rotary_factor", 1)
    rope.number("partial_rotary_factor", share)
    readers = {"default": lambda _: None, "linear": _linear, "llama3": _llama3, "yarn": _yarn}
    scaling = rope.choice("rope_type", readers, rope.get("type", str, "default"))(rope)
    if isinstance(scaling, YarnScaling | Llama3Scaling):  # transformers would prefer this outer value.
        settings.only("original_max_position_embeddings", scaling.original_context)
    for name in rope.unread():
        raise rope.unsupported(name)
    return RopeConfig(theta, int(head_dim * share), scaling=scaling)


def _linear(rope: Settings) -> LinearScaling:
    return LinearScaling(rope.positive("factor"))


def _llama3(rope: Settings) -> Llama3Scaling:
    factors = map(rope.number, ("low_freq_factor", "high_freq_factor"))
    return Llama3Scaling(rope.positive("factor"), rope.size("original_max_position_embeddings"), *factors)


def _yarn(rope: Settings) -> YarnScaling:
    factor, rotated, everywhere = (
        rope.positive("factor"),
        rope.number("mscale", 0),
        rope.number("mscale_all_dim", 0),
    )
    usual = (
        _yarn_gain(factor, rotated) / _yarn_gain(factor, everywhere)
        if rotated and everywhere
        else _yarn_gain(factor, 1)
    )
    return YarnScaling(
        factor=factor,
        original_context=rope.size("original_max_position_embeddings"),
        beta_fast=rope.number("beta_fast", 0) or 32.0,
        beta_slow=rope.number("beta_slow", 0) or 1.0,
        magnitude=rope.number("attention_factor", usual),
        truncate=rope.flag("truncate", True),
    )


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclass(frozen=True)
class Family:
    config: Callable[[Settings], ModelConfig]
    weights: WeightMap = weight_maps.LLAMA


FAMILIES = {
    "llama": Family(_llama),
    "qwen2": Family(_qwen2),
    "qwen3": Family(_qwen3),
    "qwen3_moe": Family(_qwen3_moe),
    "gemma2": Family(_gemma2, weight_maps.GEMMA),
    "gpt2": Family(_gpt2, weight_maps.GPT2),
    "gpt_neox": Family(_gpt_neox, weight_maps.GPT_NEOX),
    "deepseek_v2": Family(lambda settings: _deepseek(settings, 2)),
    "deepseek_v3": Family(lambda settings: _deepseek(settings, 3)),
    "kimi_k2": Family(lambda settings: _deepseek(settings, 3)),
}
_MULTIMODAL = ("kimi_k25",)  # Only the text model inside is loaded.


def text_settings(settings: Settings) -> Settings:
    return settings.section("text_config") if settings.get("model_type", str) in _MULTIMODAL else settings


def read_config(settings: Settings) -> tuple[ModelConfig, WeightMap]:
    settings = text_settings(settings)
    family = settings.choice("model_type", FAMILIES)
    for name in (
        "add_cross_attention",
        "use_bidirectional_attention",
        "is_encoder_decoder",
        "rope_interleaved",
    ):
        settings.only(name, False)
    settings.only("is_causal", True)
    settings.only("pruned_heads", {})
    config = family.config(settings)
    _check_sizes(config, settings)
    settings.warn_of_unknown_keys()
    return config, family.weights


def _check_sizes(config: ModelConfig, settings: Settings) -> None:
    attention, router = config.attention, config.moe and config.moe.router
    if attention.heads % attention.kv_heads:
        raise JaxfillError(
            f"{settings.origin}: {attention.heads} heads cannot share {attention.kv_heads} key heads."
        )
    if attention.rope and attention.rope.dim % 2:
        raise JaxfillError(f"{settings.origin}: RoPE cannot pair up {attention.rope.dim} entries of a head.")
    if router and (
        router.experts % router.groups
        or router.group_top > router.experts // router.groups
        or router.top_k > router.experts // router.groups * min(router.kept_groups, router.groups)
    ):
        raise JaxfillError(
            f"{settings.origin}: cannot choose {router.top_k} of {router.experts} experts "
            f"from {router.kept_groups} of {router.groups} equal groups."
        )
