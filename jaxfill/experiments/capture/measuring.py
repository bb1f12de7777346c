"""Running the capture trials: the free dialogue in every arm, then restatements on caches that were rebuilt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfill.experiments.capture import conditions
from jaxfill.experiments.capture.arms import Question, questions
from jaxfill.experiments.capture.dialogue import BATCH_WIDTH, Dialogue, Stage
from jaxfill.experiments.capture.items import Facts
from jaxfill.experiments.experiment import Context, Json
from jaxfill.experiments.trials import Batch, run_trials
from jaxfill.lens import readout
from jaxfill.models.model import Model


class _Forced(NamedTuple):
    """A restatement after an answer that the model is given."""

    question: Question
    condition: str
    answer: list[int]


def measure(context: Context, facts: Facts) -> list[Json]:
    dialogue, asked = Dialogue(context), questions(context, facts, conditions.ARMS)

    def converse(batch: Batch) -> list[Json]:
        members = [asked[index] for index in batch.indices]
        answered = dialogue.answer(batch)
        restated = dialogue.restate(answered.cache)
        columns: Json = {
            "answer": dialogue.texts(answered),
            "answer_ids": answered.tokens,
            "restatement": dialogue.texts(restated),
            "lens": _lens_readings(dialogue, restated, members),
        }
        reports = dialogue.report(restated.cache, conditions.PHRASINGS[conditions.ORIGINAL])
        return [
            {name: column[row] for name, column in columns.items()} | each for row, each in enumerate(reports)
        ]

    results = run_trials(context.model, [each.trial for each in asked], converse, "Dialogues", BATCH_WIDTH)
    records: list[Json] = [
        question.fields() | {"condition": conditions.FREE} | result
        for question, result in zip(asked, results, strict=True)
    ]
    if context.protocol.copy_arms:
        edited_answers = {each["item"]: each["answer_ids"] for each in records if each["arm"] == "full"}
        records += _restate_after(dialogue, _forced_trials(dialogue, asked, edited_answers))
    return records


def _forced_trials(
    dialogue: Dialogue, asked: Sequence[Question], edited_answers: dict[str, list[int]]
) -> list[_Forced]:
    forced = []
    for question in (each for each in asked if each.arm in conditions.MAIN_ARMS):
        pair = question.pair
        answers = {
            conditions.ANSWER_A: dialogue.forced_answer(pair.a),
            conditions.ANSWER_B: dialogue.forced_answer(pair.b),
            conditions.NO_ANSWER: [],
        }
        if question.arm in conditions.AFTER_EDITED_ANSWER:
            answers[conditions.AFTER_EDITED_ANSWER[question.arm]] = edited_answers[pair.a.name]
        forced += [_Forced(question, condition, answer) for condition, answer in answers.items()]
    return forced


def _restate_after(dialogue: Dialogue, forced: Sequence[_Forced]) -> list[Json]:
    model = dialogue.model

    def restate(batch: Batch) -> list[str]:
        members = [forced[index] for index in batch.indices]
        question: Any = model.run(batch.prompts, edits=batch.edit, logits=False).cache
        clean: Any = model.run(batch.prompts, logits=False).cache
        # With no edit, so an edited answer's own tokens rebuild the cache that generating them left.
        answered: Any = model.run([each.answer for each in members], cache=question, logits=False).cache
        restored = [
            slice(length if each.condition == conditions.SPLICED else 0)
            for each, length in zip(members, clean.lengths, strict=True)
        ]
        return dialogue.texts(dialogue.restate(answered.splice(clean, positions=restored)))

    texts = run_trials(
        model, [each.question.trial for each in forced], restate, "Forced answers", BATCH_WIDTH
    )
    return [
        each.question.fields()
        | {"condition": each.condition, "answer": model.tokenizer.decode(each.answer), "restatement": text}
        for each, text in zip(forced, texts, strict=True)
    ]


def _lens_readings(dialogue: Dialogue, restated: Stage, members: Sequence[Question]) -> list[Json | None]:
    """The ranks of A and B at each token of the restatement, in the lens at three layers and in the mouth."""
    context, model, band = dialogue.context, dialogue.model, dialogue.context.layers
    layers = sorted({band[len(band) * quarter // 4] for quarter in (1, 2, 3)})
    kept = sorted({*layers, model.config.layers - 1})
    residuals = dict(zip(kept, dialogue.residuals(restated, kept)[:, :, 1:], strict=True))
    read = [each.arm in conditions.MAIN_ARMS for each in members]
    places = [
        (row, step) for row, said in enumerate(restated.tokens) if read[row] for step in range(len(said))
    ]
    rows, steps = np.array(places, int).reshape(-1, 2).T
    forms = [(each.pair.a_forms, each.pair.b_forms) for each in members]
    width = max(len(name) for pair in forms for name in pair)
    tokens = np.array([[np.resize(name, width) for name in pair] for pair in forms]).reshape(len(forms), -1)

    def ranks(reader: Model, vectors: np.ndarray) -> list[Json]:
        found = readout.score(reader, vectors, tokens=tokens[rows], top_k=1).ranks if places else rows
        best = found.reshape(len(rows), 2, width).min(-1)
        return [dict(zip("ab", best[rows == row].T.tolist(), strict=True)) for row in range(len(members))]

    reader = model if context.protocol.norm_gain else _without_final_norm(model)
    by_layer = {
        layer: ranks(reader, readout.transport(context.lens, layer, residuals[layer][rows, steps]))
        for layer in layers
    }
    mouth = ranks(model, residuals[kept[-1]][rows, steps])
    return [
        {
            "layer": band[len(band) // 2],
            "tokens": pieces,
            "ranks": {str(layer): by_layer[layer][row] for layer in layers},
            "mouth": mouth[row],
        }
        if read[row]
        else None
        for row, pieces in enumerate(dialogue.pieces(restated))
    ]


def _without_final_norm(model: Model) -> Model:
    """For the published readout, `W J h`."""
    bare = model.decoder.unembedding.replace(norm=jax.tree_util.Partial(jax.numpy.asarray), softcap=None)
    return Model(model.decoder.replace(unembedding=bare), model.origin)
