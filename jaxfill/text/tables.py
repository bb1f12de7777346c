"""Rows from users' tables: JSON, JSON Lines, CSV, TSV and Parquet, read lazily.

Column names match whatever their case, and whether words are joined by spaces, hyphens or underscores.
Text files are UTF-8, with or without a byte-order mark.
"""

import contextlib
import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.text.display import visible

MAX_JSON_BYTES = 256 * 2**20  # A .json file is parsed whole. The other formats stream, at any size.
MAX_LINE_CHARS = 16 * 2**20
MAX_ROWS_ABOVE_HEADER = 50

Column = str | tuple[str, ...]  # A name, or a name followed by others that it may go by.

_SEPARATORS = ",;\t|"


@dataclasses.dataclass(frozen=True)
class Row:
    """The columns that were asked for, under their first names, and a `place` to cite in messages."""

    place: str
    fields: dict[str, Any]

    def text(self, field: str) -> str:
        """Returns a field that must be text. One that is empty or absent gives ""."""
        value = self.fields.get(field)
        if value is None:
            return ""
        if not isinstance(value, str):
            raise JaxfillError(f"{self.place}: {field!r} should be text, but is {_brief(value)}.")
        return value


def read_rows(path: PathLike, required: Sequence[Column], optional: Sequence[Column] = ()) -> Iterator[Row]:
    """Yields the rows of a table in order, skipping empty ones. The file's extension gives its format.

    A JSON file holds a list of objects, or an object with one such list. Where one column is required,
    plain strings may stand in for the objects.
    """
    path = Path(path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise JaxfillError(f"Cannot tell the format of {path}. Use one of {', '.join(TABLE_SUFFIXES)}.")
    return reader(path, _Columns(required, optional))


def read_lines(path: Path) -> Iterator[str]:
    """Yields a text file's lines with their ends, which are all changed to newlines."""
    with _reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARS:
                raise JaxfillError(f"{path}, line {number}: over the limit of {MAX_LINE_CHARS:,} characters.")
            if "\0" in line:
                raise JaxfillError(f"{path}, line {number}: holds a NUL byte. Save the file as UTF-8 text.")
            yield line


class _Columns:
    """The columns that a caller wants."""

    def __init__(self, required: Sequence[Column], optional: Sequence[Column]) -> None:
        self.required = [(c,) if isinstance(c, str) else c for c in required]
        self.optional = [(c,) if isinstance(c, str) else c for c in optional]

    def all_in(self, header: Iterable[str]) -> bool:
        present = set(map(_normalised, header))
        return all(present.intersection(map(_normalised, names)) for names in self.required)

    def locate(self, header: Sequence[str], place: str) -> dict[str, int]:
        """Returns the position in `header` of each wanted column that is there."""
        present = [_normalised(name) for name in header]
        positions = {}
        for names in self.required + self.optional:
            spellings = list(map(_normalised, names))
            accepted = spellings[:1] if spellings[0] in present else spellings
            found = [i for i, name in enumerate(present) if name in accepted]
            if len(found) > 1:
                choices = _brief([header[i] for i in found])
                raise JaxfillError(f"{place}: more than one column could be {names[0]!r}: {choices}.")
            if found:
                positions[names[0]] = found[0]
            elif names in self.required:
                raise JaxfillError(
                    f"{place}: there is no column {names[0]!r} among {_brief(list(header))}. "
                    "Rename the column, or add a header if there is none."
                )
        return positions


def _normalised(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _brief(value: Any) -> str:
    text = visible(repr(value))
    return text if len(text) <= 200 else f"{text[:200]}..."


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise JaxfillError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except OSError as error:
        raise JaxfillError(f"Cannot read {path}: {error.strerror or error}.") from error


def _json_rows(path: Path, columns: _Columns) -> Iterator[Row]:
    with _reading(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise JaxfillError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for .json. Use .jsonl.")
        document = _parse_json(path.read_text(encoding="utf-8-sig"), path)
    if isinstance(document, dict):
        document = _list_in(document, columns, path)
    if not isinstance(document, list):
        raise JaxfillError(f"{path} should hold a list, but holds {_brief(document)}.")
    yield from _record_rows(((f"{path}, item {n}", item) for n, item in enumerate(document, 1)), columns)


def _list_in(document: dict[str, Any], columns: _Columns, path: Path) -> list[Any]:
    """Finds the rows in an object such as {"items": [...]} or {"id": [...], "text": [...]}."""
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if len(columns.required) == 1 and columns.all_in(document):
        name = columns.required[0][0]
        value = list(document.values())[columns.locate(list(document), str(path))[name]]
        return value if isinstance(value, list) else [document]
    if len(lists) != 1:
        raise JaxfillError(f"{path} should hold one list of rows, but has the keys {_brief(list(document))}.")
    return next(iter(lists.values()))


def _json_line_rows(path: Path, columns: _Columns) -> Iterator[Row]:
    lines = ((n, line) for n, line in enumerate(read_lines(path), start=1) if line.strip())
    return _record_rows(((f"{path}, line {n}", _parse_json(line, path, n)) for n, line in lines), columns)


def _parse_json(text: str, path: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        rule = "A .json file holds one value, and a .jsonl file one on each line"
        raise JaxfillError(
            f"{path}, line {line or error.lineno}, column {error.colno}: invalid JSON ({error.msg}). {rule}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise JaxfillError(f"{path}, line {line or 1}: invalid JSON ({error}).") from error


def _record_rows(records: Iterable[tuple[str, Any]], columns: _Columns) -> Iterator[Row]:
    for place, record in records:
        if isinstance(record, str) and len(columns.required) == 1:
            yield Row(place, {columns.required[0][0]: record})
        elif record and isinstance(record, dict):
            values = list(record.values())
            yield Row(place, {name: values[i] for name, i in columns.locate(list(record), place).items()})
        elif record not in (None, {}):
            raise JaxfillError(f"{place}: expected an object with named fields, but got {_brief(record)}.")


def _delimited_rows(path: Path, columns: _Columns) -> Iterator[Row]:
    lines = read_lines(path)
    top = list(itertools.islice(lines, MAX_ROWS_ABOVE_HEADER + 1))
    if not "".join(top).strip():
        return
    header_index, separator = _find_header(top, columns, "\t" if path.suffix.lower() == ".tsv" else ",")
    header = _cells(top[header_index], separator)
    positions = columns.locate(header, f"{path}, line {header_index + 1}")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    body = itertools.chain(top[header_index + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        place = f"{path}, line {header_index + reader.line_num + 2}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise JaxfillError(
                f'{place}: bad quoting ({visible(str(error))}). Quote the cell and double any " inside.'
            ) from error
        if any(cells[len(header) :]):
            raise JaxfillError(
                f"{place}: {len(cells)} cells, but the header has {len(header)}. "
                f'Put text that contains {separator!r} in "quotes".'
            )
        if any(cells) and cells != header:  # Files that were joined together repeat their header.
            cells += [""] * (len(header) - len(cells))
            yield Row(place, {name: cells[i] for name, i in positions.items()})


def _find_header(top: Sequence[str], columns: _Columns, usual: str) -> tuple[int, str]:
    """Returns the first line that names the required columns, and the separator under which it does.

    Where there is none, it returns the likeliest header, for the error to quote.
    """
    candidates = [(index, separator) for index in range(len(top)) for separator in usual + _SEPARATORS]
    for index, separator in candidates:
        cells = _cells(top[index], separator)
        above = _cells(top[index - 1], separator) if index else []
        # Under a row as full as itself, a line is data that happens to hold a word such as "text".
        if columns.all_in(cells) and not 1 < sum(map(bool, cells)) <= sum(map(bool, above)):
            return index, separator
    first = next(index for index, line in enumerate(top) if line.strip())
    return first, max(usual + _SEPARATORS, key=top[first].count)


def _cells(line: str, separator: str) -> list[str]:
    head = line[: csv.field_size_limit()]  # Any longer line is not a header.
    return [cell.strip() for cell in next(csv.reader([head], delimiter=separator, skipinitialspace=True))]


def _parquet_rows(path: Path, columns: _Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with _reading(path), path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            header = table.schema_arrow.names
            stored = {name: header[i] for name, i in columns.locate(header, str(path)).items()}
            batches = table.iter_batches(batch_size=1024, columns=list(stored.values()))
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, start=1):
                yield Row(f"{path}, row {number}", {name: record[key] for name, key in stored.items()})
    except pyarrow.ArrowException as error:
        raise JaxfillError(f"{path} is not a valid Parquet file: {visible(str(error))}") from error


_READERS: dict[str, Callable[[Path, _Columns], Iterator[Row]]] = {
    ".json": _json_rows,
    ".jsonl": _json_line_rows,
    ".ndjson": _json_line_rows,
    ".csv": _delimited_rows,
    ".tsv": _delimited_rows,
    ".parquet": _parquet_rows,
}
TABLE_SUFFIXES = tuple(_READERS)
