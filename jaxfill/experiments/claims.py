"""The article's claims, and the rules by which a run's evidence becomes a verdict on each.

The evidence is an estimate from `statistics`: its `value`, `low`, `high`, `items` and, for a test, `p_value`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

SUPPORTED, NOT_SUPPORTED, UNTESTABLE = "supported", "not supported", "cannot be tested on this model"
MIN_ITEMS = 10
# The correction is for the whole study, whatever part of it is run, so that no verdict depends on the others.
STUDY_CLAIMS = 24
ALPHA = 0.05 / STUDY_CLAIMS

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Claim:
    id: str  # Such as "typo.erasure".
    wording: str
    published: str  # The published figure, in words,
    model: str  # and the model that it is for.


def effect(
    claim: Claim, estimate: Mapping[str, Any], direction: Literal[1, -1] = 1, *, measure: str = ""
) -> Json:
    """Supported if a difference from the control has the claimed sign and a p-value below `ALPHA`.

    `measure` says what was estimated, such as "full flips, edit less control".
    """
    rule = f"{'above' if direction > 0 else 'below'} its control at p < 0.05/{STUDY_CLAIMS}"
    value, p_value = estimate["value"], estimate["p_value"]
    holds = None if value is None or p_value is None else value * direction > 0 and p_value < ALPHA
    # With many control seeds, three items alone could reach that p-value.
    holds = holds and estimate.get("differing", MIN_ITEMS) >= MIN_ITEMS
    return _judged(claim, estimate, measure, rule, holds)


def absence(
    claim: Claim,
    estimate: Mapping[str, Any],
    below: float | None = None,
    above: float | None = None,
    *,
    measure: str = "",
) -> Json:
    """Supported if the whole 95% interval lies below one bound, above the other, or between both.

    A test that finds nothing is no evidence of absence. An end of None is unbounded.
    """
    bounds = {"above": above, "below": below}
    scale, unit = (100, "%") if estimate.get("percent") else (1, "")
    limits = " and ".join(f"{side} {at * scale:.3g}{unit}" for side, at in bounds.items() if at is not None)
    if not limits:
        raise ValueError("A claim of absence needs a bound.")
    low, high = estimate["low"], estimate["high"]
    under = below is None or (high is not None and high < below)
    over = above is None or (low is not None and low > above)
    return _judged(claim, estimate, measure, f"95% interval {limits}", under and over)


def untestable(claim: Claim, reason: str) -> Json:
    """For a claim that a run cannot speak to, as when its protocol lacks the arm."""
    blank = {"verdict": UNTESTABLE, "measure": "", "rule": "", "estimate": None}
    return dataclasses.asdict(claim) | blank | {"reason": reason}


def _judged(claim: Claim, estimate: Mapping[str, Any], measure: str, rule: str, holds: bool | None) -> Json:
    evidence = {"measure": measure, "rule": rule, "estimate": dict(estimate)}
    if estimate["items"] < MIN_ITEMS:
        return untestable(claim, f"It needs {MIN_ITEMS} items, and has {estimate['items']}.") | evidence
    if holds is None:
        return untestable(claim, "There is nothing to test it against.") | evidence
    verdict = SUPPORTED if holds else NOT_SUPPORTED
    return dataclasses.asdict(claim) | {"verdict": verdict} | evidence | {"reason": ""}
