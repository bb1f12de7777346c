"""An experiment as a command: the flags that all take, and its own."""

import dataclasses
import functools
from types import ModuleType

from absl import flags

from jaxfill import app
from jaxfill.experiments import running
from jaxfill.experiments.experiment import Experiment, Option
from jaxfill.experiments.plan import MAX_SEEDS, make_plan
from jaxfill.experiments.protocol import CONTROLLED, PROTOCOLS
from jaxfill.experiments.results import renderables
from jaxfill.text.terminal import show

CHOICES = ("sets", "protocol", "seed", "seeds", "items", "chat", "layers", "judge", "out", "overwrite")


def command(experiment: Experiment) -> ModuleType:
    """In the form that `app.run` takes."""
    module = ModuleType(experiment.name, experiment.about)
    vars(module).update(
        define=functools.partial(_define, experiment), main=functools.partial(_main, experiment)
    )
    return module


def define_choices(
    values: app.Flags, *, seeds: bool = True, chat: bool = True, protocols: bool = False
) -> None:
    about = "builtin, official (the article's own items, downloaded), or a folder of your own sets."
    flags.DEFINE_string("sets", "builtin", about, values)
    about = "published follows the article, and controlled mends its weaknesses."
    if protocols:
        flags.DEFINE_list(
            "protocol", CONTROLLED.name, f"{about} Give both, with a comma, to run both.", values
        )
    else:
        flags.DEFINE_enum("protocol", CONTROLLED.name, list(PROTOCOLS), about, values)
    flags.DEFINE_integer("seed", 0, "For controls, permutations and resampling.", 0, None, values)
    if seeds:
        flags.DEFINE_integer("seeds", 1, "Pool this many seeds, from --seed up.", 1, MAX_SEEDS, values)
    flags.DEFINE_integer(
        "items", None, "Keep only the first items of each set, for a short run.", 1, None, values
    )
    if chat:
        flags.DEFINE_bool("chat", False, "Put prompts in the model's chat template.", values)
    flags.DEFINE_bool("overwrite", False, "Measure again, replacing any run that is there.", values)


def define_judge(values: app.Flags) -> None:
    about = "A Claude model to grade free text as well. This sends the texts to the Claude API, at your cost."
    flags.DEFINE_string("judge", None, about, values)


def _define(experiment: Experiment, values: app.Flags) -> None:
    if experiment.load_ends:
        flags.DEFINE_string("model", None, "A hub id or a model's folder.", values, required=True)
    else:
        app.define_model(values)
    if experiment.lens == "optional":
        app.define_lens(values)
    elif experiment.lens == "required":
        about = "A lens file, ours or a published .pt, or a hub repository such as neuronpedia/jacobian-lens."
        flags.DEFINE_string("lens", None, about, values)
    about = "A folder. The run is written to a folder inside it, named after the experiment."
    flags.DEFINE_string("out", None, about, values, required=True)
    define_choices(values, seeds=experiment.seeded, chat=not experiment.load_ends)
    if experiment.layers:
        default = "the workspace band" if experiment.layers == "band" else "all that the lens has"
        app.define_indices("layers", f"By default, {default}.", values)
    if experiment.questions:
        define_judge(values)
    for option in experiment.options:
        _define_option(option, values)


def _define_option(option: Option, values: app.Flags) -> None:
    """`make_plan` parses the text, as it does for Python."""
    if isinstance(option.default, bool):
        flags.DEFINE_bool(option.name, option.default, option.about, values)
    elif isinstance(option.default, tuple | None):
        flags.DEFINE_list(
            option.name, option.default and ",".join(map(str, option.default)), option.about, values
        )
    else:
        flags.DEFINE_string(option.name, str(option.default), option.about, values)


def _main(experiment: Experiment, values: app.Flags) -> None:
    # Whatever can be refused without the model is, since a large one takes minutes to load.
    names = [name for name in CHOICES if name in values] + [option.name for option in experiment.options]
    plan = make_plan(experiment, **app.options(values, *names))
    plan = dataclasses.replace(plan, flags=values.flag_values_dict())
    lens = values.lens if "lens" in values else None
    running.check_lens(experiment, lens)
    if lens is not None:
        from jaxfill.lens.lens_files import load_lens

        lens = load_lens(lens, values.model)
    result = running.carry_out(plan, values.model if experiment.load_ends else app.load_model(values), lens)
    show(*renderables(experiment, result.summary), f"Wrote {plan.folder}.")
