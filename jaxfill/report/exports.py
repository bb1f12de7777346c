"""Figures and tables as files, in a folder beside the page."""

import base64
import csv
import io
import re
import urllib.parse
from pathlib import Path

from jaxfill import files
from jaxfill.experiments.experiment import Json, Table
from jaxfill.report.plotting import Plot
from jaxfill.text.display import visible

_NUMBER = re.compile(r"-(\d+(\.\d+)?(e[-+]?\d+)?)?")  # A lone dash too: it stands for a missing number.


class Exports:
    def __init__(self, page: Path) -> None:
        self.folder = page.with_name(f"{page.stem}-files")
        self._stems: set[str] = set()

    def table(self, subject: str, table: Table) -> Json:
        """Writes it, and returns what the page shows of it."""
        title, header, rows = table
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(_inert, row) for row in [header, *rows])
        # Without the byte-order mark, Excel does not read UTF-8.
        link = self._write(f"{self._stem(subject, title)}.csv", text.getvalue().encode("utf-8-sig"))
        return {"title": title, "header": header, "rows": rows, "csv": link}

    def figure(self, subject: str, plot: Plot) -> Json:
        stem = self._stem(subject, plot.title)
        return {
            "title": plot.title,
            "caption": plot.caption,
            "svg": base64.b64encode(plot.encoded("svg")).decode(),
            **{kind: self._write(f"{stem}.{kind}", plot.encoded(kind)) for kind in ("pdf", "png")},
        }

    def _stem(self, *names: str) -> str:
        """Safe on any file system, whatever a model or a family is called."""
        words = re.sub(r"[^a-z0-9]+", "-", " ".join(names).lower())[:120].strip("-")
        stem, number = words, 1
        while stem in self._stems:
            number += 1
            stem = f"{words}-{number}"
        self._stems.add(stem)
        return stem

    def _write(self, name: str, contents: bytes) -> str:
        files.write_bytes(self.folder / name, contents)
        return urllib.parse.quote(f"{self.folder.name}/{name}")


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    cell = visible(cell)
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell) else cell
