"""Running many prompts as a few large batches of a few shapes."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from jaxfill.models.mesh import free_memory_each
from jaxfill.models.model import Model
from jaxfill.models.prompts import Prompts
from jaxfill.models.selection import resolve

# Past these sizes a batch of resident weights runs no faster.
_RESIDENT_TOKENS = {"cpu": 2048}
_ACCELERATOR_TOKENS = 32768
_USUAL_GROUPS = 8  # Of prompts with one padded length.


def tokens_per_batch(model: Model, length: int, rows: int = 1) -> int:
    """Enough for `rows` prompts, if they fit. A streamed model takes all that fit, since a batch loads every layer."""
    config, moe = model.config, model.config.moe
    widest = max(config.mlp.width, moe.router.top_k * (moe.width + config.embed) if moe else 0)
    floats_per_token = (
        4 * widest + 8 * config.embed + 3 * config.attention.heads * (length + config.attention.head_dim)
    )
    fitting = free_memory_each(model.mesh) // 8 // (4 * floats_per_token) * model.mesh.shape["data"]
    platform = model.mesh.devices.flat[0].platform
    enough = max(_RESIDENT_TOKENS.get(platform, _ACCELERATOR_TOKENS), rows * length)
    return fitting if model.streamed else min(fitting, enough)


def batches(model: Model, lengths: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields the indices of prompts to run together. Some are repeated, to keep a shape that is compiled."""
    order = np.argsort(lengths, kind="stable")
    widths = [model.padded_length(length, len(lengths) // _USUAL_GROUPS) for length in lengths]
    # Padding is cheaper than loading a streamed model once more.
    for _, group in itertools.groupby(order, lambda index: 0 if model.streamed else widths[index]):
        indices = np.array(list(group))
        width = widths[indices[-1]]
        count = -(-len(indices) // max(tokens_per_batch(model, width) // width, 1))
        yield from np.resize(indices, (count, -(-len(indices) // count)))


def residuals_at(
    model: Model, prompts: Prompts, positions: Sequence[int]
) -> Float[np.ndarray, "layer prompt embed"]:
    """Every layer's output at one position of each prompt, for any number of prompts."""
    rows = model.encode(prompts)
    # Later tokens cannot affect the position that is read.
    rows = [row[: resolve(at, len(row), "positions")[0] + 1] for row, at in zip(rows, positions, strict=True)]
    residuals = np.empty((model.config.layers, len(rows), model.config.embed), np.float32)
    for indices in batches(model, [len(row) for row in rows]):
        out = model.run(
            [rows[index] for index in indices], positions=-1, residuals=True, logits=False, cache=False
        )
        residuals[:, indices] = np.asarray(out.residuals)[:, :, 0]
    return residuals
