"""Counts how often each lens reads a word that the model is not about to say, against a permutation floor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags

from jaxfill import app
from jaxfill.experiments import runs
from jaxfill.experiments.audit.tables import audit_tables
from jaxfill.experiments.protocol import Protocol, as_protocol
from jaxfill.experiments.run_flags import define_run
from jaxfill.experiments.sets import Sets, load_sets
from jaxfill.files import PathLike
from jaxfill.text.terminal import as_text, show

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens
    from jaxfill.models.model import Model

__all__ = ["Audit", "audit_tables", "run_audit"]

NAME = "audit"


class Audit(runs.Run):
    def __repr__(self) -> str:
        return as_text(*audit_tables(self.summary))


def run_audit(
    model: "Model",
    lens: "Lens | None" = None,
    *,
    sets: PathLike = "builtin",
    protocol: str | Protocol = "controlled",
    families: str | Sequence[str] | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Audit:
    """Audits `lens` and the logit lens, or the logit lens alone. With `out`, it also writes `out/audit`."""
    return _audit(model, lens, load_sets(sets, families), as_protocol(protocol), seed, out, overwrite)


def _audit(
    model: "Model",
    lens: "Lens | None",
    sets: Sets,
    protocol: Protocol,
    seed: int,
    out: PathLike | None,
    overwrite: bool,
) -> Audit:
    from jaxfill.experiments.audit.measuring import audited_layers, measure
    from jaxfill.experiments.audit.summary import summarise

    lens = lens and lens.bound_to(model)
    header = runs.describe(NAME, model, lens, sets, runs.trial_settings(sets, protocol, seed))
    if out is not None:
        runs.check_folder(runs.run_folder(out, NAME), header["settings"], overwrite)
    records, pairings = measure(model, lens, sets, protocol, seed)
    results = summarise(records, pairings, protocol, seed)
    audit = Audit(header | {"layers": audited_layers(model, lens)} | results, records)
    if out is not None:
        runs.write_run(runs.run_folder(out, NAME), audit, overwrite)
    return audit


def define(values: app.Flags) -> None:
    define_run(values)
    flags.DEFINE_list("families", None, "Such as typo,multihop. By default, all in the sets.", values)


def main(values: app.Flags) -> None:
    # Whatever can be refused without the model is, since a large one takes minutes to load.
    sets, protocol = load_sets(values.sets, values.families), as_protocol(values.protocol)
    folder = runs.run_folder(values.out, NAME)
    runs.check_folder(folder, runs.trial_settings(sets, protocol, values.seed), values.overwrite)
    model, lens = app.load_model_and_lens(values)
    audit = _audit(model, lens, sets, protocol, values.seed, values.out, values.overwrite)
    show(*audit_tables(audit.summary), f"Wrote {folder}.")
