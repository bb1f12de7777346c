"""One row of a table, and what its cells mean: text for a model, a word, or a list of words."""

import ast
import contextlib
import dataclasses
import decimal
import json
import logging
import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.text.display import brief
from jaxfill.text.lines import MAX_PROMPT_CHARS, MAX_TEXT_CHARS, first_invalid

logger = logging.getLogger(__name__)

MAX_WORD_CHARS = 1_000  # In a word, an answer or a name.
MAX_WORDS = 16  # In one list of intermediates.
MAX_ANSWERS = 256

_EXACT_DIGITS = 12  # With more, a float's last digits may be rounding, as in float32's 0.10000000149011612.
# What other programs put in a cell in place of its value.
_STAND_INS = {
    "a spreadsheet's error": r"#(?:NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!|SPILL!|N/A)",
    "the end of a code block": "```",
    "a mark for a missing value": "NA|N/A|n/a|NaN|nan|<NA>",
    "a long number that a spreadsheet has shortened": r"-?\d(?:[.,]\d+)?E\+\d\d",
    "what Excel writes for a script that plain 'CSV' cannot hold, unlike 'CSV UTF-8'": r"\?{2,}",
}
_STAND_IN = re.compile("|".join(f"({pattern})" for pattern in _STAND_INS.values()))
_UNSEEN = re.compile("[\u00a0\u00ad\u200b\u202f\ufeff]")  # No-break and zero-width spaces, and soft hyphens.
_FLOAT = re.compile(r"-?\d+\.\d+")
_NUMBER_WITH_COMMAS = re.compile(r"-?\d+(?:,\d+|(?:,\d{3})+)")

# A list as JSON, Python, NumPy (which prints no commas), R or a word processor writes it.
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|“[^”]*+”|‘[^’]*+’)"""
_ELEMENT = re.compile(rf"{_QUOTED}|-?\d++(?:\.\d++)?")
_ELEMENTS = re.compile(rf"\s*+(?:(?:{_ELEMENT.pattern})(?:[\s,;]++|\Z))*+")
_BRACKETED = re.compile(r"(?:c?\(|[\[{])(.*)[)\]}]", re.DOTALL)
_LIST_OPENING = re.compile(rf"""\[|(?:c?\(|\{{)\s*["'“‘]|\(\s*\d+\s*,|{_QUOTED}\s*[,;]\s*["'“‘]""")


@dataclasses.dataclass(frozen=True)
class Row:
    """The columns that were asked for, under their first names, and a `place` to cite in messages.

    A field that is empty or absent gives "" or (), unless it is `required`.
    """

    place: str
    fields: dict[str, Any]
    untyped: bool = False  # From CSV or TSV, where a number or a missing value is text like any other.

    def text(self, field: str) -> str:
        """A field that must be text. A CSV cell loses the blanks around it."""
        text = self._string(field, self.fields.get(field), MAX_TEXT_CHARS)
        return text.strip() if self.untyped else text

    def prompt(self, field: str) -> str:
        """Text for a model, which is required. It keeps its ending, such as a space or a line break."""
        text = self._string(field, self.fields.get(field), MAX_PROMPT_CHARS)
        self._check(field, text.strip(), required=True)
        return text

    def word(self, field: str, *, required: bool = True, keep_blanks: bool = False) -> str:
        """A word, answer or name, which may be stored as a number."""
        value = self.fields.get(field)
        word = self._word(field, value)
        self._check(field, word.strip(), required)
        if self.untyped and word.lstrip().startswith(("['", '["')):
            raise self.fault(field, f"should be one word, but is the list {brief(word)}")
        return word if keep_blanks and word.strip() and not self.untyped else word.strip()

    def words(self, field: str, *, required: bool = True) -> tuple[str, ...]:
        """A list. One cell may hold it written out, or separated by bars or else by semicolons and commas."""
        value = self.fields.get(field)
        if isinstance(value, str) and _NUMBER_WITH_COMMAS.fullmatch(cell := value.strip()):
            either = f'{cell.replace(",", "|")} or ["{cell}"]'
            raise self.fault(field, f"could be one number or several. Write {either}")
        words = tuple(filter(None, self._list(field, "|;,", MAX_WORDS)))
        if required and not words:
            raise self.fault(field, "is empty")
        return words

    def answers(self, field: str) -> tuple[str, ...]:
        """A required list of alternatives. They may contain commas, so only bars separate them."""
        answers = tuple(filter(None, self._list(field, "|", MAX_ANSWERS)))
        if not answers:
            raise self.fault(field, "is empty")
        return answers

    def fault(self, field: str, problem: str) -> JaxfillError:
        return JaxfillError(f"{self.place}: {field!r} {problem}.")

    def _string(self, field: str, value: Any, limit: int) -> str:
        if not isinstance(value, str):
            if is_empty(value):
                return ""
            raise self.fault(field, f"should be text, but is {brief(value)}")
        if len(value) > limit:
            raise self.fault(field, f"is over the limit of {limit:,} characters")
        if (index := first_invalid(value)) is not None:
            raise self.fault(field, f"is not valid Unicode at character {index + 1}")
        return value

    def _check(self, field: str, text: str, required: bool) -> None:
        if required and not text:
            raise self.fault(field, "is empty")
        if self.untyped and (found := _STAND_IN.fullmatch(text)):
            kind = list(_STAND_INS)[(found.lastindex or 0) - 1]
            raise self.fault(field, f"is {text!r}, {kind}. Correct the cell or, if that is meant, use JSON")

    def _word(self, field: str, value: Any) -> str:
        if isinstance(value, bool):
            raise self.fault(field, f"should be text, but is {value}. Put it in quotes, spelt as you mean it")
        if isinstance(value, int | decimal.Decimal):
            value = str(value)
        elif isinstance(value, float) and not math.isnan(value):
            spelling = f"{value:.{_EXACT_DIGITS}g}"
            if float(spelling) != value or not spelling.replace(".", "").lstrip("-").isdecimal():
                raise self.fault(field, f"is the number {value}, whose spelling is unsure. Store it as text")
            value = spelling
        # A model's text has its accents composed, so an answer with them apart would never match.
        return unicodedata.normalize("NFC", self._string(field, value, MAX_WORD_CHARS))

    def _list(self, field: str, separators: str, most: int) -> tuple[str, ...]:
        value = self.fields.get(field)
        if isinstance(value, str):
            cell = self._string(field, value, most * MAX_WORD_CHARS).strip()
            self._check(field, cell, required=False)
            if _LIST_OPENING.match(cell):
                value = _written_list(cell)
                if value is None:
                    raise self.fault(field, 'is not a list. Write ["one", "two"] or one|two')
            else:
                value = cell.split("|") if "|" in cell else re.split(f"[{separators}]", cell)
        parts = value if isinstance(value, list) else [value]
        if len(parts) > most and sum(not is_empty(part) for part in parts) > most:
            raise self.fault(field, f"is over the limit of {most} words")
        return tuple(self._word(field, part).strip() for part in parts)


def is_empty(value: Any) -> bool:
    """pandas holds a missing value as NaN, even in a column of text."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def restore_whole_numbers(rows: Sequence[Row], file: str) -> None:
    """pandas writes 8 as 8.0 in a column of numbers that has a gap or a fraction. Among words, 8.0 is meant."""
    for field in rows[0].fields if rows[0].untyped else ():
        cells = [row.fields[field].strip() for row in rows]
        whole = [(row, cell) for row, cell in zip(rows, cells, strict=True) if cell.endswith(".0")]
        if whole and all(map(_FLOAT.fullmatch, filter(None, cells))):
            for row, cell in whole:
                row.fields[field] = cell[:-2]
            first = whole[0][1]
            message = "%s: %r holds only numbers, so %s is read as %s. To keep the .0, use text in JSON."
            logger.warning(message, file, field, first, first[:-2])


def warn_of_lookalikes(rows: Sequence[Row]) -> None:
    """Text from a web page or a Mac can look the same as typed text, and yet be other tokens to a model."""
    texts = (
        (row, field, text) for row in rows for field, text in row.fields.items() if isinstance(text, str)
    )
    for row, field, text in (each for each in texts if not each[2].isascii()):
        unseen = _UNSEEN.search(text.strip())
        if unseen or not unicodedata.is_normalized("NFC", text):
            what = f"a {unicodedata.name(unseen[0]).lower()}" if unseen else "an accent apart from its letter"
            logger.warning("%s: %r holds %s. Prompts reach the model as they are.", row.place, field, what)
            return


def _written_list(cell: str) -> list[Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    inside = bracketed[1] if (bracketed := _BRACKETED.fullmatch(cell)) else cell
    if not _ELEMENTS.fullmatch(inside):
        return None
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return [
            each[1:-1] if each[0] in "“‘" else ast.literal_eval(each) for each in _ELEMENT.findall(inside)
        ]
    return None
