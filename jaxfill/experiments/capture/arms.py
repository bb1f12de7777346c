"""The edits that a question is read under, as trials."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfill.experiments.capture.dialogue import Dialogue
from jaxfill.experiments.capture.items import Facts, Pair
from jaxfill.experiments.experiment import Context, Json
from jaxfill.experiments.tokens import word_tokens
from jaxfill.experiments.trials import Trial, item_seed
from jaxfill.lens.directions import direction
from jaxfill.models import edits


class Question(NamedTuple):
    """One item's question in one arm."""

    pair: Pair
    arm: str
    seed: int | None
    trial: Trial

    def fields(self) -> Json:
        return self.pair.fields() | {"arm": self.arm, "seed": self.seed}


def questions(context: Context, facts: Facts, arms: Sequence[str]) -> list[Question]:
    """Every usable item in every arm, and in the control once for each seed. Notes which were skipped."""
    model, protocol, band = context.model, context.protocol, list(context.layers)
    pairs, context.details["skipped"] = facts.paired(
        lambda name: word_tokens(model.tokenizer, [name], protocol)
    )
    if not pairs:
        return []
    tokens = [forms[0] for pair in pairs for forms in (pair.a_forms, pair.b_forms)]
    vectors = direction(model, context.lens, tokens, band, gain=protocol.norm_gain)
    half = len(band) // 2
    spans = {"none": slice(0), "full": slice(None), "half1": slice(half), "half2": slice(half, None)}
    random_transfers = {seed: _random_transfer(seed, band, model.config.embed) for seed in context.seeds}

    dialogue, asked = Dialogue(context), []
    for index, pair in enumerate(pairs):
        prompt, source, target = dialogue.question(pair.a), vectors[:, 2 * index], vectors[:, 2 * index + 1]
        transfers = {
            arm: edits.transfer(source[span], target[span], layers=band[span]) if band[span] else None
            for arm, span in spans.items()
        }
        asked += [
            Question(pair, arm, None, Trial(prompt, transfers[arm])) for arm in arms if arm != "control"
        ]
        for seed in context.seeds if "control" in arms else ():
            matched = Trial(prompt, transfers["full"], item_seed(seed, pair.a.name))
            control = matched if protocol.matched_controls else Trial(prompt, random_transfers[seed])
            asked.append(Question(pair, "control", seed, control))
    return asked


def _random_transfer(seed: int, band: list[int], embed: int) -> edits.Edit:
    """The published control: one pair of Gaussian directions a layer for all items, whatever the edit's size."""
    source, target = np.random.default_rng(seed).standard_normal((2, len(band), embed))
    return edits.transfer(source, target, layers=band)
