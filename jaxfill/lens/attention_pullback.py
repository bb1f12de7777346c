"""Pulling a chunk of a Jacobian's rows back through a block's attention.

The projections are differentiated by `jax.vjp`, so each kind of attention needs no code here. The softmax between
them is written out: with rows on the axis before the last, none of its four products needs a transpose.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxfill.models.attention import Attention, Heads
from jaxfill.models.block import Block, Hidden
from jaxfill.models.layers import einsum, optional

Rows = Float[Array, "row batch position embed"]
HeadRows = Float[Array, "row batch position head dim"]

# A span of queries skips all later keys. More spans skip more, in products too small to be fast.
_MOST_SPANS = 3
_SHORTEST_SPAN = 32


def attention_pullback(block: Block, inputs: Hidden, skipped: int) -> Callable[[Rows], Rows]:
    """From the branch's output to the block's input, at the positions after the first `skipped`."""
    attention = block.attention
    positions = jnp.broadcast_to(jnp.arange(inputs.shape[1]), inputs.shape[:2])

    def project(x: Hidden, at: Array) -> tuple[Heads, ...]:
        queries, entries = attention.project(block.attention_norm(x), at)
        return queries, *attention.expand(entries)

    def finish(mixed: Heads) -> Hidden:
        return optional(block.attention_output_norm, attention.output(mixed.reshape(*mixed.shape[:2], -1)))

    live = positions[:, skipped:]
    _, keys, values = project(inputs, positions)
    (queries, *_), through_projections = jax.vjp(lambda x: project(x, live), inputs[:, skipped:])
    mixed, through_softmax = _mix_with_pullback(attention, queries, keys, values, live)
    _, through_output = jax.vjp(finish, mixed)
    return lambda rows: jax.vmap(through_projections)(through_softmax(*jax.vmap(through_output)(rows)))[0]


def _mix_with_pullback(
    attention: Attention, queries: Heads, keys: Heads, values: Heads, positions: Array
) -> tuple[Heads, Callable[[HeadRows], tuple[HeadRows, ...]]]:
    """Axes: `b`atch, `g`roup of heads, head `j` in it, query `p`, `r`ow, key `s`, and `e` within a head."""
    (batch, live, heads, _), (_, length, groups, _), dtype = queries.shape, keys.shape, queries.dtype
    skipped = length - live

    def by_group(array: Array, axis: int) -> Array:
        return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])

    mixed, pattern = attention.mix(queries, keys, values, positions)
    score_slopes = jax.grad(lambda products: attention.scores(products).sum())
    slopes = by_group(pattern * score_slopes(attention.products(queries, keys)), 1)
    weights = jnp.einsum("bgjps->bgsjp", by_group(pattern, 1)).astype(dtype)
    asked = jnp.einsum("bpgje->bgejp", by_group(queries, 2))
    outputs = jnp.einsum("bpgje->bgjpe", by_group(mixed, 2)).astype(jnp.float32)
    keys, values = jnp.einsum("bsge->bgse", keys), jnp.einsum("bsge->bges", values)

    def through_span(rows: HeadRows, start: int, stop: int) -> tuple[HeadRows, ...]:
        span, seen = slice(start, stop), skipped + stop
        to_mixed = jnp.einsum("rbpgje->bgjpre", by_group(rows[:, :, span], 3))
        to_pattern = einsum("bgjpre,bges->bgjprs", to_mixed, values[..., :seen])
        mean = (to_mixed * outputs[:, :, :, span, None]).sum(-1, keepdims=True)
        to_products = (slopes[:, :, :, span, None, :seen] * (to_pattern - mean)).astype(dtype)
        to_queries = einsum("bgjprs,bgse->bgjpre", to_products, keys[:, :, :seen])
        to_keys = einsum("bgejp,bgjprs->bgers", asked[..., span], to_products)[..., skipped:]
        to_values = einsum("bgsjp,bgjpre->bgsre", weights[:, :, skipped:seen, :, span], to_mixed)
        later = ((0, 0), (0, 0), (0, live - stop), (0, 0), (0, 0))
        return (
            jnp.einsum("bgjpre->rbpgje", to_queries).reshape(len(rows), batch, stop - start, heads, -1),
            jnp.pad(jnp.einsum("bgers->rbsge", to_keys), later),
            jnp.pad(jnp.einsum("bgsre->rbsge", to_values), later),
        )

    def pull(rows: HeadRows) -> tuple[HeadRows, ...]:
        spans = np.clip(live // _SHORTEST_SPAN, 1, _MOST_SPANS)
        edges = itertools.pairwise(np.linspace(0, live, spans + 1, dtype=int).tolist())
        to_queries, to_keys, to_values = zip(*(through_span(rows, *edge) for edge in edges), strict=True)
        totals = jnp.concatenate(to_queries, 2), sum(to_keys), sum(to_values)
        return tuple(jnp.asarray(total, dtype) for total in totals)

    return mixed, pull
