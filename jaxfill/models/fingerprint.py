"""Telling whether two checkpoints are the same model.

A hash cannot, since saving in another dtype changes every byte. So a fingerprint holds the config that
shapes the forward pass and a few numbers from every weight, which are compared up to rounding.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfill.models.config import ModelConfig

SAMPLE_SIZE = 16
_ROUNDING = 2.0**-7  # One step of bfloat16, the coarsest float that checkpoints are saved in.
_UNDERFLOW = 2.0**-23  # And two steps of float16's smallest numbers.
_NOT_IN_THE_MATHS = ("context", "tied")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    config: dict[str, Any]
    samples: dict[str, list[float]]

    @classmethod
    def of(cls, config: ModelConfig, samples: Mapping[str, np.ndarray]) -> "Fingerprint":
        fields = {
            key: value for key, value in dataclasses.asdict(config).items() if key not in _NOT_IN_THE_MATHS
        }
        numbers = {name: np.asarray(row[:SAMPLE_SIZE], np.float32).tolist() for name, row in samples.items()}
        return cls(_flattened(json.loads(json.dumps(fields))), numbers)

    def difference(self, other: "Fingerprint") -> str | None:
        """What shows that `other` is another model, if anything does."""
        # Only shared keys count, so that a field added in a later release does not orphan old lenses.
        for key in (key for key in self.config if key in other.config):
            if self.config[key] != other.config[key]:
                return f"{key} is {self.config[key]} in one and {other.config[key]} in the other"
        for name in sorted(self.samples.keys() | other.samples.keys()):
            ours, theirs = np.array(self.samples.get(name, [])), np.array(other.samples.get(name, []))
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=_ROUNDING, atol=_UNDERFLOW):
                return f"their weights differ in {name}"
        return None


def _flattened(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys. A section is itself a key, so that one that is absent differs from one that is present."""
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flat |= {prefix + key: "set", **_flattened(value, f"{prefix}{key}.")}
        else:
            flat[prefix + key] = value
    return flat
