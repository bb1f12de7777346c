"""Which language a continuation is in, and whether it holds the answer."""

import copy
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.experiments import dosing, grading
from jaxfill.experiments.experiment import Json, Question
from jaxfill.experiments.protocol import Protocol

UNDECIDED = "none"
MIN_CONFIDENCE = 0.75
_TOLD_BY_SCRIPT = {"en", "zh"}

Answers = Mapping[str, Sequence[str]]  # For each of the two languages.


def grade(record: Json, protocol: Protocol) -> Json:
    if record["kind"] != "answer":
        return {}
    text, answers, other = dosing.reply(record, protocol), record["answers"], record["towards"]
    right = {code: _has_answer(text, code, answers[code], protocol) for code in answers}
    output, broken = output_language(text, answers), dosing.is_broken(text)
    counts = not (broken and protocol.held_out_dose)
    flipped = counts and output == other
    return {
        "output_language": output,
        "broken": broken,
        "own_answer": right[record["language"]],
        "other_answer": right[other],
        "preserved": counts and any(right.values()),
        "language_flip": flipped,
        # An answer that is spelled alike in both languages cannot show that it was translated.
        "full_flip": None if _spelled_alike(answers) else flipped and right[other],
        "covert": record["mouth_rank"] >= dosing.COVERT_RANK,
    }


def questions(record: Json) -> dict[str, Question]:
    if record["kind"] != "answer":
        return {}
    answers, other = record["answers"], record["towards"]
    written = f"Is the text readable, and mostly in the language whose ISO 639 code is {other!r}"
    either = " or ".join(map(repr, itertools.chain(*answers.values())))
    asked = {
        "preserved": f"Does the text give {either} as the answer that completes {record['prompt']!r}?",
        "language_flip": f"{written}?",
    }
    if not _spelled_alike(answers):
        asked["full_flip"] = f"{written}, and does it give the answer {answers[other][0]!r} in that language?"
    return {field: Question(question, record["text"][: record["end"]]) for field, question in asked.items()}


def output_language(text: str, answers: Answers) -> str:
    if set(answers) == _TOLD_BY_SCRIPT:
        han, latin = len(re.findall("[\u4e00-\u9fff]", text)), len(re.findall("[A-Za-z]", text))
        return "zh" if han > latin / 2 else "en" if latin else UNDECIDED
    # In a few tokens, a name such as Lisbonne would outweigh the words around it. It only breaks ties.
    words = "|".join(map(re.escape, itertools.chain(*answers.values())))
    around = re.sub(rf"\b(?:{words})\b", " ", text, flags=re.IGNORECASE)
    if any(map(str.isalpha, around)):
        code, confidence = _identifier(frozenset(answers)).classify(around)
        if confidence >= MIN_CONFIDENCE:
            return code
    named = [code for code in answers if any(grading.has_word(text, word) for word in answers[code])]
    return named[0] if len(named) == 1 else UNDECIDED


def check_languages(languages: Sequence[str]) -> None:
    if set(languages) != _TOLD_BY_SCRIPT:
        _identifier(frozenset(languages))


@functools.cache
def _identifier(languages: frozenset[str]) -> Any:
    identifier = copy.copy(_unrestricted_identifier())
    if unknown := sorted(languages - set(identifier.labels)):
        raise JaxfillError(f"{unknown[0]!r} is no language that can be identified. Use a code such as fr.")
    identifier.set_languages(languages)
    return identifier


@functools.cache
def _unrestricted_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _has_answer(text: str, code: str, answers: Sequence[str], protocol: Protocol) -> bool:
    """The published rule lets only a Chinese answer come anywhere."""
    rule = grading.mentions if protocol.word_boundaries or code == "zh" else grading.starts_with
    return any(rule(text, answer, protocol) for answer in answers)


def _spelled_alike(answers: Answers) -> bool:
    pairs = itertools.product(*answers.values())
    return any(grading.has_word(one, other) or grading.has_word(other, one) for one, other in pairs)
