"""Running an experiment: measure, grade, summarise and store."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

from jaxfill import out_of_memory, processes
from jaxfill.errors import JaxfillError
from jaxfill.experiments import attempts, catalogue, identity, journal, runs
from jaxfill.experiments.experiment import Context, Experiment, Json
from jaxfill.experiments.plan import Plan, make_plan
from jaxfill.experiments.regrading import as_stored, assess, judged
from jaxfill.experiments.results import Result

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens


def run(experiment: str | Experiment, model: Any, lens: "Lens | None" = None, **choices: Any) -> Result:
    """Runs an experiment on a loaded model, as `jaxfill run` does.

    The keyword arguments are that command's flags: `sets`, `protocol`, `seed`, `seeds`, `items`, `layers`, `chat`,
    `judge`, `out`, `overwrite`, and the experiment's own. With `out` it writes, resumes or reuses `out/NAME`.
    """
    experiment = catalogue.find(experiment) if isinstance(experiment, str) else experiment
    return carry_out(make_plan(experiment, **choices), model, lens)


def carry_out(plan: Plan, model: Any, lens: "Lens | None") -> Result:
    """The measurements are stored before the judge is asked, so that its failure loses nothing."""
    experiment, folder = plan.experiment, plan.folder
    model, lens = _prepared(experiment, model, lens)
    layers = _layers(plan, model, lens)
    header = identity.describe(experiment.name, model, lens, plan.sets, plan.settings | {"layers": layers})
    processes.require_same("lens, sets and settings", lambda: header["settings"])
    with _attempt(plan, header) as stored:
        if stored:
            result = Result(stored.summary, stored.records, experiment)
        else:
            result = _measured(plan, model, lens, header | {"layers": layers})
            if folder:
                attempts.store(folder, result)
        if plan.judge:
            result = judged(result, plan.judge)
            if folder:
                processes.by_writer(lambda: runs.write_run(folder, result))
    return result


def _prepared(experiment: Experiment, model: Any, lens: "Lens | None") -> tuple[Any, "Lens | None"]:
    check_lens(experiment, lens)
    lens = None if experiment.lens == "unused" else lens
    if experiment.load_ends:
        return experiment.load_ends(model, lens)
    if isinstance(model, str | os.PathLike):
        raise JaxfillError(f"{experiment.name} needs a loaded model. Pass jaxfill.load({str(model)!r}).")
    return model, lens and lens.bound_to(model)


def _attempt(plan: Plan, header: Json) -> contextlib.AbstractContextManager[runs.Run | None]:
    if plan.folder is None:
        return contextlib.nullcontext()
    code = identity.code_digest(plan.experiment)
    return attempts.attempt(
        plan.folder, header, code=code, flags=plan.flags, overwrite=plan.overwrite, job=plan.job
    )


def _measured(plan: Plan, model: Any, lens: "Lens | None", header: Json) -> Result:
    experiment, settings = plan.experiment, plan.settings
    seeds = list(range(settings["seed"], settings["seed"] + settings["seeds"]))
    staging = plan.folder and plan.folder / runs.MEASURING
    choices = (plan.protocol, seeds, header["layers"], settings["chat"], plan.options)
    context = Context(model, lens, *choices, folder=staging, sibling=plan.sibling)
    kept = "The trials so far" if staging else None
    with out_of_memory.explained(kept), journal.kept_in(staging and staging / attempts.JOURNAL):
        records = [record | {"seed": record.get("seed")} for record in experiment.measure(context, plan.data)]
    return assess(experiment, header | {"details": context.details}, as_stored(records))


def check_lens(experiment: Experiment, lens: object) -> None:
    if lens is None and experiment.lens == "required":
        raise JaxfillError(
            f"{experiment.name} needs a lens. Fit one with `jaxfill fit`, and pass it as --lens."
        )


def _layers(plan: Plan, model: Any, lens: "Lens | None") -> list[int]:
    from jaxfill.lens.directions import workspace_band
    from jaxfill.models.selection import resolve_layers

    if plan.experiment.layers is None:
        return []
    depth = model.config.layers
    if plan.layers is not None:
        layers = sorted(resolve_layers(plan.layers, depth))
    elif plan.experiment.layers == "band":
        layers = list(workspace_band(depth))
    else:
        layers = lens.layers if lens else list(range(depth - 1))
    if not layers:
        raise JaxfillError(f"{model.name} has too few layers: there is nothing to use before its output.")
    if lens and (missing := sorted(set(layers) - set(lens.layers))):
        raise JaxfillError(f"The lens lacks layers {missing}. Choose --layers among {lens.layers}.")
    return layers
