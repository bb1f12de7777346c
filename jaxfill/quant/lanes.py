"""int4 arithmetic in the order that a CPU vectorizes: one nibble of every word at a time.

In lane order a matrix's columns run over the first nibble of each word, then the second, and so on. Unpacking
into it is three times faster than into the true order, and a product does not care which order it sums in.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxfill.quant.weights import NIBBLE_OFFSET, NIBBLES_PER_WORD, Int4, unpack

_NIBBLES = np.arange(NIBBLES_PER_WORD, dtype=np.int32)
_PLACES = (0, 4, 8, 12, 16, 20, 24, 24)  # The top nibble is shifted down, off the word's sign.
_LONGEST_SPAN = 32


def to_lane_order(array: jax.Array) -> jax.Array:
    """Reorders the last axis."""
    return array.reshape(*array.shape[:-1], -1, NIBBLES_PER_WORD).mT.reshape(array.shape)


def from_lane_order(array: jax.Array) -> jax.Array:
    return array.reshape(*array.shape[:-1], NIBBLES_PER_WORD, -1).mT.reshape(array.shape)


def lanes(matrix: Int4) -> jax.Array:
    """The float32 weights as `[out, nibble, word]`. A reshape that XLA fuses with this loses the speed."""
    integers = unpack(matrix.packed[:, None], _NIBBLES[:, None])
    return integers.astype(jnp.float32) * _scales(matrix, integers.shape[-1])[:, None]


def for_matvec(rows: jax.Array, group_size: int) -> jax.Array:
    """`[row, term, span]`. A span is a few words with one scale, and it has a term for each of their nibbles.

    `matvec` leaves each nibble in its place in the word, where it is a power of two too large, and leaves its
    offset in. The terms make up for the first, and one more term takes off the second.
    """
    spans = rows.reshape(len(rows), -1, math.gcd(group_size, _LONGEST_SPAN))
    shrunk = spans * np.resize(np.float32(0.5) ** np.array(_PLACES, np.float32), spans.shape[-1])
    return jnp.concatenate([shrunk, -NIBBLE_OFFSET * spans.sum(-1, keepdims=True)], -1).mT


def matvec(matrix: Int4, terms: jax.Array) -> jax.Array:
    """The product with one row from `for_matvec`, in float32, without ever writing the weights out."""
    spans, total = terms.shape[1], terms[-1]
    words = matrix.packed.reshape(len(matrix.packed), spans, -1)
    for index in range(len(terms) - 1):
        word, nibble = divmod(index, NIBBLES_PER_WORD)
        moved = words[..., word] >> 4 * nibble - _PLACES[nibble]
        total += (moved & 0xF << _PLACES[nibble]).astype(jnp.float32) * terms[index]
    return jnp.sum(total * _scales(matrix, spans), axis=-1)


def _scales(matrix: Int4, columns: int) -> jax.Array:
    return jnp.repeat(matrix.scales.astype(jnp.float32), columns // matrix.scales.shape[-1], axis=-1)
