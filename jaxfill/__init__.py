"""Read what a language model holds but is not about to say."""

from typing import TYPE_CHECKING, Any

from jaxfill.errors import JaxfillError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxfill.checkpoints.loading import load
    from jaxfill.lens.fit import fit
    from jaxfill.lens.lens import Lens
    from jaxfill.lens.reading import read
    from jaxfill.models import edits
    from jaxfill.text.corpus import load_corpus

# Imported on first use, so that `jaxfill --help` does not wait for JAX.
_HOMES = {
    "load": "checkpoints.loading",
    "edits": "models",
    "fit": "lens.fit",
    "Lens": "lens.lens",
    "read": "lens.reading",
    "load_corpus": "text.corpus",
}
__all__ = ["JaxfillError", "Lens", "edits", "fit", "load", "load_corpus", "read"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxfill' has no attribute {name!r}")
    return getattr(__import__(f"jaxfill.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__
