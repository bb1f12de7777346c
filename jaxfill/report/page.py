"""One self-contained page: no script, no download, and all text escaped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

import jaxfill
from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.experiments import audit, runs
from jaxfill.experiments.audit import tables
from jaxfill.text.display import visible

REPORT = "report.html"
READING = "reading.json"  # The demo leaves one beside its run.

Json = dict[str, Any]


def write_report(path: files.PathLike, *, readings: Sequence[Json] = (), audits: Sequence[Json] = ()) -> None:
    """`readings` are as `Reading.to_json` gives them, and `audits` are runs' summaries."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxfill.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["visible"] = visible
    page = environment.get_template("page.html")
    files.write_text(
        path, page.render(readings=readings, audits=audits, tables=tables, version=jaxfill.__version__)
    )


def report_folders(folders: Sequence[files.PathLike], out: files.PathLike | None = None) -> Path:
    """Builds the page of some runs' `--out` folders. By default it goes in the first."""
    paths = [Path(folder).expanduser() for folder in folders]
    audits = [runs.read_summary(runs.run_folder(path, audit.NAME)) for path in paths]
    readings = [files.read_json(path / READING) for path in paths if (path / READING).exists()]
    page = Path(out).expanduser() if out else paths[0] / REPORT
    try:
        write_report(page, readings=readings, audits=audits)
    except (KeyError, TypeError, jinja2.UndefinedError) as error:
        raise JaxfillError(
            f"A summary or reading in {', '.join(map(str, paths))} is incomplete: {error}."
        ) from error
    return page
