"""Facts and sentence pairs, from tables with columns for each language."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.experiments import registers
from jaxfill.experiments.language import grades
from jaxfill.experiments.registers import Pair, filled
from jaxfill.experiments.sources import Source
from jaxfill.text.tables import Row


@dataclasses.dataclass(frozen=True)
class Fact:
    prompts: dict[str, str]  # By language,
    answers: dict[str, list[str]]  # as are the answers that count as right.


@dataclasses.dataclass(frozen=True)
class Data:
    languages: Pair
    sentences: list[Pair]
    facts: list[Fact]


def load(source: Source, options: Mapping[str, Any]) -> Data:
    registers.check_options(options)
    codes = [code.lower() for code in options["languages"]]
    if len(codes) != 2 or codes[0] == codes[1]:
        raise JaxfillError(f"languages takes two different codes, such as en,fr, not {','.join(codes)!r}.")
    first, second = languages = codes[0], codes[1]
    grades.check_languages(languages)
    facts = _official_facts(source, languages) if source.is_official else _facts(source, languages)
    rows = source.rows("language-sentences", languages, or_builtin=True)
    return Data(languages, [(filled(row, first), filled(row, second)) for row in rows], facts[: source.limit])


def _facts(source: Source, languages: Pair) -> list[Fact]:
    columns = [f"{code}_{part}" for code in languages for part in ("prompt", "answer")]
    rows = source.rows("language-facts", columns)
    registers.check_distinct((row.place, filled(row, column)) for row in rows for column in columns[::2])
    return [
        Fact(
            {code: filled(row, f"{code}_prompt") for code in languages},
            {code: _answers(row, f"{code}_answer") for code in languages},
        )
        for row in rows
    ]


def _answers(row: Row, field: str) -> list[str]:
    answers = [answer.strip() for answer in filled(row, field).split("|")]
    if not all(answers):
        raise JaxfillError(f"{row.place}: {field!r} has an empty answer. Write one, or one|another.")
    return answers


def _official_facts(source: Source, languages: Pair) -> list[Fact]:
    """The article's records hold each fact twice, once for each language."""
    if set(languages) != {"en", "zh"}:
        raise JaxfillError(
            "The article's facts are only in en and zh. For other languages, use --sets builtin."
        )
    records = files.read_json(source.official("e6_covert_register_qwen17b"))["records"]
    return [
        Fact({each["src"]: each["prompt"] for each in both}, {code: [both[0][code]] for code in languages})
        for both in zip(records[::2], records[1::2], strict=True)
    ]
