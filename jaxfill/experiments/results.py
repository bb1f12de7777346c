"""A finished run as text: the same headings, tables and notes serve the terminal and the report."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from jaxfill.experiments import cells, judge_agreement, runs
from jaxfill.experiments.experiment import Experiment, Json, Table
from jaxfill.text.terminal import as_text, plain, table


@dataclasses.dataclass(frozen=True, repr=False)
class Result(runs.Run):
    experiment: Experiment = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return as_text(*renderables(self.experiment, self.summary))


def renderables(experiment: Experiment, summary: Json) -> list[RenderableType]:
    """To pass to `jaxfill.text.terminal.show`."""
    parts: list[RenderableType] = [*headings(summary)]
    for title, header, rows in tables(experiment, summary):
        parts += ["", plain(title, "bold"), table(header, rows)]
    return [*parts, "", *experiment.notes(summary)]


def headings(summary: Json) -> Iterator[str]:
    settings, layers = summary["settings"], summary["layers"]
    facts: list[Any] = [
        f"{settings['protocol']} protocol",
        "grading" in summary and f"regraded by the {summary['grading']} rules",
        f"sets {summary['sets']}",
        settings["items"] and f"first {settings['items']} items",
        settings["seeds"] > 1 and f"{settings['seeds']} seeds",
        settings["chat"] and "chat template",
        layers and f"{len(layers)} layers from {layers[0]} to {layers[-1]}",
    ]
    title = summary["experiment"].replace("_", " ").capitalize()
    yield f"{title} of {settings['model']}: {', '.join(filter(None, facts))}."
    if summary["lens"]:
        yield f"The lens is a {summary['lens']['label']}."


def tables(experiment: Experiment, summary: Json) -> Iterator[Table]:
    yield from experiment.tables(summary)
    if "judge" in summary:
        yield judge_agreement.table(summary["judge"])
    if summary["claims"]:
        header = ["Claim", "Verdict", "Evidence", "Items", "p", "Rule", "Published"]
        yield "Claims", header, list(map(_claim_row, summary["claims"]))


def _claim_row(claim: Json) -> list[str]:
    found = claim["estimate"] or {}
    return [
        claim["wording"],
        claim["verdict"],
        ": ".join(filter(None, [claim["measure"], cells.estimate(claim["estimate"])])),
        str(found.get("items", "-")),
        cells.p_value(found.get("p_value")),
        claim["reason"] or claim["rule"],
        f"{claim['published']} ({claim['model']})" if claim["model"] else claim["published"],
    ]
