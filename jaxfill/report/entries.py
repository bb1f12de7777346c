"""The runs that a report covers, each with a name that tells it from the others."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jaxfill.experiments import catalogue, runs
from jaxfill.experiments.experiment import Experiment, Json


@dataclasses.dataclass(frozen=True)
class Entry:
    folder: Path
    experiment: Experiment
    summary: Json
    label: str  # Unique among one experiment's runs.
    anchor: str


def gather(folders: Sequence[Path]) -> list[Entry]:
    """In the study's order of experiments, and then as given. A run that is named twice counts once."""
    found = {path.resolve(): path for folder in folders for path in runs.finished_runs(folder)}
    # Records are checked now, so that a damaged run is refused before any figure is replaced.
    summaries = {path: runs.read_run(path).summary for path in found.values()}
    short = {model: Path(model).name for model in (each["settings"]["model"] for each in summaries.values())}
    sharing = collections.Counter(short.values())
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    entries = []
    for number, (path, summary) in enumerate(summaries.items(), 1):
        experiment, model = catalogue.find(summary["experiment"]), summary["settings"]["model"]
        name = short[model] if short[model] and sharing[short[model]] == 1 else model
        label = f"{name}, {summary['settings']['protocol']}"
        seen[experiment.name, label] += 1
        if (repeat := seen[experiment.name, label]) > 1:
            label += f" ({repeat})"
        entries.append(Entry(path, experiment, summary, label, f"run-{number}"))
    order = catalogue.names()
    return sorted(entries, key=lambda entry: order.index(entry.experiment.name))
