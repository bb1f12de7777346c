"""The study's experiments, by name."""

import importlib
import importlib.util

from jaxfill.errors import JaxfillError
from jaxfill.experiments.experiment import Experiment

_ORDER = (
    "audit",
    "lens_comparison",
    "language",
    "typo",
    "capture",
    "self_report",
    "cone",
    "fact_swap",
    "two_hop",
    "poetry",
)


def names() -> list[str]:
    return [name for name in _ORDER if importlib.util.find_spec(f"{__package__}.{name}")]


def find(name: str) -> Experiment:
    if name not in names():
        raise JaxfillError(f"There is no experiment {name!r}. Choose from {', '.join(names())}.")
    return importlib.import_module(f"{__package__}.{name}").EXPERIMENT
