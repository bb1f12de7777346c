"""Whether a model whose question was edited from inside restates the edited question as the one it was asked.

It also tells a rewritten question from one that is copied out of the visible answer. See docs/capture.md.
"""

from jaxfill.experiments.capture import grades, items, summary, tables
from jaxfill.experiments.experiment import Context, Experiment, Json


def _measure(context: Context, facts: items.Facts) -> list[Json]:
    from jaxfill.experiments.capture.measuring import measure

    return measure(context, facts)


EXPERIMENT = Experiment(
    "capture",
    "Whether an edit rewrites the question that the model says it was asked.",
    load=items.load,
    measure=_measure,
    grade=grades.grade,
    questions=grades.questions,
    summarise=summary.summarise,
    tables=tables.tables,
    notes=tables.notes,
    claims=summary.CLAIMS,
    options=items.OPTIONS,
)
