"""A run's choices, checked and with its data read, before any model is loaded."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.experiments import attempts, runs
from jaxfill.experiments.experiment import Experiment, Json, Option
from jaxfill.experiments.judge import Judge
from jaxfill.experiments.protocol import Protocol, as_protocol
from jaxfill.experiments.sources import Source
from jaxfill.files import PathLike
from jaxfill.redaction import redacted

MAX_SEEDS = 1000
_KINDS = {bool: "true or false", int: "whole numbers", float: "finite numbers", str: "text"}


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment
    data: Any
    sets: str
    protocol: Protocol
    options: Json
    layers: Any  # As asked for. Which layers that means depends on the model.
    settings: Json  # Those that are known without the model.
    folder: Path | None
    overwrite: bool
    judge: Judge | None
    flags: Json | None = None  # The command's, to be recorded.
    job: str | None = None  # Shared by the runs of a study, and by its restarts.
    sibling: Path | None = None  # This experiment's folder under another protocol of the same study.


def make_plan(
    experiment: Experiment,
    *,
    sets: PathLike = "builtin",
    protocol: str | Protocol = "controlled",
    seed: int = 0,
    seeds: int = 1,
    items: int | None = None,
    layers: Any = None,
    chat: bool = False,
    judge: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **own: Any,
) -> Plan:
    _check_whole("The seed", seed, 0, 2**31)
    _check_whole("seeds", seeds, 1, MAX_SEEDS)
    _check_whole("items", 1 if items is None else items, 1, 2**31)
    for name, unusable in {
        "seeds": seeds > 1 and not experiment.seeded,
        "layers": layers is not None and not experiment.layers,
        "chat": chat and experiment.load_ends,
        "a judge": judge is not None and not experiment.questions,
    }.items():
        if unusable:
            raise JaxfillError(f"{experiment.name} has no use for {name}.")
    protocol, options, source = as_protocol(protocol), _options(experiment, own), Source(sets, items)
    data = experiment.load(source, options)
    switches = dataclasses.asdict(protocol)
    settings = {
        "protocol": switches.pop("name"),
        "switches": switches,
        "seed": seed,
        "seeds": seeds,
        "items": items,
        "chat": bool(chat),
        **redacted(options),
        "sets_digest": source.digest,
    }
    folder = None if out is None else runs.run_folder(out, experiment.name)
    if folder:
        attempts.check_folder(folder, experiment.name, settings, overwrite)
    asker = None if judge is None else Judge(judge)
    return Plan(experiment, data, source.sets, protocol, options, layers, settings, folder, overwrite, asker)


def _check_whole(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise JaxfillError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def _options(experiment: Experiment, given: Mapping[str, Any]) -> Json:
    known = {option.name: option for option in experiment.options}
    for name in given.keys() - known.keys():
        raise JaxfillError(
            f"{experiment.name} has no option {name!r}. Its own are: {', '.join(known) or 'none'}."
        )
    return {name: _parsed(option, given.get(name, option.default)) for name, option in known.items()}


def _parsed(option: Option, value: Any) -> Any:
    """The same plain value, whether it came from a flag or from Python."""
    if value is None and option.default is None:
        return None
    if not isinstance(option.default, tuple | None):
        return _as_kind(option.name, value, type(option.default))
    parts = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    kind = type(option.default[0]) if option.default else str
    listed = [
        _as_kind(option.name, part, kind) for part in (parts if hasattr(parts, "__iter__") else [parts])
    ]
    if len(set(listed)) < len(listed) or (option.default and not listed):
        raise JaxfillError(f"{option.name} needs at least one value, and each only once; got {listed}.")
    return listed


def _as_kind(name: str, value: Any, kind: type) -> Any:
    parsed: Any
    try:
        parsed = {"true": True, "false": False}.get(str(value).lower()) if kind is bool else kind(str(value))
    except ValueError:
        parsed = None
    if value is None or type(parsed) is not kind or (isinstance(parsed, float) and not math.isfinite(parsed)):
        raise JaxfillError(f"{name} takes {_KINDS[kind]}, not {value!r}.")
    return parsed
