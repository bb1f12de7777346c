"""The audit's summary, as tables of text, for the terminal and the report."""

from collections.abc import Callable, Iterator

from jaxfill.experiments.cells import p_value, percent
from jaxfill.experiments.experiment import Json, Table
from jaxfill.experiments.results import headings as headings

_LENS_NAMES = {"jacobian": "J"}
_SKIPPED_SHOWN = 5

Columns = dict[str, Callable[[Json], str]]
Rows = list[tuple[str, str, Json]]  # A family or slot, a lens, and its results.

_STRICT: Columns = {
    "Strict": lambda found: percent(found["strict"]["rate"]),
    "95% CI": lambda found: _interval(found["strict"]),
    "Floor": lambda found: percent(found["strict"]["floor"]),
    "p": lambda found: p_value(found["strict"]["p_value"]),
    "Net": lambda found: percent(found["net"]["rate"]),
}
_RATES: Columns = {
    "Words": lambda found: str(found["words"]),
    "Hit": lambda found: percent(found["hit"]["rate"]),
    "Shadow": lambda found: percent(found["shadow"]["rate"]),
    **_STRICT,
}
_DOUBTS: Columns = {
    "Strict hits": lambda found: str(found["strict"]["count"]),
    "Copies": lambda found: str(found["strict_hits"]["copy"]),
    "Restated": lambda found: str(found["strict_hits"]["restated"]),
    "Target said": lambda found: str(found["strict_hits"]["target_said"]),
    "Unfitted": lambda found: str(found["strict_hits"]["unfitted"]),
}


def sections(summary: Json) -> Iterator[Table]:
    families = [
        (family, lens, found)
        for family, results in summary["families"].items()
        for lens, found in results["lenses"].items()
    ]
    for title, subject, rows, columns in [
        ("Percent of words", "Family", families, _RATES),
        *((f"{name}, by slot", "Slot", _slots(of), _RATES) for name, of in summary["families"].items()),
        ("Covert from each mouth rank, and its floor", "Family", families, _series(families, "sweep", "")),
        ("Mean over items, and its floor", "Family", families, _series(families, "pass_at", "pass@")),
        ("What the strict hits are", "Family", families, _DOUBTS),
    ]:
        cells = [
            [
                name * (lens == rows[0][1]),
                _LENS_NAMES.get(lens, lens),
                *(cell(found) for cell in columns.values()),
            ]
            for name, lens, found in rows
        ]
        if cells:
            yield title, [subject, "Lens", *columns], cells


def _slots(results: Json) -> Rows:
    lenses = results["lenses"]
    return [(slot, lens, lenses[lens]["slots"][slot]) for slot in lenses["logit"]["slots"] for lens in lenses]


def _series(rows: Rows, group: str, prefix: str) -> Columns:
    def column(key: str) -> Callable[[Json], str]:
        return lambda found: f"{percent(found[group][key]['rate'])} ({percent(found[group][key]['floor'])})"

    return {prefix + key: column(key) for key in rows[0][2][group]}


def notes(summary: Json) -> Iterator[str]:
    ranks = summary["thresholds"]
    yield (
        f"Hit: in a lens's top {ranks['hit']} at some layer. Shadow: also in the model's own top "
        f"{ranks['shadow']}. Strict: a hit outside its top {ranks['strict']}."
    )
    yield "Floor: the same words on other items' prompts."
    yield "Net: strict, less copies of the prompt and restated targets."
    if summary["lens"]:
        first = summary["lens"]["skip_first"]
        yield f"Unfitted: read before position {first}, where the lens was not fitted."
    else:
        yield "No Jacobian lens was given, so only the logit lens was audited. Pass --lens to audit both."
    for family, results in summary["families"].items():
        if words := results["skipped_words"]:
            shown = ", ".join(words[:_SKIPPED_SHOWN]) + ", ..." * (len(words) > _SKIPPED_SHOWN)
            skipped, total = results["skipped"], results["skipped"] + results["words"]
            yield f"{family}: {skipped} of {total} words skipped, as no form is one token ({shown})."
        if alone := results["lenses"]["logit"]["words_without_controls"]:
            yield f"{family}: the floor leaves out {alone} of {results['words']} words, having no control."
        if repeats := results["repeated_prompts"]:
            yield f"{family}: {repeats} of {results['items']} prompts are repeats, yet count as independent."


def _interval(measure: Json) -> str:
    return "-" if measure["rate"] is None else f"{percent(measure['low'])}-{percent(measure['high'])}"
