"""What shapes a model's forward pass, in terms that belong to no one family."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    magnitude: float  # Multiplies cos and sin.
    truncate: bool


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context: int
    low_frequency_factor: float
    high_frequency_factor: float


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    dim: int  # How many leading entries of a head are rotated.
    interleaved: bool = False  # Pairs (2j, 2j + 1) rather than (j, j + dim / 2).
    scaling: YarnScaling | Llama3Scaling | LinearScaling | None = None


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention. A query or key head is `head_dim - rope.dim` entries, then the rotated ones."""

    query_rank: int | None
    rank: int
    value_dim: int
    norm_eps: float


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeConfig | None  # None means learned position embeddings.
    windows: tuple[int | None, ...]  # Per layer, how many keys a query sees; None for all.
    softcap: float | None = None
    head_norms: bool = False
    input_bias: bool = False
    output_bias: bool = False
    latent: LatentConfig | None = None


@dataclass(frozen=True)
class MlpConfig:
    width: int
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"]
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True)
class RouterConfig:
    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool
    scale: float = 1.0
    biased: bool = False  # A learned bias steers the choice of experts, not their weights.
    groups: int = 1
    kept_groups: int = 1
    group_top: int = 1  # A group scores the sum of this many of its best experts.


@dataclass(frozen=True)
class MoeConfig:
    layers: tuple[int, ...]
    router: RouterConfig
    width: int
    shared_width: int = 0


@dataclass(frozen=True)
class NormConfig:
    eps: float
    centered: bool = False  # LayerNorm, with a bias, rather than RMSNorm.
    unit_offset: bool = False  # The gain is stored less one.


@dataclass(frozen=True)
class ModelConfig:
    """Lens files store these fields by name to recognise their model, so a rename needs a migration."""

    vocab: int
    embed: int
    layers: int
    context: int
    tied: bool
    norm: NormConfig
    attention: AttentionConfig
    mlp: MlpConfig
    moe: MoeConfig | None = None
    parallel: bool = False  # Attention and the MLP both read the block's input.
    output_norms: bool = False  # Each branch is normalised again before it joins the stream.
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
