"""The one readout: `unembed(J h + b)`, reduced to ranks and top tokens on the device.

A token's rank is the number of logits strictly above its own, so the best is 0 and ties share the better rank.
The mouth is the same readout of the last block's output, with no lens.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int

from jaxfill.errors import JaxfillError
from jaxfill.lens.lens import Lens
from jaxfill.models.layers import Unembedding
from jaxfill.models.mesh import on_cpu, to_host
from jaxfill.models.model import Model
from jaxfill.models.prompts import padded
from jaxfill.models.selection import bucket

_LOGITS_PER_CALL = {"cpu": 2**25}
_ACCELERATOR_LOGITS_PER_CALL = 2**28
_MOST_COMPARED = 16
_BLOCK = 128  # Tokens.
_FLAT_IF_TIED = 1024  # Tokens. Looking at these alone saves two passes over the vocabulary.


class Scores(NamedTuple):
    top_tokens: Int[np.ndarray, "*lead top"]  # Best first.
    top_logits: Float[np.ndarray, "*lead top"]
    ranks: Int[np.ndarray, "*lead token"]  # Exact.
    capped_ranks: Int[np.ndarray, "*lead screened"]  # Exact below `top_k`, and `top_k` otherwise.


def transport(
    lens: Lens | None, layer: int, residuals: Float[ArrayLike, "n embed"]
) -> Float[np.ndarray, "n embed"]:
    """Carries residuals into the final layer's basis. The logit lens (None) and the target layer need nothing."""
    if lens is None or layer == lens.target_layer:
        return np.asarray(residuals, np.float32)
    carried = np.asarray(residuals, np.float32) @ lens.jacobian(layer).T
    return carried + lens.biases[layer] if lens.biases else carried


def score_layers(
    model: Model,
    lens: Lens | None,
    residuals: Float[ArrayLike, "layer n embed"],
    layers: Sequence[int],
    *,
    tokens: Int[ArrayLike, "n token"] | None = None,
    screened: Int[ArrayLike, "n screened"] | None = None,
    top_k: int = 10,
) -> Scores:
    """Reads `residuals[i]`, which are outputs of block `layers[i]`, through a lens (None: the logit lens)."""
    if lens is not None:
        lens = lens.bound_to(model)
    carried = [
        transport(lens, layer, rows) for layer, rows in zip(layers, np.asarray(residuals), strict=True)
    ]
    return score(model, np.stack(carried), tokens=tokens, screened=screened, top_k=top_k)


def score(
    model: Model,
    vectors: Float[ArrayLike, "*lead embed"],
    *,
    tokens: Int[ArrayLike, "*lead token"] | None = None,
    screened: Int[ArrayLike, "*lead screened"] | None = None,
    top_k: int = 10,
) -> Scores:
    """Unembeds vectors a chunk at a time. `tokens` and `screened` broadcast against their leading axes.

    An exact rank costs a pass over the vocabulary, so put long lists in `screened`.
    """
    if not 1 <= top_k <= model.config.vocab:
        raise JaxfillError(f"top_k must be from 1 to {model.config.vocab}, not {top_k}.")
    vectors = np.asarray(vectors, np.float32)
    lead, flat = vectors.shape[:-1], vectors.reshape(-1, vectors.shape[-1])
    lists = [
        np.zeros(0, np.int32) if ids is None else np.asarray(ids, np.int32) for ids in (tokens, screened)
    ]
    if any(((ids < 0) | (ids >= model.config.vocab)).any() for ids in lists):
        raise JaxfillError(f"Token ids must be from 0 to {model.config.vocab - 1}.")
    lists = [np.broadcast_to(ids, (*lead, ids.shape[-1])) for ids in lists]

    platform = model.mesh.devices.flat[0].platform
    alone = on_cpu(model.mesh) and model.mesh.size == 1
    limit = max(_LOGITS_PER_CALL.get(platform, _ACCELERATOR_LOGITS_PER_CALL) // model.config.vocab, 8)
    calls = -(-len(flat) // limit)
    size, chunks = bucket(-(-len(flat) // calls), per_doubling=4), []
    # One CPU reuses the logits' memory, since fresh pages are slow, and sorts them to rank many tokens.
    logits = _blank(size, model.config.vocab, model.mesh) if alone else None
    by_sorting = alone and lists[0].shape[-1] > _MOST_COMPARED
    for start in range(0, len(flat), size):
        rows = np.minimum(np.arange(start, start + size), len(flat) - 1)
        own, others = (_widened(ids[np.unravel_index(rows, lead)]) for ids in lists)
        compared = own[:, :0] if by_sorting else own
        logits, chunk = _score(model.decoder.unembedding, flat[rows], compared, others, logits, top_k=top_k)
        chunks.append(
            (*chunk[:3], _ranks_by_sorting(np.asarray(logits), own), chunk[4]) if by_sorting else chunk
        )
    finite, *parts = (np.concatenate(part)[: len(flat)] for part in zip(*to_host(chunks), strict=True))
    if not finite.all():
        raise JaxfillError(
            "The readout is not finite or is flat, so it has no ranks. Is an edit too strong, or a position padding?"
        )
    widths = (top_k, top_k, *(ids.shape[-1] for ids in lists))
    return Scores(*(part[:, :width].reshape(*lead, width) for part, width in zip(parts, widths, strict=True)))


def _widened(ids: np.ndarray) -> np.ndarray:
    count = ids.shape[1]
    return padded(list(ids), count if count <= 4 else bucket(count))


def _blank(rows: int, vocab: int, mesh: Mesh) -> Array:
    return jnp.zeros((rows, vocab), jnp.float32, device=NamedSharding(mesh, PartitionSpec()))


def _ranks_by_sorting(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    rows = zip(logits, ids, strict=True)
    return np.array([len(row) - np.sort(row).searchsorted(row[own], "right") for row, own in rows], np.int32)


@functools.partial(jax.jit, static_argnames="top_k", donate_argnames="scratch", keep_unused=True)
def _score(
    unembedding: Unembedding,
    vectors: Array,
    tokens: Array,
    screened: Array,
    scratch: Array | None,
    top_k: int,
) -> tuple[Array | None, tuple[Array, ...]]:
    """With `scratch`, it also returns the logits, in that memory."""
    logits = unembedding(vectors)
    top_logits, top_tokens = _top(logits, top_k)

    def count_above(pool: Array, ids: Array) -> Array:
        def count(row: tuple[Array, Array]) -> Array:
            return (row[0] > row[1][:, None]).sum(-1, dtype=jnp.int32)

        rows = pool, jnp.take_along_axis(logits, ids, axis=1)
        # On a CPU, XLA stores all the comparisons before it adds them up, so it gets a row at a time.
        return jax.lax.platform_dependent(
            rows, cpu=functools.partial(jax.lax.map, count), default=jax.vmap(count)
        )

    # Not `top_logits[:, 0]`: slicing that makes XLA sort the whole vocabulary, which is 20 times slower.
    varied = top_logits.max(-1) > logits[:, :_FLAT_IF_TIED].min(-1)
    finite = jnp.isfinite(logits.sum(-1)) & varied
    found = finite, top_tokens, top_logits, count_above(logits, tokens), count_above(top_logits, screened)
    return None if scratch is None else logits, found


def _top(logits: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k`, ties and all, within the `k` blocks that have the highest maxima. Maxima are far quicker."""
    rows, vocab = logits.shape
    if vocab % _BLOCK or 4 * k * _BLOCK > vocab:
        return tuple(jax.lax.top_k(logits, k))  # type: ignore[return-value]
    blocks = logits.reshape(rows, -1, _BLOCK)
    best = jnp.sort(jax.lax.top_k(blocks.max(-1), k)[1])
    values, places = jax.lax.top_k(jnp.take_along_axis(blocks, best[..., None], 1).reshape(rows, -1), k)
    return values, jnp.take_along_axis(best, places // _BLOCK, 1) * _BLOCK + places % _BLOCK
