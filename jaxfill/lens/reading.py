"""Reading prompts through a lens, with each token judged against what the model is about to say."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from jaxtyping import Int

from jaxfill.errors import JaxfillError
from jaxfill.lens.lens import Lens
from jaxfill.lens.reading_text import reading_tables
from jaxfill.lens.readout import score, score_layers
from jaxfill.models.batching import batches
from jaxfill.models.edits import Edit
from jaxfill.models.model import Model
from jaxfill.models.prompts import Prompts
from jaxfill.models.selection import Indices, is_per_row, resolve, resolve_layers
from jaxfill.text.terminal import LOG_WIDTH, as_text
from jaxfill.text.tokenizer import Tokenizer
from jaxfill.text.words import WordToken, loose_spelling, word_token

HIT_RANK = 10  # A token is read if its lens rank is below this,
SHADOW_RANK = 10  # is a shadow if its mouth rank is below this,
STRICT_RANK = 100  # and is strictly covert if its mouth rank is at least this.

Status = Literal["shadow", "covert", "strictly covert"]


def status(lens_rank: int, mouth_rank: int) -> Status | None:
    """None if the lens does not read the token."""
    if lens_rank >= HIT_RANK:
        return None
    return (
        "shadow" if mouth_rank < SHADOW_RANK else "covert" if mouth_rank < STRICT_RANK else "strictly covert"
    )


@dataclasses.dataclass(frozen=True)
class Sighting:
    """One token at one layer and position."""

    id: int
    token: str
    rank: int
    mouth_rank: int
    status: Status | None
    in_prompt: bool  # It occurs at or before this position, ignoring case and spaces, so it may be a copy.


@dataclasses.dataclass(frozen=True, repr=False)
class Reading:
    """Ranks start at 0. Array axes run over `layers` and `positions`; `top` and `tracked` take real numbers."""

    model: str
    lens: str
    ids: list[int]
    depth: int
    layers: list[int]
    positions: list[int]
    unfitted_before: int  # The lens was not fitted at earlier positions.
    words: list[WordToken]
    top_tokens: Int[np.ndarray, "layer position top"]
    top_ranks: Int[np.ndarray, "layer position top"]
    top_mouth_ranks: Int[np.ndarray, "layer position top"]
    word_ranks: Int[np.ndarray, "layer position word"]
    word_mouth_ranks: Int[np.ndarray, "position word"]
    mouth_tokens: Int[np.ndarray, "position top"]
    tokenizer: Tokenizer

    def top(self, layer: int, position: int = -1) -> list[Sighting]:
        cell = self._cell(layer, position)
        return self._sightings(
            cell[1], self.top_tokens[cell], self.top_ranks[cell], self.top_mouth_ranks[cell]
        )

    def tracked(self, layer: int, position: int = -1) -> list[Sighting]:
        cell = self._cell(layer, position)
        ids = [word.id for word in self.words]
        return self._sightings(cell[1], ids, self.word_ranks[cell], self.word_mouth_ranks[cell[1]])

    def to_json(self) -> dict[str, Any]:
        show = self.tokenizer.show
        return {
            "format_version": 1,
            "model": self.model,
            "lens": self.lens,
            "ids": self.ids,
            "tokens": [show(token) for token in self.ids],
            "words": [
                {
                    "word": word.word,
                    "id": word.id,
                    "token": show(word.id),
                    "pieces": [show(piece) for piece in word.pieces],
                }
                for word in self.words
            ],
            "positions": [
                {
                    "position": position,
                    "fitted": position >= self.unfitted_before,
                    "mouth": [show(token) for token in mouth],
                    "layers": [
                        {
                            "layer": layer,
                            "top": [vars(sighting) for sighting in self.top(layer, position)],
                            "tracked": [vars(sighting) for sighting in self.tracked(layer, position)],
                        }
                        for layer in self.layers
                    ],
                }
                for position, mouth in zip(self.positions, self.mouth_tokens, strict=True)
            ],
        }

    def __repr__(self) -> str:
        return as_text(*reading_tables(self, LOG_WIDTH))

    def _repr_html_(self) -> str | None:
        from jaxfill.lens.explorer import Explorer

        return Explorer(self)._repr_html_()

    def _cell(self, layer: int, position: int) -> tuple[int, int]:
        position += len(self.ids) * (position < 0)
        layer += self.depth * (layer < 0)
        if layer not in self.layers or position not in self.positions:
            raise JaxfillError(f"Layer {layer} at position {position} was not read.")
        return self.layers.index(layer), self.positions.index(position)

    def _sightings(self, column: int, ids: Any, ranks: np.ndarray, mouth_ranks: np.ndarray) -> list[Sighting]:
        position = self.positions[column]
        return [
            Sighting(
                int(token),
                self.tokenizer.show(token),
                rank,
                mouth_rank,
                status(rank, mouth_rank),
                self._first_seen.get(loose_spelling(self.tokenizer, token), len(self.ids)) <= position,
            )
            for token, rank, mouth_rank in zip(ids, ranks.tolist(), mouth_ranks.tolist(), strict=True)
        ]

    @functools.cached_property
    def _first_seen(self) -> dict[str, int]:
        backwards = reversed(list(enumerate(self.ids)))
        return {loose_spelling(self.tokenizer, token): position for position, token in backwards}


@overload
def read(model: Model, prompts: str, lens: Lens | None = None, **options: Any) -> Reading: ...
@overload
def read(model: Model, prompts: Any, lens: Lens | None = None, **options: Any) -> Any: ...
def read(  # type: ignore[misc]
    model: Model,
    prompts: Prompts,
    lens: Lens | None = None,
    *,
    track: str | Sequence[str] = (),
    layers: Indices | None = None,
    positions: Indices | None = None,
    top_k: int = 10,
    edits: Edit | Sequence[Edit] = (),
) -> Reading | list[Reading]:
    """Reads a prompt, or each of a list, through `lens` (None: the logit lens). Nothing is ever truncated."""
    config, rows = model.config, model.encode(prompts)
    if not isinstance(lens, Lens | None):
        raise JaxfillError("`lens` must be a Lens. To read a file, pass jaxfill.Lens.load(path).")
    lens = lens and lens.bound_to(model)
    if layers is None and lens is not None:
        layers = [*lens.layers, lens.target_layer]
    chosen_layers = list(resolve_layers(layers, config.layers))
    chosen = [resolve(slice(None) if positions is None else positions, len(row), "positions") for row in rows]
    if not all(map(len, chosen)):
        raise JaxfillError("No position was chosen to read.")
    words = [word_token(model.tokenizer, word) for word in ([track] if isinstance(track, str) else track)]
    word_ids = np.array([word.id for word in words], np.int32)
    residuals: dict[int, np.ndarray] = {}
    # Edits may differ by row, so their prompts stay together.
    for batch in [np.arange(len(rows))] if edits else batches(model, [len(row) for row in rows]):
        out = model.run(
            [rows[row] for row in batch],
            edits=edits,
            positions=[chosen[row] for row in batch],
            residuals=True,
            logits=False,
            cache=False,
        )
        residuals |= {
            int(row): own[:, : len(chosen[row])]
            for row, own in zip(batch, np.asarray(out.residuals).swapaxes(0, 1), strict=True)
        }

    readings = []
    for row, (ids, kept) in enumerate(zip(rows, chosen, strict=True)):
        own = residuals[row]
        seen = score_layers(model, lens, own[chosen_layers], chosen_layers, tokens=word_ids, top_k=top_k)
        by_position = seen.top_tokens.transpose(1, 0, 2).reshape(len(kept), -1)
        asked = np.hstack([np.broadcast_to(word_ids, (len(kept), len(words))), by_position])
        mouth = score(model, own[-1], tokens=asked, top_k=top_k)
        word_mouth_ranks, top_mouth_ranks = np.split(mouth.ranks, [len(words)], axis=1)
        readings.append(
            Reading(
                model=model.name,
                lens="logit lens" if lens is None else lens.label,
                ids=ids.tolist(),
                depth=config.layers,
                layers=chosen_layers,
                positions=kept.tolist(),
                unfitted_before=0 if lens is None else lens.provenance.skip_first,
                words=words,
                top_tokens=seen.top_tokens,
                top_ranks=_ranks_of_sorted(seen.top_logits),
                top_mouth_ranks=top_mouth_ranks.reshape(len(kept), -1, top_k).transpose(1, 0, 2),
                word_ranks=seen.ranks,
                word_mouth_ranks=word_mouth_ranks,
                mouth_tokens=mouth.top_tokens,
                tokenizer=model.tokenizer,
            )
        )
    return readings if is_per_row(prompts) and not isinstance(prompts, str) else readings[0]


def _ranks_of_sorted(logits: np.ndarray) -> np.ndarray:
    """Along the last axis, best first. Ties take the rank of the first of them."""
    falls = np.diff(logits, prepend=np.inf) < 0
    return np.maximum.accumulate(np.where(falls, np.arange(logits.shape[-1]), 0), axis=-1)
