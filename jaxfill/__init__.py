"""Read what a language model holds but is not about to say."""

from typing import TYPE_CHECKING, Any

from jaxfill.errors import JaxfillError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxfill.checkpoints.convert import convert as convert
    from jaxfill.checkpoints.loading import load as load
    from jaxfill.experiments.regrading import regrade as regrade
    from jaxfill.experiments.running import run as run
    from jaxfill.lens.directions import direction as direction
    from jaxfill.lens.fit import fit as fit
    from jaxfill.lens.intervention import compare as compare
    from jaxfill.lens.lens import Lens as Lens
    from jaxfill.lens.merging import merge as merge
    from jaxfill.lens.reading import read as read
    from jaxfill.lens.tuned import tune as tune
    from jaxfill.models import edits as edits
    from jaxfill.planning.plan import plan as plan
    from jaxfill.text.corpus import load_corpus as load_corpus

# Imported on first use, so that `jaxfill --help` does not wait for JAX.
_HOMES = {
    "convert": "checkpoints.convert",
    "load": "checkpoints.loading",
    "regrade": "experiments.regrading",
    "run": "experiments.running",
    "direction": "lens.directions",
    "fit": "lens.fit",
    "compare": "lens.intervention",
    "Lens": "lens.lens",
    "merge": "lens.merging",
    "read": "lens.reading",
    "tune": "lens.tuned",
    "edits": "models",
    "plan": "planning.plan",
    "load_corpus": "text.corpus",
}
__all__ = ["JaxfillError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxfill' has no attribute {name!r}")
    return getattr(__import__(f"jaxfill.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__
