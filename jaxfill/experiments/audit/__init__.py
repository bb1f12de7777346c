"""The mouth audit: what a lens reads that is not already in the model's next-token distribution."""

from collections.abc import Sequence

from jaxfill.experiments.audit import tables, verdicts
from jaxfill.experiments.experiment import Context, Experiment, Json, Option
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.sets import Sets, sets_from

NAME = "audit"


def _measure(context: Context, sets: Sets) -> list[Json]:
    from jaxfill.experiments.audit.measuring import measure

    return measure(context, sets)


def _summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    from jaxfill.experiments.audit.summary import summarise

    return summarise(records, protocol, seed)


EXPERIMENT = Experiment(
    NAME,
    "How often each lens reads a word that the model is not about to say, against a permutation floor.",
    load=lambda source, options: sets_from(source, options["families"]),
    measure=_measure,
    summarise=_summarise,
    tables=tables.sections,
    notes=tables.notes,
    claims=verdicts.CLAIMS,
    options=[Option("families", None, "Such as typo,multihop. By default, all in the sets.")],
    lens="optional",
    layers="all",
    seeded=False,
)
