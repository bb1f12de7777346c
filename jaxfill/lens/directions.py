"""The direction in a layer's residual stream that stands for a token."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfill.errors import JaxfillError
from jaxfill.lens.lens import Lens
from jaxfill.models.mesh import to_host
from jaxfill.models.model import Model
from jaxfill.models.selection import bucket, resolve, resolve_layers
from jaxfill.text.words import word_token


def direction(
    model: Model,
    lens: Lens | None,
    word: str | int | Sequence[str | int],
    layers: Sequence[int],
    *,
    gain: bool = True,
) -> Float[np.ndarray, "layer *word embed"]:
    """Unit vectors `J^T (gain * w)` for a word or token id, or for a list of them, in the shape that edits take.

    With the final norm's gain (and centring, for LayerNorm), this is the direction that raises the token's
    lens logit fastest at a fixed norm. `gain=False` gives the published `J^T w`. With no lens, `J` is the identity.
    """
    words = [word] if isinstance(word, str | int | np.integer) else list(word)
    ids: Any = [word_token(model.tokenizer, each).id if isinstance(each, str) else each for each in words]
    unembedding, lens = model.decoder.unembedding, lens and lens.bound_to(model)
    ids = resolve(ids, model.config.vocab, "token ids")
    # A few sizes of lookup, since each is compiled.
    rows = to_host(jnp.take(unembedding.head.weight, np.resize(ids, bucket(len(ids))), 0))
    rows = rows[: len(ids)].astype(np.float32)
    if gain:
        rows = with_gain(rows, np.asarray(unembedding.norm.gain), unembedding.norm.config.centered)
    vectors = np.stack(
        [
            rows if lens is None or layer == lens.target_layer else rows @ lens.jacobian(layer)
            for layer in resolve_layers(layers, model.config.layers)
        ]
    )
    if not (norms := np.linalg.norm(vectors, axis=-1, keepdims=True)).all():
        raise JaxfillError(f"The lens gives no direction for {word!r}: its vector is zero.")
    return (vectors / norms)[:, 0 if isinstance(word, str | int | np.integer) else slice(None)]


def with_gain(
    rows: Float[np.ndarray, "token embed"], gain: Float[np.ndarray, " embed"], centered: bool
) -> Float[np.ndarray, "token embed"]:
    """Rows of the unembedding as they act on the final norm's input."""
    rows = rows * gain
    return rows - rows.mean(-1, keepdims=True) if centered else rows


def workspace_band(depth: int) -> range:
    """The layers that the article edits: from 18/64 of the depth to the last but one."""
    return range(round(18 / 64 * depth), depth - 1)
