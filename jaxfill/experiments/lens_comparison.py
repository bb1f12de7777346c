"""The audit of three lenses at once, with each pair compared item by item."""

import functools
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxfill import files, processes
from jaxfill.errors import JaxfillError
from jaxfill.experiments import audit, cells, claims, statistics
from jaxfill.experiments.experiment import Context, Experiment, Json, Option, Table
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.sets import Sets
from jaxfill.experiments.sources import Source

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens

logger = logging.getLogger(__name__)

TUNED_FILE = "tuned.safetensors"
PAIRS = (("jacobian", "logit"), ("jacobian", "tuned"), ("tuned", "logit"))
MORE_STRICT_HITS = claims.Claim(
    "lens_comparison.strict",
    "The Jacobian lens has more strict hits than the logit lens.",
    "not in the article; its records give fewer, 31.3% against 40.0% on multilingual prompts",
    "Qwen3-4B",
)


def _load(source: Source, options: Mapping[str, Any]) -> tuple[Sets, "Lens | None"]:
    sets, path = audit.EXPERIMENT.load(source, options), options["tuned_lens"]
    if not path:
        return sets, None
    from jaxfill.lens.lens_files import load_lens

    tuned = load_lens(files.path(path), None)
    if tuned.kind != "tuned":
        raise JaxfillError(f"--tuned_lens {path} is not a tuned lens. Train one with `jaxfill tune`.")
    with files.path(path).open("rb") as file:  # Another lens under the same name makes another run.
        source.include(hashlib.file_digest(file, "sha256").hexdigest())
    return sets, tuned


def _measure(context: Context, loaded: tuple[Sets, "Lens | None"]) -> list[Json]:
    from jaxfill.experiments.audit.measuring import measure

    (sets, given), model, layers = loaded, context.model, list(context.layers)
    if context.lens is None or context.lens.kind != "jacobian":
        raise JaxfillError("--lens must be a Jacobian lens here. Pass a tuned one as --tuned_lens.")
    tuned = given.bound_to(model) if given else _tuned(context)
    if missing := sorted(set(layers) - set(tuned.layers)):
        raise JaxfillError(f"The tuned lens lacks layers {missing}. Choose --layers among {tuned.layers}.")
    records = measure(context, sets, {"jacobian": context.lens, "logit": None, "tuned": tuned})
    tuning = tuned.provenance.tuning
    assert tuning is not None
    context.details["tuned_lens"] = {
        "label": tuned.label,
        "divergences": [
            {"layer": layer, "logit": tuning.logit_lens_kl[layer], "tuned": tuning.held_out_kl[layer]}
            for layer in layers
        ],
    }
    return records


def _tuned(context: Context) -> "Lens":
    """Training takes minutes, so the lens of an earlier attempt or of the study's other protocol is used again."""
    from jaxfill.lens.tuned import tune

    kept = context.folder and context.folder / TUNED_FILE
    trained = functools.partial(tune, context.model, layers=list(context.layers), seed=context.seed, out=kept)
    if kept and processes.by_writer(lambda: _has_or_borrows(kept, context.sibling)):
        try:
            return trained()
        except JaxfillError as error:
            logger.info("Training the tuned lens again. %s", error)
    return trained(overwrite=True)


def _has_or_borrows(kept: Path, sibling: Path | None) -> bool:
    if sibling and not kept.exists() and (sibling / TUNED_FILE).exists():
        with files.local_copy(sibling / TUNED_FILE) as source, files.replacing(kept) as copy:
            shutil.copyfile(source, copy)
    return kept.exists()


def contrast(records: Sequence[Json], first: str, second: str, protocol: Protocol, seed: int = 0) -> Json:
    """One lens's rates less another's, as a mean over items of the difference in each item's share of words."""
    from jaxfill.experiments.audit.criteria import outcomes

    rows = [row | {"unit": (row["family"], row["index"])} for row in records if not row["skipped"]]

    def both(outcome: Callable[[Json], Any]) -> tuple[statistics.Outcomes, statistics.Outcomes]:
        one, other = (statistics.by_item(rows, outcome, "unit", lens=lens) for lens in (first, second))
        return one, other

    def meets(criterion: str) -> Callable[[Json], Any]:
        return lambda row: outcomes(row["rank"], row["mouth_rank"])[criterion]

    def above_floor(row: Json) -> float | None:
        controls = row["controls"]
        return meets("strict")(row) - row["control_hits"]["strict"] / controls if controls else None

    found = {
        name: statistics.rate_difference(*both(meets(name)), protocol, seed) for name in ("hit", "strict")
    }
    # Items share their controls, so exchanging lenses within an item is no exact test of this one.
    excess = statistics.difference(*both(above_floor), protocol, seed) | {"percent": True, "p_value": None}
    return {"first": first, "second": second, **found, "strict_above_floor": excess}


def _summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    def contrasts(rows: Sequence[Json]) -> list[Json]:
        return [contrast(rows, *pair, protocol, seed) for pair in PAIRS]

    audited = audit.EXPERIMENT.summarise(records, protocol, seed)
    for family, results in audited["families"].items():
        results["contrasts"] = contrasts([row for row in records if row["family"] == family])
    overall = contrasts(records)
    verdict = claims.effect(
        MORE_STRICT_HITS, overall[0]["strict"], measure="strict hits, Jacobian less logit"
    )
    return audited | {"contrasts": overall, "claims": [verdict]}


def _tables(summary: Json) -> Iterator[Table]:
    yield next(iter(audit.EXPERIMENT.tables(summary)))
    yield (
        "One lens less another, paired by item",
        ["Family", "Lenses", "Items", "Hit", "p", "Strict", "p", "Strict above the floor"],
        [
            [family * (place == 0), *_contrast_cells(found)]
            for family, results in [("all together", summary), *summary["families"].items()]
            for place, found in enumerate(results["contrasts"])
        ],
    )
    yield (
        "KL from the model's output on held-out text, in nats",
        ["Layer", "Logit lens", "Tuned lens"],
        [
            [str(row["layer"]), cells.number(row["logit"]), cells.number(row["tuned"])]
            for row in summary["details"]["tuned_lens"]["divergences"]
        ],
    )


def _contrast_cells(found: Json) -> Iterator[str]:
    yield f"{found['first']} - {found['second']}".replace("jacobian", "J")
    yield str(found["strict"]["items"])
    for name in ("hit", "strict"):
        yield from (cells.estimate(found[name]), cells.p_value(found[name]["p_value"]))
    yield cells.estimate(found["strict_above_floor"])


def _notes(summary: Json) -> Iterator[str]:
    yield f"The third lens is a {summary['details']['tuned_lens']['label']}."
    yield "It is trained to agree with the mouth, so few strict hits are no fault in it."
    yield from audit.EXPERIMENT.notes(summary)


EXPERIMENT = Experiment(
    "lens_comparison",
    "The Jacobian, logit and tuned lenses on the audit's sets and floors, compared item by item.",
    load=_load,
    measure=_measure,
    summarise=_summarise,
    tables=_tables,
    notes=_notes,
    claims=[MORE_STRICT_HITS],
    options=[
        *audit.EXPERIMENT.options,
        Option(
            "tuned_lens", "", "A file from `jaxfill tune`. By default one is trained, and kept with the run."
        ),
    ],
    layers="all",
    seeded=False,
)

if __name__ == "__main__":
    EXPERIMENT.main()
