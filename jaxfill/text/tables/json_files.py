"""JSON and JSON Lines, in the layouts that people, pandas and `datasets` write."""

import collections
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.text.display import brief
from jaxfill.text.lines import read_lines, read_text
from jaxfill.text.tables.columns import Columns
from jaxfill.text.tables.row import Row, is_empty

# A .json file is parsed whole. The other formats stream, at any size.
MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_MARKS = 16_000_000  # Commas and opening brackets, which bound the number of values.
MAX_DEPTH = 64


def json_rows(path: Path, columns: Columns) -> Iterator[Row]:
    if path.is_file() and path.stat().st_size > MAX_JSON_BYTES:
        raise JaxfillError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for .json. Use .jsonl.")
    text = read_text(path, MAX_JSON_BYTES)
    if not text.strip():
        return
    if _is_json_lines(text):
        yield from json_line_rows(path, columns)
        return
    if sum(map(text.count, ",[{")) > MAX_JSON_MARKS:
        raise JaxfillError(f"{path} is over the limit of {MAX_JSON_MARKS:,} commas and brackets. Use .jsonl.")
    document = _parsed(text, path)
    records = _records_in(document, columns, path) if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise JaxfillError(f"{path} should hold a list, but holds {brief(document)}.")
    yield from _rows(((f"{path}, item {number}", each) for number, each in enumerate(records, 1)), columns)


def json_line_rows(path: Path, columns: Columns) -> Iterator[Row]:
    lines = ((number, line) for number, line in enumerate(read_lines(path), start=1) if line.strip())
    return _rows(((f"{path}, line {number}", _parsed(line, path, number)) for number, line in lines), columns)


def _is_json_lines(text: str) -> bool:
    """`datasets` writes JSON Lines whatever the file's name. In one JSON value, `{` never follows `}`."""
    first, _, rest = text.lstrip().partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")


def _records_in(document: dict[str, Any], columns: Columns, path: Path) -> list[Any]:
    """Finds the rows in an object: {"items": [...]}, one row alone, or any `orient` of pandas."""

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and columns.all_in(value)

    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    # Beside a list of rows, a key such as "prompt" is a note about them.
    beside_rows = not columns.all_in(lists) and any(value and is_record(value[0]) for value in lists.values())
    if columns.all_in(document) and not beside_rows:
        return _by_column(document, columns, path)
    if lists.keys() >= {"columns", "data"}:
        return [_zipped(lists["columns"], row, path) for row in lists["data"]]
    if len(lists) > 1:
        lists = {key: value for key, value in lists.items() if value and is_record(value[0])}
    if len(lists) == 1:
        return next(iter(lists.values()))
    if document and all(map(is_record, document.values())):
        return list(document.values())
    wanted = ", ".join(repr(names[0]) for names in columns.required)
    raise JaxfillError(
        f"{path} should hold one list of rows with {wanted}, but has the keys {brief(list(document))}."
    )


def _by_column(document: dict[str, Any], columns: Columns, path: Path) -> list[Any]:
    """An object whose own keys are the columns. Each holds a list, an object by row label, or one row's value."""
    values = list(document.values())
    found = {name: values[index] for name, index in columns.locate(document, str(path)).items()}
    required = [found[names[0]] for names in columns.required]
    if columns.only and isinstance(required[0], list):
        return required[0]
    if not (
        all(isinstance(each, list) for each in required) or all(isinstance(each, dict) for each in required)
    ):
        return [document]
    keyed = {name: dict(enumerate(each)) if isinstance(each, list) else each for name, each in found.items()}
    labels = keyed[columns.required[0][0]].keys()
    for name, column in keyed.items():
        if not isinstance(column, dict) or column.keys() != labels:
            raise JaxfillError(
                f"{path}: {name!r} does not have one value for each of the {len(labels)} rows."
            )
    return [{name: column[label] for name, column in keyed.items()} for label in labels]


def _zipped(names: list[Any], row: Any, path: Path) -> dict[str, Any]:
    if not isinstance(row, list) or len(row) != len(names):
        raise JaxfillError(f"{path}: the row {brief(row)} does not have one value for each of 'columns'.")
    return dict(zip(map(str, names), row, strict=True))


def _rows(records: Iterable[tuple[str, Any]], columns: Columns) -> Iterator[Row]:
    for place, record in records:
        values = list(record.values()) if isinstance(record, dict) else [record]
        if all(map(is_empty, values)):
            continue
        if isinstance(record, dict):
            yield Row(place, {name: values[index] for name, index in columns.locate(record, place).items()})
        elif isinstance(record, str) and columns.only:
            yield Row(place, {columns.only: record})
        else:
            hint = " A list of rows belongs in a .json file." * isinstance(record, list)
            raise JaxfillError(
                f"{place}: expected an object with named fields, but got {brief(record)}.{hint}"
            )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's parsers keep the last of a repeated key, which would lose a value without a word."""
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} is in one object twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _parsed(text: str, path: Path, line: int | None = None) -> Any:
    place = f"{path}, line {line}" if line else str(path)
    try:
        value = _DECODER.decode(text.removesuffix("\n") if line else text)
        too_deep = text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        rule = "A .json file holds one value, and a .jsonl file one on each line"
        raise JaxfillError(
            f"{path}, line {line or error.lineno}, column {error.colno}: invalid JSON ({error.msg}"
            f"{f', at {brief(found)}' if found else ''}). {rule}, with straight quotes and no comments."
        ) from error
    except ValueError as error:
        raise JaxfillError(f"{place}: invalid JSON ({error}).") from error
    except RecursionError:
        too_deep = True
    if too_deep:
        raise JaxfillError(f"{place}: the JSON is nested over the limit of {MAX_DEPTH} levels.")
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inside = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inside if isinstance(each, dict | list)]
    return bool(level)
