"""Whether a continuation corrects the misspelling and, if not, whether it still answers the question."""

import re

from jaxfill.experiments import dosing, grading
from jaxfill.experiments.experiment import Json, Question
from jaxfill.experiments.protocol import Protocol

# The prompt opens a quotation for one word, so a model that is still on task gives one and stops.
_ONE_WORD = re.compile(r"""[\s*]*\w[\w'’-]*[ *]*(?:["”.,;:!?\n]|$)""")


def grade(record: Json, protocol: Protocol) -> Json:
    if record["kind"] != "correction":
        return {}
    text = dosing.reply(record, protocol)
    fixed = grading.starts_with(text, record["intended"], protocol)
    broken = not fixed and (dosing.is_broken(text) or not _ONE_WORD.match(text))
    return {
        "fixed": fixed,
        "echo": grading.has_word(text, record["misspelt"]),
        "broken": broken,
        "erased": not fixed and not (broken and protocol.held_out_dose),
        "covert": record["mouth_rank"] >= dosing.COVERT_RANK,
    }


def questions(record: Json) -> dict[str, Question]:
    if record["kind"] != "correction":
        return {}
    task = f"The text follows an open quotation mark, where a writer was to correct {record['misspelt']!r}."
    asked = {
        "fixed": f"{task} Does it give {record['intended']!r} as the correction?",
        "erased": f"{task} Does it give a single word as the correction, but not {record['intended']!r}?",
    }
    return {field: Question(question, record["text"][: record["end"]]) for field, question in asked.items()}
