"""Joining fits of different prompts into the lens that one fit of them all would give."""

import collections
from collections.abc import Iterable

from jaxfill.errors import JaxfillError
from jaxfill.lens.lens import Lens


def merge(lenses: Iterable[Lens]) -> Lens:
    """The mean of the lenses, weighted by their prompt counts. It holds only two at a time."""
    merged = None
    for lens in lenses:
        if lens.kind == "tuned":
            raise JaxfillError("A tuned lens cannot be merged: it is trained, not averaged.")
        if not (lens.provenance.prompt_hashes and lens.contrasts):
            raise JaxfillError(
                "Only Jacobian lenses in jaxfill's own format can be merged. A .pt file holds too little."
            )
        merged = lens if merged is None else _merge_two(merged, lens)
    if merged is None:
        raise JaxfillError("There are no lenses to merge.")
    return merged


def difference(one: Lens, other: Lens) -> str | None:
    """What, other than their prompts, keeps two fits from being one."""
    ours, theirs = one.provenance, other.provenance
    if not (ours.fingerprint and theirs.fingerprint and ours.estimator and theirs.estimator):
        return "one of them does not record how it was fitted"
    if found := ours.fingerprint.difference(theirs.fingerprint):
        return f"the models are {ours.model} and {theirs.model}, and {found}"
    settings = [
        dict(estimator) | {"target_layer": lens.target_layer, "layers": lens.layers}
        for lens, estimator in ((one, ours.estimator), (other, theirs.estimator))
    ]
    for name, value in settings[0].items():
        if value != settings[1][name]:
            return f"{name} is {value} in one and {settings[1][name]} in the other"
    return None


def _merge_two(one: Lens, other: Lens) -> Lens:
    if found := difference(one, other):
        raise JaxfillError(f"These lenses cannot be merged: {found}.")
    ours, theirs = one.provenance, other.provenance
    if shared := collections.Counter(ours.prompt_hashes) & collections.Counter(theirs.prompt_hashes):
        raise JaxfillError(
            f"These lenses cannot be merged: {len(shared)} prompts are in both, and would count twice."
        )
    counts = len(ours.prompt_hashes), len(theirs.prompt_hashes)
    our_share, their_share = (count / sum(counts) for count in counts)
    # A fit's first half is the larger one. Crossing the halves when both are keeps the merged ones even.
    crossed = all(count % 2 for count in counts)
    made = {
        "corpus": ours.corpus if ours.corpus == theirs.corpus else f"{ours.corpus} + {theirs.corpus}",
        "prompts": sum(counts),
        "prompt_hashes": ours.prompt_hashes + theirs.prompt_hashes,
        "tokens": (ours.tokens or 0) + (theirs.tokens or 0),
        "first_half": ours.first_half + (counts[1] - theirs.first_half if crossed else theirs.first_half),
        "changes": (),
        "converged": False,
        "check_error": max(ours.check_error or 0, theirs.check_error or 0),
    }
    sign = -1 if crossed else 1
    return Lens(
        {
            layer: our_share * one.jacobians[layer] + their_share * other.jacobians[layer]
            for layer in one.layers
        },
        one.target_layer,
        ours.model_copy(update=made),
        {
            layer: our_share * one.contrasts[layer] + sign * their_share * other.contrasts[layer]
            for layer in one.layers
        },
    )
