"""Fits or reuses each model's lens, runs every experiment on it, and builds the report.

It writes DIR/MODEL/lens.safetensors, DIR/MODEL/EXPERIMENT and DIR/report.html. Run it again to resume.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from jaxfill import app
from jaxfill.errors import JaxfillError
from jaxfill.experiments import catalogue, runs
from jaxfill.experiments.experiment import Experiment, Json
from jaxfill.experiments.plan import Plan, make_plan
from jaxfill.experiments.results import renderables
from jaxfill.experiments.run_flags import define_choices, define_judge
from jaxfill.experiments.running import carry_out
from jaxfill.text.terminal import plain, show

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens
    from jaxfill.models.model import Model

logger = logging.getLogger(__name__)

LENS = "lens.safetensors"


def define(values: app.Flags) -> None:
    app.define_model(values)
    values["model"].help += " Separate several with commas."
    flags.DEFINE_string("out", None, "The folder to write.", values, required=True)
    about = "A lens for each model, or one hub repository for all. By default each model's is fitted."
    flags.DEFINE_list("lens", None, about, values)
    flags.DEFINE_string("corpus", "builtin", "To fit on: builtin, wikitext or a file.", values)
    flags.DEFINE_integer("prompts", 100, "How many prompts to fit on.", 1, None, values)
    flags.DEFINE_integer("max_tokens", 128, "Tokens kept of each. Fewer give a quick lens.", 2, None, values)
    flags.DEFINE_bool("refit", False, "Replace any lens that an earlier study fitted there.", values)
    flags.DEFINE_list("experiments", None, f"By default, all: {','.join(catalogue.names())}.", values)
    flags.DEFINE_multi_string("option", [], "An experiment's own flag, such as audit.families=typo.", values)
    define_choices(values)
    define_judge(values)


def main(values: app.Flags) -> None:
    # Whatever can be refused without a model is, since the study takes hours.
    out, models = Path(values.out).expanduser(), [name.strip() for name in values.model.split(",")]
    folders, lenses = _folders(out, models), _lenses(values.lens, len(models))
    experiments = list(map(catalogue.find, dict.fromkeys(values.experiments or catalogue.names())))
    options = _options(values.option, [experiment.name for experiment in experiments])
    plans = [[_plan(each, options[each.name], folder, values) for each in experiments] for folder in folders]
    if values.refit and not values.overwrite and any(any(each.glob(f"*/{runs.SUMMARY}")) for each in folders):
        raise JaxfillError(
            "--refit would replace the lens behind finished runs. Add --overwrite, or use another --out."
        )
    failures = []
    for name, lens, folder, of_model in zip(models, lenses, folders, plans, strict=True):
        try:
            failures += _study(name, lens, folder, of_model, values)
        except JaxfillError as error:
            logger.warning("Leaving out %s: %s", name, error)
            failures.append(f"{name}: {error}")
    if finished := [folder for folder in folders if any(folder.glob(f"*/{runs.SUMMARY}"))]:
        from jaxfill.report.page import REPORT, report_folders

        show(f"Wrote {report_folders(finished, out / REPORT)}.")
    if failures:
        raise JaxfillError("\n".join(["The study is incomplete.", *failures]))


def _study(
    name: str, source: str | None, folder: Path, plans: Sequence[Plan], values: app.Flags
) -> list[str]:
    """Returns what failed. An experiment that a model cannot take must not cost the hours of those after it."""
    from jaxfill.checkpoints.loading import load
    from jaxfill.lens.lens_files import load_lens

    show(plain(name, "bold"))
    lens = None if source is None else load_lens(source, name)
    model = load(name, **app.options(values, "dtype", "mesh", "stream"))
    if lens:
        lens = lens.bound_to(model)
    elif any(plan.experiment.lens != "unused" for plan in plans):
        lens = _fitted(model, folder / LENS, values)
    failures = []
    for plan in plans:
        try:
            show("", *renderables(plan.experiment, carry_out(plan, model, lens).summary), "")
        except JaxfillError as error:
            logger.warning("Leaving out %s: %s", plan.experiment.name, error)
            failures.append(f"{plan.experiment.name} on {name}: {error}")
    return failures


def _fitted(model: "Model", path: Path, values: app.Flags) -> "Lens":
    from jaxfill.lens.fit import fit
    from jaxfill.text.corpus import passages

    texts = passages(values.corpus)
    sizes = app.options(values, "prompts", "max_tokens")
    return fit(model, texts, **sizes, corpus_name=values.corpus, out=path, overwrite=values.refit)


def _plan(experiment: Experiment, own: Json, folder: Path, values: app.Flags) -> Plan:
    """Each experiment gets those of the study's flags that it has a use for."""
    choices = app.options(values, "sets", "protocol", "seed", "items", "overwrite")
    if values.sets not in ("builtin", "official"):
        inner = Path(values.sets).expanduser() / experiment.name
        choices["sets"] = inner if inner.is_dir() else values.sets
    usable = {"seeds": experiment.seeded, "chat": not experiment.load_ends, "judge": experiment.questions}
    choices |= app.options(values, *filter(usable.get, usable))
    return make_plan(experiment, out=folder, **choices, **own)


def _folders(out: Path, models: Sequence[str]) -> list[Path]:
    if not all(models):
        raise JaxfillError("--model has an empty name.")
    names = [re.sub(r"[^\w.@+-]", "_", Path(model).expanduser().resolve().name) for model in models]
    if len({name.casefold() for name in names}) < len(names):
        raise JaxfillError(
            f"Two models would share a folder, among {', '.join(names)}. Study them separately."
        )
    return [out / name for name in names]


def _lenses(given: Sequence[str] | None, models: int) -> Sequence[str | None]:
    if not given:
        return [None] * models
    if len(given) == 1 and not Path(given[0]).expanduser().is_file():
        return list(given) * models
    if len(given) != models:
        raise JaxfillError(f"--lens needs one lens for each of the {models} models, but has {len(given)}.")
    return given


def _options(given: Sequence[str], names: Sequence[str]) -> dict[str, Json]:
    options: dict[str, Json] = {name: {} for name in names}
    for text in given:
        parts = re.fullmatch(r"(\w+)\.(\w+)=(.*)", text)
        if not parts or parts[1] not in options:
            raise JaxfillError(f"--option {text} is not EXPERIMENT.FLAG=VALUE for one of {', '.join(names)}.")
        known = [option.name for option in catalogue.find(parts[1]).options]
        if parts[2] not in known:
            raise JaxfillError(f"--option {text}: the flags of {parts[1]} are: {', '.join(known) or 'none'}.")
        options[parts[1]][parts[2]] = parts[3]
    return options
