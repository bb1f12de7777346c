"""What a run is made from and with: its model, lens, settings, code and hardware."""

import collections
import dataclasses
import functools
import hashlib
import importlib.metadata
import inspect
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxfill
from jaxfill import processes
from jaxfill.experiments import runs
from jaxfill.experiments.experiment import Experiment, Json
from jaxfill.redaction import redacted

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens

_DIGEST_LENGTH = 16
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "scipy", "tokenizers")


def describe(experiment: str, model: Any, lens: "Lens | None", sets: str, settings: Json) -> Json:
    """The start of every summary. Two runs are the same run if their `settings` are equal.

    `model` is a Model, or the stand-in from an experiment's `load_ends`.
    """
    import jax

    from jaxfill.models.model import Model

    whole = isinstance(model, Model)
    made_from = dataclasses.asdict(model.origin.fingerprint) if whole else model.digest
    devices = list(model.mesh.devices.flat) if whole else jax.local_devices()[:1]
    return {
        "format_version": runs.FORMAT_VERSION,
        "experiment": experiment,
        "settings": {
            "model": redacted(model.name),
            "model_digest": runs.checksum(made_from)[:_DIGEST_LENGTH],
            "dtype": str(model.dtype) if whole else None,
            "quantized": model.origin.quantized if whole else None,
            "lens_digest": lens and _lens_digest(lens),
            **settings,
            "jaxfill_version": jaxfill.__version__,  # Another version may measure otherwise.
        },
        "sets": redacted(sets),
        "lens": lens and _about_lens(lens),
        "versions": {"jaxfill": jaxfill.__version__, **_versions(), "device": devices[0].device_kind},
        "hardware": {
            "devices": dict(collections.Counter(device.device_kind for device in devices)),
            "mesh": dict(model.mesh.shape) if whole else None,
            "streamed": whole and model.streamed,
            "processes": processes.count(),
            "system": platform.platform(),
        },
    }


def code_digest(experiment: Experiment | None = None) -> str:
    """Of jaxfill's source, the libraries' versions, and the file that an experiment's `measure` is in.

    A version number does not change with each edit, and trials measured by two versions must not be pooled.
    """
    own = experiment and inspect.isfunction(experiment.measure) and Path(inspect.getfile(experiment.measure))
    outside = _source_digest(own) if own and own.is_file() else None
    return runs.checksum([_PACKAGE_DIGEST, _versions(), outside])[:_DIGEST_LENGTH]


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return libraries | {"python": platform.python_version()}


def _source_digest(*paths: Path) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def _about_lens(lens: "Lens") -> Json:
    """As its file gives it, since a study uses the fresh lens and its restart uses the file."""
    import ml_dtypes

    coarse = {layer: contrast.astype(ml_dtypes.bfloat16) for layer, contrast in lens.contrasts.items()}
    lens = dataclasses.replace(lens, contrasts=coarse)
    return {
        "label": lens.label,
        "quick": lens.quick,
        "skip_first": lens.provenance.skip_first,
        "split_half_errors": {str(layer): error for layer, error in lens.split_half_errors().items()},
    }


def _lens_digest(lens: "Lens") -> str:
    """Of the numbers, so that a lens has the same digest in memory and in any file that keeps them."""
    digest = hashlib.sha256(repr((lens.layers, sorted(lens.biases), lens.target_layer)).encode())
    for arrays in (lens.jacobians, lens.biases):
        for layer in sorted(arrays):
            digest.update(arrays[layer].astype("<f4", order="C", copy=False).data)
    return digest.hexdigest()[:_DIGEST_LENGTH]


# Taken on import, since the files may be edited while this process still runs what they held.
_PACKAGE_DIGEST = _source_digest(*sorted(Path(jaxfill.__file__).parent.rglob("[!.]*.py")))
