"""The small modules that every block is made of.

Modules are immutable `flax.struct` pytrees, so they pass through any JAX transformation as they are.
Axis names: `batch`, `seq` (new positions), `key` (positions attended to), `embed`, `head`, `dim`.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxfill import quant
from jaxfill.models.config import NormConfig
from jaxfill.models.mesh import take_rows

_FEW_ROWS = 128


def einsum(subscripts: str, *operands: Array) -> Array:
    """A product accumulated in float32. Without `highest`, a GPU rounds float32 operands to TF32."""
    return jnp.einsum(subscripts, *operands, precision="highest", preferred_element_type=jnp.float32)


def softcap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


class Frame(struct.PyTreeNode):
    """Where the tokens of one pass stand. Rows are padded on the right."""

    positions: Int[Array, "batch seq"]
    valid: Bool[Array, "batch seq"]
    mesh: Mesh = struct.field(pytree_node=False)


class Linear(struct.PyTreeNode):
    weight: Any  # A `quant.Weight`, [out, in]. The embedding and the head are never packed.
    bias: Float[Array, " out"] | None = None
    split: Literal["out", "in"] | None = struct.field(pytree_node=False, default=None)  # The axis to shard.

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        few = x.shape[1:-1] in ((), (1,)) and x.ndim > 1 and len(x) <= _FEW_ROWS
        if (
            few
            and jax.default_backend() == "cpu"
            and getattr(self.weight, "dtype", None) == x.dtype == "float32"
        ):
            # A CPU repacks the right operand for every product, so that had better be the small one.
            y = jnp.moveaxis(jax.lax.optimization_barrier(einsum("oi,...i->o...", self.weight, x)), 0, -1)
        else:
            y = quant.matmul(x, self.weight)
        return y if self.bias is None else y + self.bias.astype(y.dtype)


class Norm(struct.PyTreeNode):
    """RMSNorm or LayerNorm over the last axis, computed in float32."""

    weight: Float[Array, " embed"]
    bias: Float[Array, " embed"] | None
    config: NormConfig = struct.field(pytree_node=False)

    @property
    def gain(self) -> Float[Array, " embed"]:
        return 1 + self.weight if self.config.unit_offset else self.weight

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        y = x.astype(jnp.float32)
        if self.config.centered:
            y = y - y.mean(-1, keepdims=True)
        power = jnp.square(y).mean(-1, keepdims=True)
        # Overflow would scale by zero and so pass for a result. NaN gets reported.
        y = y * jnp.where(power < jnp.inf, jax.lax.rsqrt(power + self.config.eps), jnp.nan) * self.gain
        return (y if self.bias is None else y + self.bias).astype(x.dtype)


def optional(norm: Norm | None, x: Array) -> Array:
    return x if norm is None else norm(x)


class Embedding(struct.PyTreeNode):
    tokens: Linear  # [vocab, embed]
    positions: Float[Array, "context embed"] | None
    scale: float = struct.field(pytree_node=False)

    def __call__(self, ids: Int[Array, "batch seq"], frame: Frame, dtype: jnp.dtype) -> Array:
        # The scale is rounded to the model's dtype, as it was in training.
        hidden = take_rows(self.tokens.weight, ids, frame.mesh).astype(dtype) * jnp.asarray(self.scale, dtype)
        if self.positions is not None:
            hidden += jnp.take(self.positions, frame.positions, axis=0, mode="clip").astype(dtype)
        return hidden


class Unembedding(struct.PyTreeNode):
    norm: Norm
    head: Linear  # [vocab, embed]
    softcap: float | None = struct.field(pytree_node=False)

    def __call__(self, residual: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        """Always in float32: bfloat16 logits tie several tokens at a typical rank."""
        return softcap(self.head(self.norm(residual.astype(jnp.float32))), self.softcap)
