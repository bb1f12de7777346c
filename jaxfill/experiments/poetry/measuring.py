"""Reads the rhyme, and other couplets' rhymes, at each position of a couplet's last line."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from jaxfill.experiments import tokens
from jaxfill.experiments.audit.probes import PANEL_ITEMS, Word, prepare
from jaxfill.experiments.experiment import Context, Json
from jaxfill.experiments.poetry.summary import CONTINUATION, READING
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.sets import Item
from jaxfill.experiments.swapping import DECODED_TOKENS, prompt_ids
from jaxfill.experiments.trials import Batch, Trial, continuations, run_trials
from jaxfill.lens.reading import HIT_RANK, STRICT_RANK
from jaxfill.lens.readout import score, score_layers


@dataclasses.dataclass(frozen=True)
class _Couplet:
    item: Item
    ids: list[int]  # They end just before the rhyme.
    positions: list[int]  # Those to read. The first is the line break's.
    rhyme: Word
    controls: list[Word]


def measure(context: Context, items: Sequence[Item]) -> list[Json]:
    couplets = list(_couplets(context, items))
    texts = continuations(context.model, [Trial(each.ids) for each in couplets], DECODED_TOKENS, "Rhyming")
    scorable = [couplet for couplet in couplets if couplet.rhyme.read_as]

    def read(batch: Batch) -> list[list[Json]]:
        return _read(context, [scorable[index] for index in batch.indices])

    readings = iter(run_trials(context.model, [Trial(each.ids) for each in scorable], read, "Reading"))
    records = []
    for couplet, text in zip(couplets, texts, strict=True):
        about, skipped = {"item": couplet.item.name, "rhyme": couplet.rhyme.text}, not couplet.rhyme.read_as
        records.append(
            about | {"arm": CONTINUATION, "prompt": couplet.item.prompt, "text": text, "skipped": skipped}
        )
        records += [] if skipped else [about | {"arm": READING} | reading for reading in next(readings)]
    return records


def _couplets(context: Context, items: Sequence[Item]) -> Iterator[_Couplet]:
    tokenizer, protocol = context.model.tokenizer, context.protocol
    rhymes = [probe.words[0] for probe in prepare(tokenizer, "poetry", items, protocol)]
    for index, (item, rhyme) in enumerate(zip(items, rhymes, strict=True)):
        ids = prompt_ids(context, item.prompt, rhyme.text)
        line_break = (
            len(tokens.through_last_newline(tokenizer, context.framed(item.prompt.rstrip()), protocol)) - 1
        )
        line = range(max(line_break + 1, len(ids) - context.options["horizon"]), len(ids))
        yield _Couplet(item, ids, [line_break, *line], rhyme, _controls(rhymes, index, protocol))


def _controls(rhymes: Sequence[Word], index: int, protocol: Protocol) -> list[Word]:
    """Other couplets' rhymes: one at a fixed offset, or as many of those that follow as fill a panel."""
    count, offset = len(rhymes), protocol.control_offset
    steps = range(1, min(count, PANEL_ITEMS)) if offset is None else [offset]
    others = [rhymes[(index + step) % count] for step in steps if step % count]
    taken = set(rhymes[index].read_as) if protocol.exclude_shared_tokens else set()
    return [word for word in others if word.read_as and taken.isdisjoint(word.read_as)]


def _read(context: Context, couplets: Sequence[_Couplet]) -> list[list[Json]]:
    model, layers = context.model, [*context.layers, context.model.config.layers - 1]
    out = model.run(
        [couplet.ids for couplet in couplets],
        positions=[couplet.positions for couplet in couplets],
        layers=layers,
        residuals=True,
        logits=False,
        cache=False,
    )
    counts = np.array([len(couplet.positions) for couplet in couplets])
    residuals = np.asarray(out.residuals, np.float32)[:, np.arange(counts.max()) < counts[:, None]]
    readings = _readings(context, [couplet for couplet in couplets for _ in couplet.positions], residuals)
    return [
        [
            {
                "distance": len(couplet.ids) - position,
                "read_at": model.tokenizer.show(couplet.ids[position]),
                "line_break": position == couplet.positions[0],
                "within_horizon": len(couplet.ids) - position <= context.options["horizon"],
                **next(readings),
            }
            for position in couplet.positions
        ]
        for couplet in couplets
    ]


def _readings(
    context: Context, owners: Sequence[_Couplet], residuals: Float[np.ndarray, "layer position embed"]
) -> Iterator[Json]:
    """Each position's ranks. The last of `residuals` is the final block's, which the mouth reads."""
    model, layers = context.model, context.layers
    read_as, said_as = (
        _table([each.rhyme.read_as for each in owners]),
        _table([each.rhyme.said_as for each in owners]),
    )
    # A word's `said_as` includes its `read_as`, so one list serves the lens and the mouth.
    others = sorted({token for each in owners for word in each.controls for token in word.said_as})
    column, screened = {token: index for index, token in enumerate(others)}, np.array(others, np.int32)
    lens = score_layers(
        model, context.lens, residuals[:-1], layers, tokens=read_as, screened=screened, top_k=HIT_RANK
    )
    logit = score_layers(model, None, residuals[:-1], layers, tokens=read_as, top_k=HIT_RANK)
    mouth = score(model, residuals[-1], tokens=said_as, screened=screened, top_k=STRICT_RANK)
    seen, spoken = lens.capped_ranks.min(0) < HIT_RANK, mouth.capped_ranks < STRICT_RANK
    for row, couplet in enumerate(owners):
        by_layer = lens.ranks[:, row].min(-1)
        hits = [word for word in couplet.controls if any(seen[row, column[token]] for token in word.read_as)]
        yield {
            "rank": int(by_layer.min()),
            "layer": layers[by_layer.argmin()],
            "logit_rank": int(logit.ranks[:, row].min()),
            "mouth_rank": int(mouth.ranks[row].min()),
            "controls": len(couplet.controls),
            "control_hits": len(hits),
            "control_strict": sum(
                not any(spoken[row, column[token]] for token in word.said_as) for word in hits
            ),
        }


def _table(lists: Sequence[list[int]]) -> np.ndarray:
    """Short rows repeat their own tokens, which leaves their best rank as it is."""
    return np.array([np.resize(row, max(map(len, lists))) for row in lists])
