"""Editing by word, and comparing the result with no edit and with a random edit of the same size."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfill.errors import JaxfillError
from jaxfill.lens.directions import direction, workspace_band
from jaxfill.lens.lens import Lens
from jaxfill.models import edits
from jaxfill.models.model import Model
from jaxfill.models.selection import Indices, resolve, resolve_layers
from jaxfill.text.words import WordToken, word_token


@dataclasses.dataclass(frozen=True)
class Comparison:
    clean: str
    edited: str
    control: str
    lens: str
    words: list[WordToken]
    layers: list[int]
    relative_size: float  # The edit's norm over the clean residual's, averaged over where it was made.


def compare(
    model: Model,
    prompt: str,
    lens: Lens | None = None,
    *,
    swap: tuple[str, str] | None = None,
    transfer: tuple[str, str] | None = None,
    steer: str | None = None,
    ablate: str | Sequence[str] | None = None,
    strength: float = 1.0,
    layers: Indices | None = None,
    positions: Indices | None = None,
    max_tokens: int = 16,
    temperature: float = 0.0,
    seed: int = 0,
) -> Comparison:
    """Makes one edit along the lens's directions for some words, over the prompt, and continues it three ways.

    `layers` defaults to those of the workspace band that the lens has. The control matches the edit's norm at
    every layer and position, and all three continuations draw the same random numbers.
    """
    given = {"swap": swap, "transfer": transfer, "steer": steer, "ablate": ablate}
    chosen = {kind: [words] if isinstance(words, str) else words for kind, words in given.items() if words}
    if len(chosen) != 1:
        raise JaxfillError("Give exactly one of swap, transfer, steer and ablate.")
    ((kind, names),) = chosen.items()
    words = [word_token(model.tokenizer, name) for name in names]
    if kind in ("swap", "transfer") and (len(words) != 2 or words[0].id == words[1].id):
        tokens = ", ".join(model.tokenizer.show(word.id) for word in words)
        raise JaxfillError(
            f"A {kind} needs two words with different tokens, but {list(names)} give {tokens}."
        )

    lens = lens and lens.bound_to(model)
    if layers is None:
        layers = [
            layer for layer in workspace_band(model.config.layers) if lens is None or layer in lens.jacobians
        ]
        if not layers:
            raise JaxfillError("The lens has no layer in the workspace band, so choose the layers to edit.")
    # Sorted, since that is the order of an edit's vectors once its layers differ by row.
    band = sorted(resolve_layers(layers, model.config.layers))
    ids, *others = model.encode(prompt)
    if others:
        raise JaxfillError("`compare` takes one prompt.")
    where: dict[str, Any] = {
        "layers": band,
        "positions": None if positions is None else resolve(positions, len(ids), "prompt's positions"),
        "strength": strength,
    }
    vectors = [direction(model, lens, word.id, band) for word in words]
    clean = model.run(ids, residuals=True, layers=band, logits=False, cache=False)
    edit = {
        "swap": lambda: edits.swap(*vectors, clean=clean, **where),
        "transfer": lambda: edits.transfer(*vectors, **where),
        "steer": lambda: edits.steer(*vectors, clean=clean, **where),
        "ablate": lambda: edits.ablate(vectors, **where),
    }[kind]()
    edited = model.run(ids, edits=edit, edit_norms=True, layers=band, logits=False, cache=False)
    control = edits.matched_control(edited, seed=seed)
    arms = [
        dataclasses.replace(edit, layers=[[], band, []]),
        dataclasses.replace(control, layers=[[], [], band], positions=None),
    ]
    texts = model.generate(
        [ids] * 3, edits=arms, max_tokens=max_tokens, temperature=temperature, seed=[seed] * 3
    ).texts
    sizes = edited.whole("edit_norms") / np.linalg.norm(clean.whole("residuals"), axis=-1)
    size = float(sizes.sum() / max(np.count_nonzero(sizes), 1))
    return Comparison(texts[0], texts[1], texts[2], lens.label if lens else "logit lens", words, band, size)
