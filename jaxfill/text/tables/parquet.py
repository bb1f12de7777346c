"""Parquet, a batch at a time. A small file can stand for terabytes, so what it expands to is limited."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.text.display import visible
from jaxfill.text.lines import opened
from jaxfill.text.tables.columns import Columns
from jaxfill.text.tables.row import Row, is_empty

# The columns that are read may come to this many times the file's size. Prose comes to under ten.
MAX_EXPANSION = 100
FREE_BYTES = 64 * 2**20  # Up to here, any expansion is allowed.

_VALUE_BYTES = 32  # A run of nulls takes no room in the file, but each takes time and memory to read.
_BATCH_BYTES = 256 * 2**20
_BATCH_ROWS = 4, 1024


def parquet_rows(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with opened(path) as file:
        allowed = max(FREE_BYTES, MAX_EXPANSION * path.stat().st_size)
        too_large = JaxfillError(
            f"{path} expands over the limit of {MAX_EXPANSION} times its size. "
            "Are its rows repeated or empty? If they are meant, save it as .jsonl."
        )
        number = expanded = 0
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            header = table.schema_arrow.names
            stored = {name: header[index] for name, index in columns.locate(header, str(path)).items()}
            declared, widest_row = _declared_sizes(table.metadata, stored.values())
            if declared > allowed:
                raise too_large
            rows = min(max(_BATCH_BYTES // widest_row, _BATCH_ROWS[0]), _BATCH_ROWS[1])
            for batch in table.iter_batches(rows, columns=list(stored.values()), use_threads=False):
                # A dictionary stores a repeated text once, so the footer does not show what it comes to.
                if (expanded := expanded + _plain_bytes(batch)) > allowed:
                    raise too_large
                for record in batch.to_pylist():
                    number += 1
                    if not all(map(is_empty, record.values())):
                        yield Row(
                            f"{path}, row {number}", {name: record[key] for name, key in stored.items()}
                        )
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            if getattr(error, "strerror", None):  # The disk's fault, not the file's.
                raise
            after = f" after row {number}" * bool(number)
            raise JaxfillError(f"{path} is not a valid Parquet file{after}: {visible(str(error))}") from error


def _declared_sizes(metadata: Any, names: Collection[str]) -> tuple[int, int]:
    """From the footer: the bytes in the named columns, and the most that a row with lists of usual length holds."""
    leaves = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    wanted = [i for i, leaf in enumerate(leaves) if any(f"{leaf}.".startswith(f"{name}.") for name in names)]
    total, widest = 0, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = [group.column(index) for index in wanted]
        total += sum(chunk.total_uncompressed_size + _VALUE_BYTES * chunk.num_values for chunk in chunks)
        row = sum(chunk.total_uncompressed_size * chunk.num_values for chunk in chunks) // max(
            group.num_rows, 1
        )
        widest = max(widest, row)
    return total, widest


def _plain_bytes(batch: Any) -> int:
    """pandas' categories stay dictionaries in a batch, whose `nbytes` would count the whole dictionary each time."""
    return sum(
        (each.dictionary_decode() if hasattr(each, "dictionary") else each).nbytes for each in batch.columns
    )
