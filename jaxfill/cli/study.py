"""Fits or reuses each model's lens, runs every experiment on it, and builds the report.

It writes DIR/MODEL/lens.safetensors, DIR/MODEL/EXPERIMENT and DIR/report.html. A second protocol's runs go in
DIR/MODEL/PROTOCOL/EXPERIMENT. Run it again to resume.
"""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from jaxfill import app, files, out_of_memory, processes
from jaxfill.errors import JaxfillError
from jaxfill.experiments import attempts, catalogue, runs
from jaxfill.experiments.experiment import Experiment, Json
from jaxfill.experiments.plan import Plan, make_plan
from jaxfill.experiments.protocol import as_protocol
from jaxfill.experiments.results import renderables
from jaxfill.experiments.run_flags import define_choices, define_judge
from jaxfill.experiments.running import carry_out
from jaxfill.experiments.study_job import StudyJob
from jaxfill.redaction import redacted
from jaxfill.text.terminal import plain, show

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens
    from jaxfill.models.model import Model

logger = logging.getLogger(__name__)

LENS = "lens.safetensors"
_PLACEMENT = ("mesh", "stream")  # These may change between a study's attempts.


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
    define_choices(values, protocols=True)
    define_judge(values)


def main(values: app.Flags) -> None:
    # Whatever can be refused without a model is, since the study takes hours.
    out, models = files.path(values.out), [name.strip() for name in values.model.split(",")]
    folders, lenses = _folders(out, models), _lenses(values.lens, len(models))
    plans = [list(_plans(folder, values)) for folder in folders]
    with contextlib.ExitStack() as held:
        for folder in folders:  # Not `out` itself, in which studies of other models may be at work.
            held.enter_context(attempts.holding(folder, "study"))
        chosen = {name: value for name, value in values.flag_values_dict().items() if name not in _PLACEMENT}
        job = StudyJob.find(folders[0], chosen)
        to_refit = [folder for folder in folders if values.refit and folder.name not in job.refitted]
        if not values.overwrite and _with_runs(to_refit):
            raise JaxfillError(
                "--refit would replace the lens behind finished runs. Add --overwrite, or use another --out."
            )
        if values.overwrite or values.refit:
            job.save()
        failures = []
        for name, lens, folder, of_model in zip(models, lenses, folders, plans, strict=True):
            failures += _study(name, lens, folder, of_model, job, values)
        failures += _report(_with_runs(folders), out)
        if failures:
            raise JaxfillError("\n".join(["The study is incomplete.", *failures]))
        job.end()


def _study(
    name: str, source: str | None, folder: Path, plans: Sequence[Plan], job: StudyJob, values: app.Flags
) -> list[str]:
    """Returns what failed. An experiment that a model cannot take must not cost the hours of those after it."""
    show(plain(redacted(name), "bold"))
    try:
        with out_of_memory.explained():
            fits = any(plan.experiment.lens != "unused" for plan in plans)
            model, lens = _model_and_lens(name, source, folder if fits else None, job, values)
    except JaxfillError as error:
        _leave_out(name, error)
        return [f"{name}: {error}"]
    failures = []
    for plan in plans:
        title = plan.experiment.name + f" ({plan.protocol.name})" * (len(values.protocol) > 1)
        try:
            result = carry_out(dataclasses.replace(plan, job=job.name), model, lens)
        except (JaxfillError, OSError) as error:
            _leave_out(title, error)
            failures.append(f"{title} on {name}: {error}")
        else:
            show("", *renderables(plan.experiment, result.summary), "")
    return failures


def _leave_out(what: str, error: Exception) -> None:
    if processes.count() > 1:  # The fault may be one host's alone, and the rest would wait for it for ever.
        raise error
    logger.warning("Leaving out %s: %s", what, error)


def _model_and_lens(
    name: str, source: str | None, fit_in: Path | None, job: StudyJob, values: app.Flags
) -> tuple["Model", "Lens | None"]:
    from jaxfill.checkpoints.loading import load
    from jaxfill.lens.fit import fit
    from jaxfill.lens.lens_files import load_lens
    from jaxfill.text.corpus import passages

    lens = None if source is None else load_lens(source, name)
    model = load(name, **app.options(values, "dtype", "mesh", "stream"))
    if lens or fit_in is None:
        return model, lens and lens.bound_to(model)
    refit, texts = values.refit and fit_in.name not in job.refitted, passages(values.corpus)
    sizes = app.options(values, "prompts", "max_tokens")
    with out_of_memory.explained("The prompts fitted so far"):
        lens = fit(model, texts, **sizes, corpus_name=values.corpus, out=fit_in / LENS, overwrite=refit)
    if refit:
        job.refitted.append(fit_in.name)
        job.save()
    return model, lens


def _report(folders: Sequence[Path], out: Path) -> list[str]:
    """Returns its failure, which must not hide those before it."""
    if not folders:
        return []
    from jaxfill.report.page import REPORT, report_folders

    try:
        page = report_folders(folders, out / REPORT)
    except JaxfillError as error:
        return [f"the report: {error}"]
    show(f"Wrote {page}.")
    return []


def _with_runs(folders: Sequence[Path]) -> list[Path]:
    found = processes.by_writer(lambda: [bool(runs.runs_in(folder)[0]) for folder in folders])
    return [folder for folder, has_runs in zip(folders, found, strict=True) if has_runs]


def _plans(folder: Path, values: app.Flags) -> Iterator[Plan]:
    """One model's. The first protocol's runs go where they would if it were alone, so another can be added later."""
    experiments = list(map(catalogue.find, dict.fromkeys(values.experiments or catalogue.names())))
    options = _options(values.option, [experiment.name for experiment in experiments])
    protocols = [as_protocol(name.lower()).name for name in values.protocol or [""]]
    for number, protocol in enumerate(dict.fromkeys(protocols)):
        for each in experiments:
            out = folder / protocol if number else folder
            plan = make_plan(each, out=out, protocol=protocol, **_choices(each, values), **options[each.name])
            sibling = runs.run_folder(folder, each.name) if number else None
            yield dataclasses.replace(plan, flags=values.flag_values_dict(), sibling=sibling)


def _choices(experiment: Experiment, values: app.Flags) -> Json:
    """Each experiment gets those of the study's flags that it has a use for."""
    choices = app.options(values, "sets", "seed", "items", "overwrite")
    if values.sets not in ("builtin", "official"):
        inner = files.path(values.sets) / experiment.name
        choices["sets"] = inner if inner.is_dir() else values.sets
    usable = {"seeds": experiment.seeded, "chat": not experiment.load_ends, "judge": experiment.questions}
    return choices | app.options(values, *filter(usable.get, usable))


def _folders(out: Path, models: Sequence[str]) -> list[Path]:
    if not all(models):
        raise JaxfillError("--model has an empty name.")
    names = [re.sub(r"[^\w.@+-]", "_", Path(redacted(model)).expanduser().resolve().name) for model in models]
    if len({name.casefold() for name in names}) < len(names):
        raise JaxfillError(
            f"Two models would share a folder, among {', '.join(names)}. Study them separately."
        )
    return [out / name for name in names]


def _lenses(given: Sequence[str] | None, models: int) -> Sequence[str | None]:
    if not given:
        return [None] * models
    if len(given) == 1 and not files.path(given[0]).is_file():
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
