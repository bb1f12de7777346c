"""Facts and sentence pairs, from tables with columns for each language."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.experiments import registers
from jaxfill.experiments.language import grades
from jaxfill.experiments.registers import Pair
from jaxfill.experiments.sources import Source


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
    sentences = [(row.prompt(first).strip(), row.prompt(second).strip()) for row in rows]
    return Data(languages, sentences, facts[: source.limit])


def _facts(source: Source, languages: Pair) -> list[Fact]:
    columns = [(f"{code}_{part}", f"{code}_{part}s") for code in languages for part in ("prompt", "answer")]
    rows = source.rows("language-facts", columns)
    facts = [
        Fact(
            {code: row.prompt(f"{code}_prompt").strip() for code in languages},
            {code: list(row.answers(f"{code}_answer")) for code in languages},
        )
        for row in rows
    ]
    placed = zip(rows, facts, strict=True)
    registers.check_distinct((row.place, prompt) for row, fact in placed for prompt in fact.prompts.values())
    return facts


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
