"""Assembling the decoder's modules from a config and a source of tensors."""

from typing import Any

import numpy as np

from jaxfill.checkpoints.tensors import Tensors
from jaxfill.models.attention import Attention, GroupedQueryAttention, LatentAttention
from jaxfill.models.block import Block
from jaxfill.models.config import LatentConfig, ModelConfig, MoeConfig, NormConfig
from jaxfill.models.host import HostModel
from jaxfill.models.layers import Embedding, Linear, Norm, Unembedding
from jaxfill.models.mlp import Mlp
from jaxfill.models.moe import Experts, Moe, Router

_UNLIMITED = np.iinfo(np.int32).max


def assemble(config: ModelConfig, tensors: Tensors) -> HostModel:
    parts, shape = _Parts(config, tensors), (config.vocab, config.embed)
    table = Linear(tensors.array("embed_tokens.weight", shape), split="out")
    learned = config.attention.rope is None
    positions = tensors.array("embed_positions.weight", (config.context, config.embed)) if learned else None
    head = table if config.tied else Linear(tensors.array("lm_head.weight", shape), split="out")
    return HostModel(
        config,
        Embedding(table, positions, config.embedding_scale),
        tuple(parts.block(layer) for layer in range(config.layers)),
        Unembedding(parts.norm("norm"), head, config.logit_softcap),
    )


class _Parts:
    def __init__(self, config: ModelConfig, tensors: Tensors) -> None:
        self.config, self.tensors = config, tensors

    def block(self, layer: int) -> Block:
        config, at = self.config, f"layers.{layer}"
        routed = config.moe if config.moe and layer in config.moe.layers else None
        return Block(
            attention_norm=self.norm(f"{at}.input_layernorm"),
            attention=self.attention(f"{at}.self_attn", config.attention.windows[layer]),
            attention_output_norm=self.norm(f"{at}.attention_output_layernorm")
            if config.output_norms
            else None,
            mlp_norm=self.norm(f"{at}.post_attention_layernorm"),
            mlp=self.moe(f"{at}.mlp", routed) if routed else self.mlp(f"{at}.mlp", config.mlp.width),
            mlp_output_norm=self.norm(f"{at}.mlp_output_layernorm") if config.output_norms else None,
            parallel=config.parallel,
        )

    def norm(self, name: str, width: int | None = None, config: NormConfig | None = None) -> Norm:
        shape, config = (width or self.config.embed,), config or self.config.norm
        weight = self.tensors.array(f"{name}.weight", shape)
        return Norm(weight, self.tensors.array(f"{name}.bias", shape) if config.centered else None, config)

    def linear(self, name: str, rows: int, columns: int, split: Any, bias: bool = False) -> Linear:
        weight = self.tensors.matrix(name, (rows, columns))
        return Linear(weight, self.tensors.array(f"{name}.bias", (rows,)) if bias else None, split)

    def attention(self, at: str, window: int | None) -> Attention:
        config, embed = self.config.attention, self.config.embed
        value_dim = config.latent.value_dim if config.latent else config.head_dim
        shared: dict[str, Any] = {
            "output": self.linear(f"{at}.o_proj", embed, config.heads * value_dim, "in", config.output_bias),
            "window": np.array(window or _UNLIMITED, np.int32),
            "config": config,
        }
        if config.latent:
            return self.latent_attention(at, config.latent, shared)

        def projection(name: str, heads: int) -> Linear:
            return self.linear(f"{at}.{name}", heads * config.head_dim, embed, "out", config.input_bias)

        return GroupedQueryAttention(
            **shared,
            query=projection("q_proj", config.heads),
            key=projection("k_proj", config.kv_heads),
            value=projection("v_proj", config.kv_heads),
            query_norm=self.norm(f"{at}.q_norm", config.head_dim) if config.head_norms else None,
            key_norm=self.norm(f"{at}.k_norm", config.head_dim) if config.head_norms else None,
        )

    def latent_attention(self, at: str, latent: LatentConfig, shared: dict[str, Any]) -> LatentAttention:
        config, embed, rank = self.config.attention, self.config.embed, latent.query_rank
        assert config.rope is not None
        inner_norm = NormConfig(latent.norm_eps)
        key_and_value = config.head_dim - config.rope.dim + latent.value_dim
        return LatentAttention(
            **shared,
            query_down=self.linear(f"{at}.q_a_proj", rank, embed, None) if rank else None,
            query_norm=self.norm(f"{at}.q_a_layernorm", rank, inner_norm) if rank else None,
            query=self.linear(
                f"{at}.{'q_b' if rank else 'q'}_proj", config.heads * config.head_dim, rank or embed, "out"
            ),
            latent_down=self.linear(f"{at}.kv_a_proj_with_mqa", latent.rank + config.rope.dim, embed, None),
            latent_norm=self.norm(f"{at}.kv_a_layernorm", latent.rank, inner_norm),
            latent_up=self.linear(f"{at}.kv_b_proj", config.heads * key_and_value, latent.rank, "out"),
        )

    def mlp(self, at: str, width: int) -> Mlp:
        config, embed = self.config.mlp, self.config.embed
        names = ("gate_proj", "up_proj") if config.gated else ("up_proj",)
        inputs = tuple(self.linear(f"{at}.{name}", width, embed, "out", config.bias) for name in names)
        return Mlp(inputs, self.linear(f"{at}.down_proj", embed, width, "in", config.bias), config.activation)

    def moe(self, at: str, config: MoeConfig) -> Moe:
        count, embed, tensors = config.router.experts, self.config.embed, self.tensors
        weight = tensors.array(f"{at}.gate.weight", (count, embed))
        bias = tensors.array(f"{at}.gate.e_score_correction_bias", (count,)) if config.router.biased else None
        experts = Experts(
            gate=tensors.matrix(f"{at}.experts.gate_proj", (count, config.width, embed)),
            up=tensors.matrix(f"{at}.experts.up_proj", (count, config.width, embed)),
            down=tensors.matrix(f"{at}.experts.down_proj", (count, embed, config.width)),
            slots=np.arange(count, dtype=np.int32),  # type: ignore[arg-type]
            activation=self.config.mlp.activation,
        )
        shared = self.mlp(f"{at}.shared_experts", config.shared_width) if config.shared_width else None
        return Moe(Router(weight, bias, config.router), experts, shared)
