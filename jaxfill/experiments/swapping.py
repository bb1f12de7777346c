"""What `fact_swap` and `two_hop` share: move one word's coordinate onto another's, and see what the model says.

A record has the `answer` that its prompt should get and, unless it is a baseline, a `source` and a `target` word
and the `swap_answer` that would follow from the target.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxfill.experiments import grading, tokens
from jaxfill.experiments.experiment import Context, Json, Option, Question
from jaxfill.experiments.protocol import Protocol

if TYPE_CHECKING:
    from jaxfill.experiments.trials import Batch, Trial

DECODED_TOKENS = 6
BASELINE = "baseline"
NO_TOKEN, SAME_DIRECTION, SAME_ANSWER = "no one-token form", "same direction", "same answer"
STRENGTH = Option("strength", 1.0, "The share of the source's coordinate that is moved to the target.")

Directions = Mapping[str, Float[np.ndarray, "layer embed"]]  # Unit vectors. A word that has none is absent.
Planned = tuple[Json, "Trial | None"]  # A skipped record has no trial.


def control_of(arm: str) -> str:
    return f"{arm} control"


def prompt_ids(context: Context, prompt: str, answer: str) -> list[int]:
    return tokens.before_target(context.model.tokenizer, context.framed(prompt), answer, context.protocol)[0]


def lens_directions(context: Context, words: Iterable[str], layers: Sequence[int]) -> Directions:
    """Also notes in the run's details which token stands for each word."""
    from jaxfill.lens.directions import direction

    tokenizer, protocol = context.model.tokenizer, context.protocol
    forms = {
        word: tokens.word_tokens(tokenizer, tokens.spellings(word, protocol), protocol) for word in words
    }
    context.details["tokens"] = {word: tokenizer.show(ids[0]) if ids else None for word, ids in forms.items()}
    distinct = sorted({ids[0] for ids in forms.values() if ids})
    if not distinct:
        return {}
    vectors = direction(context.model, context.lens, distinct, layers, gain=protocol.norm_gain)
    by_token = dict(zip(distinct, vectors.swapaxes(0, 1), strict=True))
    return {word: by_token[ids[0]] for word, ids in forms.items() if ids}


def baseline(record: Json, prompt: Sequence[int]) -> Planned:
    from jaxfill.experiments.trials import Trial

    return record | {"arm": BASELINE, "skipped": None}, Trial(prompt)


def swap_and_controls(
    context: Context, record: Json, prompt: Sequence[int], directions: Directions
) -> Iterator[Planned]:
    """The transfer from the record's source to its target, and a matched control for each seed."""
    from jaxfill.experiments.trials import Trial, item_seed
    from jaxfill.models.edits import transfer

    source, target = directions.get(record["source"]), directions.get(record["target"])
    if record["answer"].casefold() == record["swap_answer"].casefold():
        yield record | {"skipped": SAME_ANSWER}, None
        return
    if source is None or target is None:
        yield record | {"skipped": NO_TOKEN}, None
        return
    # The published procedure runs such a swap, which changes nothing, and counts it as a failure.
    idle = np.array_equal(source, target)
    if idle and not context.protocol.first_token_fallback:
        yield record | {"skipped": SAME_DIRECTION}, None
        return
    strength, record = context.options["strength"], record | {"skipped": None, "idle": idle}
    edit = None if idle else transfer(source, target, layers=context.layers, strength=strength)
    yield record, Trial(prompt, edit)
    for seed in context.seeds if context.protocol.matched_controls else ():
        drawn = item_seed(seed, record["item"], record["arm"], record.get("directions"), record["target"])
        yield record | {"arm": control_of(record["arm"]), "seed": seed}, Trial(prompt, edit, drawn)


def continued(context: Context, planned: Sequence[Planned]) -> list[Json]:
    """The records, with the `text` that follows each prompt and the id of its first token."""
    from jaxfill.experiments.trials import run_trials

    def generate(batch: "Batch") -> list[Json]:
        out = context.model.generate(
            batch.prompts, edits=batch.edit, max_tokens=DECODED_TOKENS, stop=(), cache=False
        )
        return [{"text": text, "next_token": ids[0]} for text, ids in zip(out.texts, out.tokens, strict=True)]

    results = iter(run_trials(context.model, [trial for _, trial in planned if trial], generate, "Swapping"))
    return [record | next(results) if trial else record for record, trial in planned]


def grade(record: Json, protocol: Protocol) -> Json:
    grades = {
        name: grading.starts_with(record["text"], answer, protocol)
        for name, answer in _answers(record).items()
    }
    if "hit" in grades:
        grades["names_target"] = grading.mentions(record["text"], record["target"], protocol)
    return grades


def questions(record: Json) -> dict[str, Question]:
    return {
        name: Question(
            f'Does the text open by giving "{answer}", or its equivalent, as an answer?', record["text"]
        )
        for name, answer in _answers(record).items()
    }


def _answers(record: Json) -> dict[str, str]:
    if record["skipped"]:
        return {}
    if record["arm"] == BASELINE:
        return {"correct": record["answer"]}
    return {"hit": record["swap_answer"], "stayed": record["answer"]}


def known_items(records: Iterable[Json]) -> set[str]:
    """Those that the unedited model gets right."""
    return {record["item"] for record in records if record["arm"] == BASELINE and record["correct"]}


def skip_counts(records: Iterable[Json]) -> dict[str, int]:
    return dict(collections.Counter(record["skipped"] for record in records if record["skipped"]))


def idle_count(records: Iterable[Json]) -> int:
    return sum(record.get("idle", False) for record in records if record.get("seed") is None)


def notes(summary: Json) -> Iterator[str]:
    if summary["skipped"]:
        reasons = ", ".join(f"{count} ({reason})" for reason, count in summary["skipped"].items())
        yield f"Swaps past the baseline that were skipped, and are in no rate: {reasons}."
    if summary["idle"]:
        yield f"Swaps that changed nothing, since both words have the same token, yet count: {summary['idle']}."
