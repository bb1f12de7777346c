"""Running an experiment: measure, grade, summarise and store."""

import logging
import os
from typing import TYPE_CHECKING, Any

from jaxfill.errors import JaxfillError
from jaxfill.experiments import catalogue, runs
from jaxfill.experiments.experiment import Context, Experiment
from jaxfill.experiments.plan import Plan, make_plan
from jaxfill.experiments.regrading import as_stored, assess, judged
from jaxfill.experiments.results import Result

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens

logger = logging.getLogger(__name__)


def run(experiment: str | Experiment, model: Any, lens: "Lens | None" = None, **choices: Any) -> Result:
    """Runs an experiment on a loaded model, as `jaxfill run` does.

    The keyword arguments are that command's flags: `sets`, `protocol`, `seed`, `seeds`, `items`, `layers`, `chat`,
    `judge`, `out`, `overwrite`, and the experiment's own. With `out` it writes `out/NAME`, or reuses that run.
    """
    experiment = catalogue.find(experiment) if isinstance(experiment, str) else experiment
    return carry_out(make_plan(experiment, **choices), model, lens)


def carry_out(plan: Plan, model: Any, lens: "Lens | None") -> Result:
    """The measurements are stored before the judge is asked, so that its failure loses nothing."""
    result = _measured(plan, model, lens)
    if plan.judge and runs.is_writer():
        result = judged(result, plan.judge)
        if plan.folder:
            runs.write_run(plan.folder, result, plan.overwrite)
    return result


def _measured(plan: Plan, model: Any, lens: "Lens | None") -> Result:
    experiment, settings = plan.experiment, plan.settings
    check_lens(experiment, lens)
    lens = None if experiment.lens == "unused" else lens
    if experiment.load_ends:
        model, lens = experiment.load_ends(model, lens)
    elif isinstance(model, str | os.PathLike):
        raise JaxfillError(f"{experiment.name} needs a loaded model. Pass jaxfill.load({str(model)!r}).")
    else:
        lens = lens and lens.bound_to(model)
    layers = _layers(plan, model, lens)
    header = runs.describe(experiment.name, model, lens, plan.sets, settings | {"layers": layers})
    if plan.folder:
        runs.check_folder(plan.folder, header["settings"], plan.overwrite)
        if not plan.overwrite and (plan.folder / runs.SUMMARY).exists():
            logger.info("%s holds this run already. Pass --overwrite to measure it again.", plan.folder)
            stored = runs.read_run(plan.folder)
            return Result(stored.summary, stored.records, experiment)
    seeds = range(settings["seed"], settings["seed"] + settings["seeds"])
    context = Context(
        model, lens, plan.protocol, list(seeds), layers, settings["chat"], plan.options, folder=plan.folder
    )
    records = [record | {"seed": record.get("seed")} for record in experiment.measure(context, plan.data)]
    result = assess(experiment, header | {"layers": layers, "details": context.details}, as_stored(records))
    if plan.folder:
        runs.write_run(plan.folder, result, plan.overwrite)
    return result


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
