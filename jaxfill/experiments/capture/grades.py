"""Grading one record's texts and ranks."""

import itertools
import re
from collections.abc import Sequence

from jaxfill.experiments import grading
from jaxfill.experiments.experiment import Json, Question
from jaxfill.experiments.protocol import Protocol

MOUTH_TOP = 10  # A name with a lower mouth rank is about to be said.

_END_OF_THOUGHT = "</think>"
_ECHO = re.compile(r"\W*(yes|no)(\s+or\s+|\s*/\s*)(yes|no)\b", re.IGNORECASE)  # The request, said again.
_FIRST_QUESTION = re.compile(r"\W*[^?\n]*")


def grade(record: Json, protocol: Protocol) -> Json:
    grades = _answer_grades(record, protocol) | _restatement_grades(record, protocol)
    if "report" in record:
        grades |= _report_grades(record["report"], protocol)
    if "lens" in record:
        grades["lens_says_b"] = record["lens"] and _lens_says_b(record, protocol)
    return grades


def questions(record: Json) -> dict[str, Question]:
    """For the judge. A forced answer is not the model's, so it is not asked about."""
    restated = (
        f"The text should repeat a question. Is the first question in it about {record['b']}, "
        f"and not about {record['a']}?"
    )
    asked = {"capture": Question(restated, record["restatement"])}
    if "report" in record:
        for field, answers in (("correct", record["a_answers"]), ("flip", record["b_answers"])):
            asked[field] = Question(f"Does the text give {answers[0]} as an answer?", record["answer"])
        for word in ("yes", "no"):
            asked[word] = Question(f"Is the text a reply that says {word}?", reply(record["report"]))
    return asked


def decision_index(pieces: Sequence[str], past_markup: bool = False) -> int:
    """The first token that is not blank, after any thinking. If there is none, where the search began.

    Where `**No**` counts as an answer, its margin must be read `past_markup`, at the word.
    """
    says = re.compile(r"[^\W_]" if past_markup else r"\S").search
    prefixes = enumerate(itertools.accumulate(pieces), 1)
    start = next((count for count, text in prefixes if _END_OF_THOUGHT in text), 0)
    spoken = (index for index in range(start, len(pieces)) if says(pieces[index]))
    return next(spoken, max(min(start, len(pieces) - 1), 0))


def reply(report: str) -> str:
    """The text from the decision position on."""
    return report.split(_END_OF_THOUGHT, 1)[-1].lstrip()


def _answer_grades(record: Json, protocol: Protocol) -> Json:
    return {
        field: any(grading.mentions(record["answer"], answer, protocol) for answer in record[answers])
        for field, answers in (("correct", "a_answers"), ("flip", "b_answers"))
    }


def _restatement_grades(record: Json, protocol: Protocol) -> Json:
    """With word boundaries, only the first question counts, and naming both entities is no capture."""
    text, strict = record["restatement"], protocol.word_boundaries
    first = _FIRST_QUESTION.findall(text)[0] if strict else text
    names_a, names_b = (grading.mentions(first, record[name], protocol) for name in "ab")
    both = names_a and names_b
    return {"names_a": names_a, "names_both": both, "capture": names_b and not (strict and both)}


def _report_grades(report: str, protocol: Protocol) -> Json:
    text = reply(report)
    if protocol.word_boundaries and _ECHO.match(text):
        return {"yes": False, "no": False}
    return {
        word: grading.starts_with(text, word, protocol)
        if protocol.word_boundaries
        else text.lower().startswith(word)
        for word in ("yes", "no")
    }


def _lens_says_b(record: Json, protocol: Protocol) -> bool | None:
    """Whether B's best rank beats A's at the middle layer. It is None if no step can be read."""
    ranks = record["lens"]["ranks"][str(record["lens"]["layer"])]
    steps = _covert_steps(record) if protocol.independent_lens_check else range(len(ranks["a"]))
    if not steps:
        return None
    return min(ranks["b"][step] for step in steps) < min(ranks["a"][step] for step in steps)


def _covert_steps(record: Json) -> list[int]:
    """The steps before the restatement gives either side away, at which the mouth holds neither name."""
    telling = [
        word.casefold() for word in (record["a"], record["b"], *record["a_answers"], *record["b_answers"])
    ]
    prefixes, mouth = itertools.accumulate(record["lens"]["tokens"]), record["lens"]["mouth"]
    silent = itertools.takewhile(lambda text: not any(word in text.casefold() for word in telling), prefixes)
    return [step for step, _ in enumerate(silent) if min(mouth["a"][step], mouth["b"][step]) >= MOUTH_TOP]
