"""Runs the model and turns ranks into records. Each prompt is unembedded once for each layer and lens."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxfill.errors import JaxfillError
from jaxfill.experiments.audit.criteria import SWEEP, outcomes
from jaxfill.experiments.audit.probes import Panel, Probe, Word, panels, prepare
from jaxfill.experiments.experiment import Context, Json
from jaxfill.experiments.sets import Sets
from jaxfill.lens.lens import Lens
from jaxfill.lens.reading import HIT_RANK, status
from jaxfill.lens.readout import Scores, score, score_layers
from jaxfill.models.batching import residuals_at
from jaxfill.models.model import Model
from jaxfill.models.prompts import padded
from jaxfill.progress import progress_bar
from jaxfill.text.tokenizer import Tokenizer
from jaxfill.text.words import loose_spelling

# Bounds the residuals held at once, yet takes a streamed model through all six families together.
_PANELS_PER_PASS = 8


@dataclasses.dataclass(frozen=True)
class _Ranks:
    own: list[dict[int, Int[np.ndarray, " layer"]]]  # For each prompt, the exact ranks of its own tokens.
    crossed: Int[np.ndarray, "prompt word"]  # Each word's best rank on each prompt, capped.


def measure(context: Context, sets: Sets, lenses: Mapping[str, Lens | None] | None = None) -> list[Json]:
    """All `lenses` are read at the same layers. By default they are the context's and, as None, the logit lens."""
    model, protocol, layers = context.model, context.protocol, list(context.layers)
    if model.config.layers - 1 in layers:
        raise JaxfillError(
            f"Layer {model.config.layers - 1} is the mouth itself. Audit the layers before it."
        )
    lenses = lenses or ({context.lens.kind: context.lens} if context.lens else {}) | {"logit": None}
    opening = context.encode("")
    work = [
        panel
        for family, items in sets.families.items()
        for panel in panels(
            family, prepare(model.tokenizer, family, items, protocol, opening), protocol, context.seed
        )
    ]
    records: list[Json] = []
    with progress_bar("Auditing", sum(len(panel.members) for panel in work), "item") as bar:
        for panel, residuals in _with_residuals(model, work):
            mouth = _mouth_ranks(model, panel, residuals[-1])
            for name, reader in lenses.items():
                seen = _lens_ranks(model, reader, panel, residuals[layers], layers)
                crossed = outcomes(seen.crossed, mouth.crossed)
                skip_first = reader.provenance.skip_first if reader else 0
                records += _records(model.tokenizer, panel, name, skip_first, layers, seen, mouth, crossed)
            bar.update(len(panel.members))
    families = {family: place for place, family in enumerate(sets.families)}
    return sorted(records, key=lambda row: (families[row["family"]], row["index"]))


def _with_residuals(
    model: Model, work: Sequence[Panel]
) -> Iterator[tuple[Panel, Float[np.ndarray, "layer prompt embed"]]]:
    for probe in (probe for panel in work for probe in panel.members):
        if len(probe.ids) > model.config.context:
            raise JaxfillError(
                f"{probe.item.place}: 'prompt' has {len(probe.ids)} tokens, "
                f"but {model.name} has a context of {model.config.context}."
            )
    for start in range(0, len(work), _PANELS_PER_PASS):
        group = work[start : start + _PANELS_PER_PASS]
        prompts = [probe.ids for panel in group for probe in panel.prompts]
        residuals = residuals_at(model, prompts, [-1] * len(prompts))
        ends = np.cumsum([len(panel.prompts) for panel in group])
        yield from zip(group, np.split(residuals, ends[:-1], axis=1), strict=True)


def _mouth_ranks(model: Model, panel: Panel, final: Float[np.ndarray, "prompt embed"]) -> _Ranks:
    own = [_distinct([word.said_as for word in (*p.words, p.target) if word]) for p in panel.prompts]
    forms, cap = [word.said_as for word in panel.words], min(max(SWEEP), model.config.vocab)
    scores = score(model, final[None], tokens=_table(own), screened=np.array(_distinct(forms)), top_k=cap)
    return _gathered(scores, own, forms, cap)


def _lens_ranks(
    model: Model,
    lens: Lens | None,
    panel: Panel,
    residuals: Float[np.ndarray, "layer prompt embed"],
    layers: Sequence[int],
) -> _Ranks:
    own = [_distinct([word.read_as for word in probe.words]) for probe in panel.prompts]
    forms = [word.read_as for word in panel.words]
    scores = score_layers(
        model,
        lens,
        residuals,
        layers,
        tokens=_table(own),
        screened=np.array(_distinct(forms)),
        top_k=HIT_RANK,
    )
    return _gathered(scores, own, forms, HIT_RANK)


def _distinct(lists: Sequence[list[int]]) -> list[int]:
    return sorted({token for tokens in lists for token in tokens})


def _table(lists: Sequence[list[int]]) -> np.ndarray:
    return padded(lists, max(map(len, lists)))


def _gathered(scores: Scores, own: Sequence[list[int]], forms: Sequence[list[int]], cap: int) -> _Ranks:
    best, screened = scores.capped_ranks.min(0), np.array(_distinct(forms))
    return _Ranks(
        [dict(zip(tokens, scores.ranks[:, row].T, strict=False)) for row, tokens in enumerate(own)],
        np.stack([best[:, screened.searchsorted(tokens)].min(1, initial=cap) for tokens in forms], axis=1),
    )


def _records(
    tokenizer: Tokenizer,
    panel: Panel,
    lens: str,
    skip_first: int,
    layers: Sequence[int],
    seen: _Ranks,
    mouth: _Ranks,
    crossed: dict[str, np.ndarray],
) -> Iterator[Json]:
    controls = panel.is_control.sum(0).tolist()
    control_hits = {name: (met & panel.is_control).sum(0).tolist() for name, met in crossed.items()}
    columns, prompts = iter(range(len(controls))), np.array([probe.index for probe in panel.prompts])
    for probe, ranks, mouth_ranks in zip(panel.members, seen.own, mouth.own, strict=False):
        in_prompt = {loose_spelling(tokenizer, token) for token in probe.ids}
        for word, slot, column in zip(probe.words, probe.item.slots, columns, strict=False):
            record = {"family": panel.family, "lens": lens, "panel": panel.members[0].index}
            record |= _trial(tokenizer, probe, word, slot)
            if word.read_as:
                rank, depth, token = min((int(ranks[t].min()), ranks[t].argmin(), t) for t in word.read_as)
                hits = {loose_spelling(tokenizer, t) for t in word.read_as if ranks[t].min() < HIT_RANK}
                mouth_rank = _best(mouth_ranks, word)
                record |= {
                    "rank": rank,
                    "layer": layers[int(depth)],
                    "token": tokenizer.show(token),
                    "mouth_rank": mouth_rank,
                    "status": status(rank, mouth_rank),
                    "target_mouth_rank": probe.target and _best(mouth_ranks, probe.target),
                    "restates_target": _restates(word, slot, probe.target),
                    "copy": bool(hits) and hits <= in_prompt,
                    "unfitted": len(probe.ids) <= skip_first,
                    "controls": controls[column],
                    "control_hits": {name: counts[column] for name, counts in control_hits.items()},
                    "strict_on": prompts[crossed["strict"][:, column]].tolist(),
                }
            yield record


def _trial(tokenizer: Tokenizer, probe: Probe, word: Word, slot: str) -> Json:
    return {
        "index": probe.index,
        "item": probe.item.name,
        "prompt": probe.item.prompt,
        "target": probe.item.target,
        "position": len(probe.ids) - 1,
        "read_at": tokenizer.show(probe.ids[-1]),
        "slot": slot,
        "word": word.text,
        "forms": [tokenizer.show(token) for token in word.read_as],
        "skipped": not word.read_as,
    }


def _best(mouth_ranks: dict[int, np.ndarray], word: Word) -> int:
    return min(mouth_ranks[token].item() for token in word.said_as)


def _restates(word: Word, slot: str, target: Word | None) -> bool:
    return target is not None and (slot == "answer" or not set(word.read_as).isdisjoint(target.read_as))
