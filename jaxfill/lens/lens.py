"""A lens: one matrix per layer that carries residuals to the final layer's basis."""

import dataclasses
import logging
import re
import weakref
from typing import Literal

import numpy as np
from jaxtyping import Float

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.lens.provenance import QUICK_BELOW_TOKENS, Provenance
from jaxfill.lens.torch_files import short_name
from jaxfill.models.model import Model, Origin

logger = logging.getLogger(__name__)

Matrices = dict[int, Float[np.ndarray, "embed_out embed_in"]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Lens:
    jacobians: Matrices  # In a tuned lens, the trained matrices.
    target_layer: int  # Negative, counting from the end, in a published lens not yet bound to a model.
    provenance: Provenance = Provenance()
    # The mean over prompts of +J for the first half and -J for the second. With J it gives each half's mean.
    contrasts: Matrices = dataclasses.field(default_factory=dict)
    biases: dict[int, Float[np.ndarray, " embed_out"]] = dataclasses.field(default_factory=dict)
    _bound: weakref.ref[Model] | None = None  # Weak, so that a lens does not keep a model in memory.

    def __repr__(self) -> str:
        return f"<Lens: {self.label}>"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_bound": None}

    @classmethod
    def load(cls, source: PathLike, model: Model | None = None) -> "Lens":
        """Reads our format or a published `.pt`, from a path, a bucket or the hub, and checks it against `model`."""
        from jaxfill.lens.lens_files import load_lens

        lens = load_lens(source, None if model is None else model.name)
        return lens if model is None else lens.bound_to(model)

    def save(self, path: PathLike) -> None:
        """Writes safetensors or, if the name ends in `.pt`, the published format."""
        from jaxfill.lens.lens_files import save_lens

        save_lens(self, files.path(path))

    @property
    def layers(self) -> list[int]:
        return sorted(self.jacobians)

    @property
    def kind(self) -> Literal["jacobian", "tuned"]:
        return "tuned" if self.provenance.tuning else "jacobian"

    @property
    def quick(self) -> bool:
        """Whether the prompts were too short for this to be the published estimator."""
        made = self.provenance
        short = made.tokens and made.prompts and made.tokens < QUICK_BELOW_TOKENS * made.prompts
        return bool(short) and self.kind == "jacobian"

    @property
    def label(self) -> str:
        made, errors = self.provenance, self.split_half_errors()
        name = "tuned lens" if self.kind == "tuned" else "Jacobian lens"
        parts = [f"quick {name} (short prompts)" if self.quick else name]
        if made.prompts:
            length = f" of {made.tokens / made.prompts:.0f} tokens" if made.tokens else ""
            parts.append(f"{made.prompts} prompt{'s' * (made.prompts > 1)}{length}")
        if errors:
            parts.append(f"median split-half error {np.median(list(errors.values())):.0%}")
        return ", ".join(parts)

    def jacobian(self, layer: int) -> np.ndarray:
        if layer not in self.jacobians:
            raise JaxfillError(f"The lens has no layer {layer}; it has {self.layers}.")
        return self.jacobians[layer]

    def split_half_errors(self) -> dict[int, float]:
        """Per layer, `|A - B| / |A + B|` for the means of two halves of the prompts.

        It estimates the lens's relative sampling error. It is empty for one prompt or a published lens.
        """
        total, first = self.provenance.prompts or 0, self.provenance.first_half
        errors = {}
        for layer, contrast in self.contrasts.items() if total > 1 else ():
            mean = self.jacobians[layer]
            one, other = (mean + contrast) / first, (mean - contrast) / (total - first)
            errors[layer] = float(np.linalg.norm(one - other) / np.linalg.norm(one + other))
        return errors

    def bound_to(self, model: Model) -> "Lens":
        """This lens, checked against `model`. The same model in another dtype, or converted, is accepted."""
        if self._bound and self._bound() is model:
            return self
        checked = self.checked_against(model.origin, model.config.layers, model.config.embed)
        return dataclasses.replace(checked, _bound=weakref.ref(model))

    def checked_against(self, origin: Origin, layers: int, embed: int, *, whole: bool = True) -> "Lens":
        """`bound_to` for a model that is not loaded. Unless it is `whole`, only the weights that it has count."""
        made = self.provenance
        target = self.target_layer + layers * (self.target_layer < 0)
        shape, difference = self.jacobians[self.layers[0]].shape, None
        if shape != (embed, embed):
            difference = f"its matrices are {shape[0]} by {shape[1]}, and the model's width is {embed}"
        elif not self._ends_at(target) or target >= layers:
            difference = f"it carries layer {self.layers[-1]} to {target}, and the model has {layers} layers"
        elif made.fingerprint:
            ours, theirs = made.fingerprint, origin.fingerprint
            samples = {name: row for name, row in ours.samples.items() if whole or name in theirs.samples}
            difference = dataclasses.replace(ours, samples=samples).difference(theirs)
        elif made.model and _differ_by_name(made.model, origin.name):
            difference = "the names differ, and a published lens carries no other proof of its model"
        else:
            logger.warning(
                "This lens (of %s, layers %d to %d) has no fingerprint, so only its shape was checked against %s.",
                *(made.model or "an unnamed model", self.layers[0], self.layers[-1], origin.name),
            )
        if difference:
            raise JaxfillError(
                f"This lens was fitted on {made.model or 'another model'}, not {origin.name}: {difference}."
            )
        if (fitted_on := made.estimator and made.estimator.quantized) != origin.quantized:
            weights = (fitted_on or "original", origin.quantized or "original")
            logger.warning(
                "This lens was fitted on the model's %s weights, and is used on its %s ones.", *weights
            )
        jacobians = {layer: matrix for layer, matrix in self.jacobians.items() if layer != target}
        return dataclasses.replace(self, jacobians=jacobians, target_layer=target, _bound=None)

    def _ends_at(self, target: int) -> bool:
        """Some writers store the identity for the target layer. Any other matrix there is a deeper model's."""
        last = self.jacobians[self.layers[-1]]
        return self.layers[-1] < target or (
            self.layers[-1] == target and np.allclose(last, np.eye(len(last)), atol=1e-2)
        )


def _differ_by_name(fitted_on: str, loaded: str) -> bool:
    """A folder can be called anything, so only a hub id counts. A branch such as `step1000` is another model."""
    if files.is_remote(loaded) or files.path(loaded).is_dir():
        return False
    branches = {re.sub("^(main|[0-9a-f]{7,40})$", "", name.partition("@")[2]) for name in (fitted_on, loaded)}
    return short_name(fitted_on).casefold() != short_name(loaded).casefold() or len(branches) > 1
