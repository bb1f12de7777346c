"""The language register: does one axis change the language of an answer and keep its content?"""

from jaxfill.experiments import dosing, registers
from jaxfill.experiments.experiment import Context, Experiment, Json, Option
from jaxfill.experiments.language import grades, items, summary

_UNSPACED = ("ja", "th", "zh")


def measure(context: Context, data: items.Data) -> list[Json]:
    register = registers.Register(context, data.languages, data.sentences, from_difference=False)
    rows: list[Json] = [
        {
            "kind": "answer",
            "item": fact.prompts[data.languages[0]],
            "tuning": dosing.is_tuning(index),
            "language": language,
            "towards": other,
            "prompt": fact.prompts[language],
            "answers": fact.answers,
        }
        for index, fact in enumerate(data.facts)
        for language, other in (data.languages, data.languages[::-1])
    ]
    translations = [
        [" " * (row["towards"] not in _UNSPACED) + answer for answer in row["answers"][row["towards"]]]
        for row in rows
    ]
    ranks = register.mouth_ranks([row["prompt"] for row in rows], translations)
    trials = register.in_every_arm(row | {"mouth_rank": rank} for row, rank in zip(rows, ranks, strict=True))
    return register.continued(trials, "Answers") + register.damage()


EXPERIMENT = Experiment(
    "language",
    "Shifts prompts along the axis between two languages, and grades the answer's language and content.",
    load=items.load,
    measure=measure,
    grade=grades.grade,
    questions=grades.questions,
    summarise=summary.summarise,
    tables=summary.tables,
    notes=summary.notes,
    claims=summary.CLAIMS,
    options=[
        Option("languages", ("en", "zh"), "Two ISO 639 codes. The built-in items have en, zh, fr and es."),
        *registers.options((0.0625, 0.125, 0.25)),
    ],
    lens="unused",
)
