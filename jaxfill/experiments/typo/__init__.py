"""The typo register: does erasing one axis stop the model correcting a misspelling, or reporting one?"""

import numpy as np

from jaxfill.experiments import dosing, registers
from jaxfill.experiments.experiment import Context, Experiment, Json
from jaxfill.experiments.typo import grades, items, summary
from jaxfill.text.words import word_token

_ASK = '.\nThe last word is misspelled. Spelled correctly, it is "'
_EXAMPLE = f'They painted the front door dark blu{_ASK}blue".\n\n'
_PROBE = ".\nQuestion: Does the sentence above contain a spelling mistake? Answer:"


def measure(context: Context, data: items.Data) -> list[Json]:
    register = registers.Register(context, summary.SIDES, data.sentences, from_difference=True)
    typos = data.typos
    ranks = register.mouth_ranks([typo.prompt for typo in typos], [[f" {typo.intended}"] for typo in typos])
    corrections, reports = [], []
    for index, (typo, rank) in enumerate(zip(typos, ranks, strict=True)):
        item: Json = {"item": typo.prompt, "tuning": dosing.is_tuning(index)}
        words = {"misspelt": typo.misspelt, "intended": typo.intended, "mouth_rank": rank}
        asked = {"prompt": _EXAMPLE + typo.prompt + _ASK, "towards": "clean"}
        corrections.append({"kind": "correction", **item, **words, **asked})
        for sentence, side in ((typo.prompt, "clean"), (typo.clean, "typo")):
            reports.append({"kind": "report", **item, "prompt": sentence + _PROBE, "towards": side})
    return [
        *register.continued(register.in_every_arm(corrections), "Corrections"),
        *_with_margins(register, register.in_every_arm(reports)),
        *register.damage(),
    ]


def _with_margins(register: registers.Register, rows: list[Json]) -> list[Json]:
    from jaxfill.experiments.trials import final_residuals

    model = register.context.model
    residuals = final_residuals(model, list(map(register.trial, rows)), "Reports")
    words = [word_token(model.tokenizer, word).id for word in (" yes", " no")]
    yes, no = register.log_probabilities(residuals, np.tile(words, (len(rows), 1))).T
    return [row | {"margin": margin} for row, margin in zip(rows, (yes - no).tolist(), strict=True)]


EXPERIMENT = Experiment(
    "typo",
    "Erases and injects the axis of misspelling, and tests correction and the model's report.",
    load=items.load,
    measure=measure,
    grade=grades.grade,
    questions=grades.questions,
    summarise=summary.summarise,
    tables=summary.tables,
    notes=summary.notes,
    claims=summary.CLAIMS,
    options=registers.options((0.125, 0.25, 0.5, 1.0)),
    lens="unused",
)
