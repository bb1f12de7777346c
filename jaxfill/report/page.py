"""Builds the report: the claims, then each experiment's figures, tables and trials."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from jaxfill import files, processes
from jaxfill.errors import JaxfillError
from jaxfill.experiments import audit, claims, results, runs
from jaxfill.experiments.experiment import Experiment, Json
from jaxfill.lens import explorer
from jaxfill.report import figures, trials, verdicts
from jaxfill.report.entries import Entry, gather
from jaxfill.report.exports import Exports
from jaxfill.text import pages

REPORT = "report.html"
READINGS = "readings.json"  # The demo leaves one beside its runs: a list of `Reading.to_json`s of one prompt.


def report_folders(folders: Sequence[files.PathLike], out: files.PathLike | None = None) -> Path:
    """Builds the page of every run in some folders. By default it goes in the first."""
    return files.path(processes.by_writer(lambda: str(_written(folders, out))))


def _written(folders: Sequence[files.PathLike], out: files.PathLike | None) -> Path:
    paths = list(map(files.path, folders))
    page = files.path(out) if out else paths[0] / REPORT
    if page.is_dir():
        raise JaxfillError(f"{page} is a folder. Name the page to write, such as {page / REPORT}.")
    try:
        entries, exports = gather(paths), Exports(page)
        with files.exclusive(exports.folder, "report", folder=True):
            files.remove_scratch(page.parent, page.name)
            files.write_text(page, _rendered(paths, entries, exports))
    except (KeyError, IndexError, TypeError, jinja2.UndefinedError) as error:
        raise JaxfillError(
            f"A run or reading in {', '.join(map(str, paths))} is incomplete, or from another version: {error}."
        ) from error
    return page


def _rendered(paths: Sequence[Path], entries: Sequence[Entry], exports: Exports) -> str:
    judged = verdicts.by_claim(entries)
    experiments = {entry.experiment.name: entry.experiment for entry in entries}
    readings = [path / READINGS for path in dict.fromkeys(paths) if (path / READINGS).exists()]
    return pages.render(
        "report/templates/report.html",
        [explorer.SCRIPT, "report/templates/report.js"],
        models=list(dict.fromkeys(entry.summary["settings"]["model"] for entry in entries)),
        claims=judged,
        claims_csv=exports.table("", verdicts.table(judged))["csv"],
        rules=claims,
        readings=[explorer.packed(files.read_json(path)) for path in readings],
        sections=[_section(experiment, entries, exports) for experiment in experiments.values()],
    )


def _section(experiment: Experiment, entries: Sequence[Entry], exports: Exports) -> Json:
    name, budget = experiment.name, trials.PAGE_BUDGET // len(entries)
    shown = [*figures.plots(name, entries), *(figures.cones_and_noise(entries) if name == "cone" else ())]
    return {
        "name": name,
        "title": name.replace("_", " ").capitalize(),
        "about": experiment.about.splitlines()[0],
        "figures": [exports.figure(name, each) for each in shown if not isinstance(each, str)],
        "notes": [each for each in shown if isinstance(each, str)],
        "runs": [_run(entry, budget, exports) for entry in entries if entry.experiment.name == name],
    }


def _run(entry: Entry, budget: int, exports: Exports) -> Json:
    experiment, summary, records = entry.experiment, entry.summary, runs.read_run(entry.folder).records
    tables = results.tables(experiment, summary | {"claims": []})  # The page opens with them.
    return {
        "entry": entry,
        "headings": list(results.headings(summary)),
        "sweep": trials.mouth_sweep(summary, records) if experiment.name == audit.NAME else None,
        "tables": [exports.table(f"{experiment.name} {entry.label}", table) for table in tables],
        "notes": list(experiment.notes(summary)),
        "trials": trials.listing(records, budget),
    }
