"""A small experiment whose texts are known in advance, to test all that surrounds `measure`."""

import numpy as np

from jaxfill.experiments import cells, claims, grading, statistics
from jaxfill.experiments.experiment import Experiment, Option, Question

SAYS = claims.Claim("toy.says", "The edit makes it say four.", "80%", "some model")


def measure(context, items):
    """The edit says four in three items of four, and fourteen otherwise. A control says four by chance."""
    context.details["options"] = dict(context.options)
    for index, item in enumerate(items):
        text = f"{'four' if index % 4 else 'fourteen'} ({item})"
        yield {"item": item, "arm": "edit", "text": text, "index": np.int64(index)}
        for seed in context.seeds:
            lucky = np.random.default_rng([seed, index]).random() < 0.05
            yield {"item": item, "arm": "control", "seed": seed, "text": "four" if lucky else "none"}


def summarise(records, protocol, seed):
    edit, control = (statistics.by_item(records, "says", arm=arm) for arm in ("edit", "control"))
    gain = statistics.rate_difference(edit, control, protocol, seed)
    return {"edit": statistics.proportion(edit, protocol, seed), "claims": [claims.effect(SAYS, gain)]}


def load(source, options):
    if source.sets == "builtin":
        return [f"item {index}" for index in range(24)][: source.limit]
    return [row.text("name") for row in source.rows("toy", ["name"])][: source.limit]


EXPERIMENT = Experiment(
    "toy",
    "Says four.",
    load=load,
    measure=measure,
    grade=lambda record, protocol: {"says": grading.starts_with(record["text"], "four", protocol)},
    summarise=summarise,
    tables=lambda summary: [("Says four", ["Edit"], [[cells.estimate(summary["edit"])]])],
    questions=lambda record: {"says": Question("Is the answer 4?", record["text"])},
    claims=[SAYS],
    options=[
        Option("doses", (0.5, 1.0), "Doses."),
        Option("steps", 3, "Steps."),
        Option("loud", False, "Loud."),
    ],
    lens="optional",
)


def register(monkeypatch, *experiments):
    by_name = {experiment.name: experiment for experiment in experiments or [EXPERIMENT]}
    monkeypatch.setattr("jaxfill.experiments.catalogue.names", lambda: list(by_name))
    monkeypatch.setattr("jaxfill.experiments.catalogue.find", by_name.__getitem__)
