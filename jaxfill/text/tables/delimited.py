"""CSV, TSV and plain text. The header says where the table starts and what separates its cells."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxfill.errors import JaxfillError
from jaxfill.text.display import visible
from jaxfill.text.lines import MAX_TEXT_CHARS, read_lines
from jaxfill.text.tables.columns import Columns
from jaxfill.text.tables.row import Row

logger = logging.getLogger(__name__)

MAX_ROWS_ABOVE_HEADER = 50

_HEADER_CHARS = 2**16  # Any longer line is not a header.
_LIKELY_HEADERS = 3  # Of the first lines, since a title or two may come first.
_WORDS_IN_A_NAME = 3
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_EXCELS_HINT = re.compile(rf'"?sep=([{_SEPARATORS}])"?\s*', re.IGNORECASE)


def text_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """A .txt file has one text on each line, unless it has a header, as Excel's "Text (Tab delimited)" does."""
    first = next((line for line in read_lines(path) if line.strip()), "")
    if columns.only is None or columns.all_in(_cells(first, "\t")) or has_tabbed_header(path, columns):
        yield from delimited_rows(path, columns)
        return
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield Row(f"{path}, line {number}", {columns.only: line.rstrip("\n")})


def has_tabbed_header(path: Path, columns: Columns) -> bool:
    top = itertools.islice(read_lines(path), MAX_ROWS_ABOVE_HEADER + 1)
    tabbed = [line for line in top if "\t" in line and line.strip()]
    return any(columns.all_in(_cells(line, "\t")) for line in tabbed[:_LIKELY_HEADERS])


def delimited_rows(path: Path, columns: Columns) -> Iterator[Row]:
    lines = read_lines(path)
    top = list(itertools.islice(lines, MAX_ROWS_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top) and not any(line.strip() for line in lines):
        return
    index, separator = _find_header(top, columns, path)
    header = _cells(top[index], separator)
    positions = columns.locate(header, f"{path}, line {index + 1}")
    if len(header) == 1 and (above := sum(bool(line.strip()) for line in top[:index])) > 1:
        logger.warning("%s: line %d is the header, so the %d above it are left out.", path, index + 1, above)
    body = _records(itertools.chain(top[index + 1 :], lines), separator, len(header), path, index + 2)
    last_named = max(column for column, name in enumerate(header) if name)
    last_is_required = last_named in (positions[names[0]] for names in columns.required)
    repeated = [name.casefold() for name in header[: last_named + 1]]
    first: tuple[str, int] | None = None
    for place, cells in body:
        width, trimmed = len(cells), [cell.strip() for cell in cells]
        # Files that were joined together repeat their header.
        if not any(trimmed) or [cell.casefold() for cell in trimmed[: last_named + 1]] == repeated:
            continue
        if width != len(header) and any(trimmed[last_named + 1 :]):
            raise _too_wide(place, width, header, separator)
        if last_named in positions.values() and any(trimmed[last_named + 1 : last_named + 2]):
            raise JaxfillError(
                f"{place}: the cell after {header[last_named]!r} is filled, but its column has no name. "
                "Name the column or, if this is a list, write it in one cell as one|two."
            )
        # A stray separator shifts the cells. If the last may be empty, only the other rows' width shows it.
        first = first or (place, width)
        if not last_is_required and width != first[1] and max(width, first[1]) > len(header):
            raise _too_wide(*((place, width) if width > first[1] else first), header, separator)
        cells += [""] * (len(header) - width)
        yield Row(place, {name: cells[column] for name, column in positions.items()}, untyped=True)


def _records(
    lines: Iterator[str], separator: str, width: int, path: Path, first_line: int
) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARS))
    # With one column nothing shows which separator was chosen, and so which commas needed no quotes.
    delimiter = separator if width > 1 else _NO_SEPARATOR
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"{path}, line {first_line + reader.line_num}"
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                problem = f'a cell is over the limit of {MAX_TEXT_CHARS:,} characters. Is a " left open?'
            else:
                problem = f'bad quoting ({visible(str(error))}). Quote the cell and double any " inside.'
            raise JaxfillError(f"{place}: {problem}") from error


def _too_wide(place: str, width: int, header: Sequence[str], separator: str) -> JaxfillError:
    return JaxfillError(
        f"{place}: {width} cells, but the header has {len(header)}. "
        f'Put text that contains {separator!r} in straight "quotes".'
    )


def _find_header(top: Sequence[str], columns: Columns, path: Path) -> tuple[int, str]:
    """Returns the first line that names the required columns, and the separator under which it does.

    Where there is none, it returns the likeliest header, for the error to quote.
    """
    hint, usual = _EXCELS_HINT.fullmatch(top[0]), "," if path.suffix.lower() == ".csv" else "\t"
    separators = hint[1] if hint else usual + _SEPARATORS
    filled = [index for index, line in enumerate(top) if line.strip(f' \n"{_SEPARATORS}')][bool(hint) :]

    def named(index: int, separator: str) -> int:
        return sum(map(bool, _cells(top[index], separator)))

    def separator_of(index: int) -> str | None:
        widths = {
            each: len(cells) for each in separators if columns.all_in(cells := _cells(top[index], each))
        }
        return max(widths, key=widths.__getitem__, default=None)

    found = [(index, separator) for index in filled if (separator := separator_of(index))]
    for place, (index, separator) in enumerate(found):
        if not columns.only:
            return index, separator
        # Where one name is enough, a row of data that holds the word "text" can pass for the header,
        if index and 1 < named(index, separator) <= named(index - 1, separator):
            continue
        # and so can a title such as "Prompts".
        near = filled[filled.index(index) + 1 :][:_LIKELY_HEADERS]
        rivals = [(at, mark) for at, mark in found[place + 1 :] if at in near]
        first = _cells(top[index], separator)
        for at, mark in rivals:
            if _is_truer_header(
                first, _cells(top[at], mark), columns, at == near[0], f"{path}, line {at + 1}"
            ):
                return at, mark
        return index, separator
    candidates = itertools.product(filled[:_LIKELY_HEADERS] or [0], separators)
    return max(candidates, key=lambda candidate: named(*candidate))


def _is_truer_header(first: list[str], later: list[str], columns: Columns, follows: bool, place: str) -> bool:
    """Both lines name the one required column."""
    names = [[cell.casefold() for cell in cells if cell] for cells in (first, later)]
    if names[0] == names[1] or any(len(name.split()) > _WORDS_IN_A_NAME for name in names[1]):
        return False
    first_exact, later_exact = map(columns.first_names_in, (first, later))
    is_title, is_wide = len(names[0]) == 1, len(names[1]) > 1
    if later_exact and ((follows and is_title) or (is_wide and not first_exact)):
        return True
    if first_exact and not (later_exact and is_title and is_wide):
        return False
    raise JaxfillError(
        f"{place}: this could be the header, and so could a line above it. "
        f"Remove any title, or name the column {columns.only!r}."
    )


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line[:_HEADER_CHARS]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]
