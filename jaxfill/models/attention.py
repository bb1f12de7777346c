"""Softmax attention: grouped-query and multi-head latent.

Each kind says how to `project` a token into a query and its cache entries, and how to `expand` entries
into keys and values. The softmax, the cache and the lens's backward pass are shared.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxfill import quant
from jaxfill.models.cache import Entries, LayerCache
from jaxfill.models.config import AttentionConfig
from jaxfill.models.layers import Frame, Linear, Norm, einsum, optional, softcap
from jaxfill.models.rope import rotate

Heads = Float[Array, "batch seq head dim"]
Pattern = Float[Array, "batch head seq key"]

_MOST_HEAD_PAIRS = 128


def split_heads(x: Float[Array, "batch seq width"], heads: int) -> Heads:
    return x.reshape(*x.shape[:-1], heads, -1)


def entry_shapes(config: AttentionConfig) -> dict[str, tuple[int, ...]]:
    """What the cache holds for one token in one layer."""
    if config.latent and config.rope:
        return {"latents": (config.latent.rank,), "rope_keys": (config.rope.dim,)}
    return dict.fromkeys(("keys", "values"), (config.kv_heads, config.head_dim))


class Attention(struct.PyTreeNode):
    output: Linear
    window: Int[Array, ""]  # An array, so that local and global layers stack and share one compiled block.
    config: AttentionConfig = struct.field(pytree_node=False)

    def project(self, x: Float[Array, "batch seq embed"], positions: Array) -> tuple[Heads, Entries]:
        raise NotImplementedError

    def expand(self, entries: Entries) -> tuple[Heads, Heads]:
        raise NotImplementedError

    def __call__(
        self, x: Float[Array, "batch seq embed"], frame: Frame, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch seq embed"], Pattern, LayerCache | None]:
        queries, entries = self.project(x, frame.positions)
        if cache is not None:
            cache = cache.write(entries, frame)
            entries = cache.read()
        mixed, pattern = self.attend(queries, entries, frame.positions)
        return self.output(mixed.reshape(*x.shape[:-1], -1)), pattern, cache

    def attend(self, queries: Heads, entries: Entries, positions: Array) -> tuple[Heads, Pattern]:
        return self.mix(queries, *self.expand(entries), positions)

    def mix(self, queries: Heads, keys: Heads, values: Heads, positions: Array) -> tuple[Heads, Pattern]:
        batch, seq, heads, _ = queries.shape
        pattern = self.pattern(self.products(queries, keys), positions)
        grouped = pattern.astype(values.dtype).reshape(batch, values.shape[2], -1, seq, values.shape[1])
        mixed = einsum("bgjsk,bkgd->bsgjd", grouped, values).reshape(batch, seq, heads, -1)
        return mixed.astype(values.dtype), pattern

    @staticmethod
    def products(queries: Heads, keys: Heads) -> Pattern:
        batch, seq, heads, dim = queries.shape
        grouped = queries.reshape(batch, seq, keys.shape[2], -1, dim)
        return einsum("bsgjd,bkgd->bgjsk", grouped, keys).reshape(batch, heads, seq, -1)

    def scores(self, products: Pattern) -> Pattern:
        return softcap(products * self.config.scale, self.config.softcap)

    def pattern(self, products: Pattern, positions: Int[Array, "batch seq"]) -> Pattern:
        """A key's index is its position."""
        distance = positions[:, None, :, None] - jnp.arange(products.shape[-1])
        visible = (distance >= 0) & (distance < self.window)
        return jax.nn.softmax(jnp.where(visible, self.scores(products), jnp.finfo(jnp.float32).min))


class GroupedQueryAttention(Attention):
    query: Linear
    key: Linear
    value: Linear
    query_norm: Norm | None
    key_norm: Norm | None

    def project(self, x: Float[Array, "batch seq embed"], positions: Array) -> tuple[Heads, Entries]:
        config = self.config
        queries = optional(self.query_norm, split_heads(self.query(x), config.heads))
        keys = optional(self.key_norm, split_heads(self.key(x), config.kv_heads))
        entries = {
            "keys": rotate(keys, positions, config.rope),
            "values": split_heads(self.value(x), config.kv_heads),
        }
        return rotate(queries, positions, config.rope), entries

    def expand(self, entries: Entries) -> tuple[Heads, Heads]:
        return entries["keys"], entries["values"]

    def attend(self, queries: Heads, entries: Entries, positions: Array) -> tuple[Heads, Pattern]:
        (batch, seq, heads, dim), groups = queries.shape, self.config.kv_heads
        if seq > 1 or heads * groups > _MOST_HEAD_PAIRS or jax.default_backend() != "cpu":
            return super().attend(queries, entries, positions)
        # Decoding on a CPU: multiplying by the other groups' zeros is quicker than transposing the cache.
        keys, values = (part.reshape(batch, -1, groups * dim) for part in self.expand(entries))
        own = np.repeat(np.eye(groups, dtype=bool), heads // groups, axis=0)[..., None]
        queries = jax.lax.optimization_barrier(queries)  # Or they are rotated again for each group.
        spread = jnp.where(own, queries[:, 0, :, None], 0).reshape(batch, heads, -1)
        products = jax.lax.optimization_barrier(einsum("bke,bhe->bkh", keys, spread))
        pattern = self.pattern(products.mT[:, :, None], positions)
        mixed = einsum("bhk,bke->bhe", pattern[:, :, 0].astype(values.dtype), values)
        mixed = mixed.reshape(batch, heads, groups, dim)[:, np.arange(heads), own.argmax(1)[:, 0]]
        return mixed[:, None].astype(values.dtype), pattern


class LatentAttention(Attention):
    """Caches one normalised latent and one rotated key a token, from which every head's key and value follow."""

    query_down: Linear | None
    query_norm: Norm | None
    query: Linear
    latent_down: Linear
    latent_norm: Norm
    latent_up: Linear

    @property
    def plain_dim(self) -> int:
        """The entries of a query or key head that carry no position."""
        assert self.config.rope is not None
        return self.config.head_dim - self.config.rope.dim

    def project(self, x: Float[Array, "batch seq embed"], positions: Array) -> tuple[Heads, Entries]:
        rope = self.config.rope
        compressed = x if self.query_down is None else optional(self.query_norm, self.query_down(x))
        plain, rotated = jnp.split(
            split_heads(self.query(compressed), self.config.heads), [self.plain_dim], -1
        )
        latents, rope_keys = jnp.split(self.latent_down(x), [self.latent_norm.weight.shape[-1]], -1)
        entries = {
            "latents": self.latent_norm(latents),
            "rope_keys": rotate(rope_keys[:, :, None], positions, rope)[:, :, 0],
        }
        return jnp.concatenate([plain, rotate(rotated, positions, rope)], -1), entries

    def expand(self, entries: Entries) -> tuple[Heads, Heads]:
        heads = split_heads(self.latent_up(entries["latents"]), self.config.heads)
        plain, values = jnp.split(heads, [self.plain_dim], -1)
        rotated = jnp.repeat(entries["rope_keys"][:, :, None], self.config.heads, axis=2)
        return jnp.concatenate([plain, rotated], -1), values

    def attend(self, queries: Heads, entries: Entries, positions: Array) -> tuple[Heads, Pattern]:
        if queries.shape[1] > 1:
            return super().attend(queries, entries, positions)
        # Decoding: move the one query into the latent space instead of expanding every cached token.
        latents, dtype = entries["latents"][:, :, None], queries.dtype
        up = quant.dequantize(self.latent_up.weight, dtype).reshape(self.config.heads, -1, latents.shape[-1])
        to_keys, to_values = jnp.split(up, [self.plain_dim], axis=1)
        plain, rotated = jnp.split(queries, [self.plain_dim], -1)
        # In the model's dtype: with a float32 result, jax 0.10 cannot run this product of bfloat16 on a CPU.
        absorbed = jnp.concatenate(
            [jnp.einsum("bshd,hdr->bshr", plain, to_keys, precision="highest"), rotated], -1
        )
        keys = jnp.concatenate([latents, entries["rope_keys"][:, :, None]], -1)
        mixed, pattern = self.mix(absorbed, keys, latents, positions)
        return einsum("bshr,hdr->bshd", mixed, to_values).astype(dtype), pattern
