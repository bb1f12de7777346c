"""Swaps the unspoken middle step of a two-hop question, and compares that with swapping the answer itself."""

from jaxfill.experiments import swapping
from jaxfill.experiments.experiment import Experiment, Option
from jaxfill.experiments.two_hop import summary
from jaxfill.experiments.two_hop.design import KINDS, load
from jaxfill.experiments.two_hop.measuring import measure

EXPERIMENT = Experiment(
    "two_hop",
    __doc__,
    load=load,
    measure=measure,
    grade=swapping.grade,
    summarise=summary.summarise,
    tables=summary.tables,
    notes=summary.notes,
    questions=swapping.questions,
    claims=[summary.INTERMEDIATE, summary.ANSWER_TOKEN],
    options=[
        swapping.STRENGTH,
        Option("directions", KINDS, "The kinds of direction to swap along. The last two are slow to make."),
        Option("absent_word", "piano", "The null arm's source. No prompt may contain it."),
    ],
    layers="all",
)
