"""Rows from users' tables: JSON, JSON Lines, CSV, TSV, Parquet and plain text.

`columns` matches names, one module reads each format, and `row` turns a cell into text, a word or a list.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.text.tables.columns import Column, Columns
from jaxfill.text.tables.delimited import delimited_rows, text_rows
from jaxfill.text.tables.json_files import json_line_rows, json_rows
from jaxfill.text.tables.parquet import parquet_rows
from jaxfill.text.tables.row import Row, restore_whole_numbers, warn_of_lookalikes

__all__ = ["TABLE_SUFFIXES", "WORKBOOK_SUFFIXES", "Column", "Row", "read_rows", "read_table"]

MAX_TABLE_CHARS = 256 * 2**20  # In the columns that `read_table` keeps.

_READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    ".json": json_rows,
    ".jsonl": json_line_rows,
    ".ndjson": json_line_rows,
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".parquet": parquet_rows,
    ".txt": text_rows,
}
TABLE_SUFFIXES = tuple(_READERS)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_ARCHIVE_SUFFIXES = (".gz", ".zst", ".bz2", ".xz", ".zip")


def read_rows(
    location: files.PathLike, required: Sequence[Column], optional: Sequence[Column] = ()
) -> Iterator[Row]:
    """Yields the rows of a table in order, skipping empty ones. The file's extension gives its format."""
    path = files.path(location)
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        raise JaxfillError(f"{path} is a workbook, which is not read. Save its sheet as 'CSV UTF-8'.")
    if suffix in _ARCHIVE_SUFFIXES:
        raise JaxfillError(f"{path} is compressed. Unpack it first.")
    if suffix not in _READERS:
        raise JaxfillError(f"Cannot tell the format of {path}. Use one of {', '.join(TABLE_SUFFIXES)}.")
    return _READERS[suffix](path, Columns(required, optional))


def read_table(
    location: files.PathLike, required: Sequence[Column], optional: Sequence[Column] = (), *, most: int
) -> list[Row]:
    """All the rows of a table that has from one to `most`."""
    rows, chars = [], 0
    for row in itertools.islice(read_rows(location, required, optional), most + 1):
        rows.append(row)
        chars += sum(len(str(value)) for value in row.fields.values())
        if chars > MAX_TABLE_CHARS:
            raise JaxfillError(f"{location} is over the limit of {MAX_TABLE_CHARS:,} characters.")
    if not rows:
        raise JaxfillError(f"{location} has no items.")
    if len(rows) > most:
        raise JaxfillError(f"{location} is over the limit of {most:,} items.")
    restore_whole_numbers(rows, str(location))
    warn_of_lookalikes(rows)
    return rows
