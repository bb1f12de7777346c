"""Every run's verdict on each of the article's claims, beside the published figure."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxfill.experiments import cells
from jaxfill.experiments.experiment import Json, Table
from jaxfill.report.entries import Entry

_SETS = {"builtin": "built-in items", "official": "the article's items where jaxfill can fetch them"}
_NUMBERS = ("value", "low", "high", "items", "p_value")


def by_claim(entries: Sequence[Entry]) -> list[list[Json]]:
    """For each claim, a row for every run that speaks to it."""
    rows: dict[str, list[Json]] = {}
    for entry in entries:
        for claim in entry.summary["claims"]:
            found = claim["estimate"] or {}
            shown = {
                "entry": entry,
                "evidence": cells.estimate(claim["estimate"]),
                "n": found.get("items", "-"),
                "p": cells.p_value(found.get("p_value")),
                "differences": ", ".join(differences(claim, entry)),
            }
            rows.setdefault(claim["id"], []).append(claim | shown)
    return list(rows.values())


def differences(claim: Json, entry: Entry) -> Iterator[str]:
    """Why a run's figure need not equal the published one."""
    if not claim["model"]:  # Nothing was published.
        return
    summary, settings = entry.summary, entry.summary["settings"]
    departures = {"chat": "chat template", "quantized": "quantized weights"}
    if Path(settings["model"]).name.casefold() != claim["model"].casefold():
        yield "another model"
    if settings["protocol"] != "published":
        yield f"{settings['protocol']} protocol"
    if "grading" in summary:
        yield f"{summary['grading']} grading"
    yield _SETS.get(summary["sets"], "own items")
    if settings["items"]:
        yield f"first {settings['items']} only"
    yield from (words for setting, words in departures.items() if settings[setting])
    if summary["lens"] and summary["lens"]["quick"]:
        yield "quick lens"
    if summary["lens"] and summary["lens"]["label"].startswith("tuned"):
        yield "tuned lens"
    for option in entry.experiment.options:
        chosen, default = (
            _flag_text(each) for each in (settings.get(option.name, option.default), option.default)
        )
        if chosen != default:
            yield f"--{option.name}={chosen}"


def _flag_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def table(claims: Sequence[Sequence[Json]]) -> Table:
    """For export, with each number in a column of its own, unrounded."""
    texts = ("id", "wording", "verdict", "measure", "rule", "reason", "published", "model", "differences")

    def cells_of(row: Json) -> list[str]:
        numbers = map((row["estimate"] or {}).get, _NUMBERS)
        return [
            row["entry"].label,
            *map(row.__getitem__, texts),
            *("" if n is None else str(n) for n in numbers),
        ]

    header = ["run", *("published_model" if name == "model" else name for name in texts), *_NUMBERS]
    return "Claims", header, [cells_of(row) for rows in claims for row in rows]
