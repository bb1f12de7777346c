"""The mean of the prompts' Jacobians so far. Its whole state is a `Lens`, so a saved one resumes exactly."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxfill.errors import JaxfillError
from jaxfill.lens.lens import Lens
from jaxfill.models.mesh import MODEL_AXES, constrain, to_host


def prompt_hash(ids: np.ndarray) -> str:
    return hashlib.sha256(ids.astype("<i8").tobytes()).hexdigest()[:16]


class RunningMean:
    def __init__(self, start: Lens, mesh: Mesh, *, on_host: bool) -> None:
        """`on_host` is for streamed models, whose lens may itself not fit on the device."""
        self.provenance, self._start, self._mesh, self._on_host = start.provenance, start, mesh, on_host
        self._sums: dict[int, Any] = {
            layer: (start.jacobians[layer], start.contrasts[layer]) for layer in start.layers
        }
        self._changes: dict[int, list[Array]] = {layer: [] for layer in start.layers}
        self._counts = dict.fromkeys(start.layers, len(start.provenance.prompt_hashes))

    def add(self, layer: int, jacobians: Array, count: int) -> None:
        """Adds the first `count` of a batch of Jacobians."""
        for row in range(count):
            self._counts[layer] += 1
            *updated, change = _update(*self._sums[layer], jacobians, row, self._counts[layer], self._mesh)
            self._sums[layer] = to_host(updated) if self._on_host else updated
            self._changes[layer].append(change)

    def close(self, prompts: Sequence[np.ndarray], check_error: float) -> None:
        """Records prompts that have now been added at every layer."""
        made = self.provenance
        changes = np.array(to_host(list(self._changes.values())))
        self._changes = {layer: [] for layer in self._changes}
        if not (finite := np.isfinite(changes).all(0)).all():
            number = len(made.prompt_hashes) + int(finite.argmin())
            raise JaxfillError(
                f"The Jacobian of prompt {number} is not finite, so the fit has stopped. Try float32."
            )
        hashes = made.prompt_hashes + tuple(map(prompt_hash, prompts))
        update = {
            "prompts": len(hashes),
            "prompt_hashes": hashes,
            "tokens": (made.tokens or 0) + sum(map(len, prompts)),
            "first_half": (len(hashes) + 1) // 2,
            "changes": made.changes + tuple(changes.mean(0).tolist()[0 if made.prompt_hashes else 1 :]),
            "check_error": max(made.check_error or 0, check_error),
        }
        self.provenance = made.model_copy(update=update)

    def lens(self, **provenance: Any) -> Lens:
        return dataclasses.replace(
            self._start,
            jacobians={layer: np.array(to_host(mean)) for layer, (mean, _) in self._sums.items()},
            contrasts={layer: np.array(to_host(contrast)) for layer, (_, contrast) in self._sums.items()},
            provenance=self.provenance.model_copy(update=provenance),
        )


@functools.partial(jax.jit, static_argnames="mesh")
def _update(
    mean: Array, contrast: Array, jacobians: Array, row: int, count: int, mesh: Mesh
) -> tuple[Array, ...]:
    """Prompts go to the two halves in turn. Also returns how far the mean moved, relative to its size."""
    jacobian = jacobians[row]
    step = (jacobian - mean) / count
    contrast += (jnp.where(count % 2, jacobian, -jacobian) - contrast) / count
    change = jnp.linalg.norm(step) / jnp.where(count > 1, jnp.linalg.norm(mean), 1)
    return constrain(mean + step, mesh, MODEL_AXES), constrain(contrast, mesh, MODEL_AXES), change
