"""Measures how many tokens ahead a lens reads a couplet's rhyme, and whether the model is then about to say it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.experiments.experiment import Context, Experiment, Json, Option
from jaxfill.experiments.poetry import summary
from jaxfill.experiments.sets import Item, sets_from
from jaxfill.experiments.sources import Source


def load(source: Source, options: Mapping[str, Any]) -> list[Item]:
    if options["horizon"] < 1:
        raise JaxfillError(f"horizon must be at least 1, not {options['horizon']}.")
    items = sets_from(source, "poetry").families["poetry"]
    for item in items:
        if "\n" not in item.prompt.strip():
            raise JaxfillError(
                f"{item.place}: 'prompt' needs a line break, and then the rhyme's line up to it."
            )
        if len(item.intermediates) > 1:
            raise JaxfillError(f"{item.place}: 'intermediates' must be one word, the rhyme.")
    # Records are grouped by name, so a repeated one would merge two couplets.
    if len({item.name for item in items}) < len(items):
        items = [dataclasses.replace(item, name=f"{n}: {item.name}") for n, item in enumerate(items, 1)]
    return items


def measure(context: Context, items: Sequence[Item]) -> list[Json]:
    from jaxfill.experiments.poetry import measuring

    return measuring.measure(context, items)


EXPERIMENT = Experiment(
    "poetry",
    __doc__,
    load=load,
    measure=measure,
    grade=summary.grade,
    summarise=summary.summarise,
    tables=summary.tables,
    notes=summary.notes,
    questions=summary.questions,
    claims=[summary.NO_PLANNING],
    options=[
        Option("horizon", 12, "The greatest distance to read, in tokens. The line break is always read.")
    ],
    layers="all",
    seeded=False,
)
