"""Rates with 95% intervals, and a permutation test. The independent unit is the item, not the trial."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import ArrayLike, Float, Int

BOOTSTRAP_DRAWS = 10_000
PERMUTATIONS = 9_999
_Z = 1.959963984540054  # The normal distribution's 97.5th percentile.

PerItem = Float[np.ndarray, " item"]


def rate(
    counts: Float[ArrayLike, " item"],
    totals: Float[ArrayLike, " item"],
    interval: Literal["wilson", "bootstrap"],
    seed: int = 0,
) -> dict[str, Any]:
    """The pooled rate of `counts` successes in each item's `totals` trials. With no trials it is None."""
    successes, trials = np.asarray(counts, float), np.asarray(totals, float)
    if not trials.sum():
        return {"rate": None, "low": None, "high": None}
    low, high = _wilson(successes, trials) if interval == "wilson" else _bootstrap(successes, trials, seed)
    return {"rate": float(successes.sum() / trials.sum()), "low": float(low), "high": float(high)}


def _wilson(counts: PerItem, totals: PerItem) -> tuple[float, float]:
    """Wilson's interval, for as many independent trials as would vary as much as these items do.

    With one trial an item it is the usual interval. scipy's takes only whole numbers of trials.
    """
    trials, share = totals.sum(), counts.sum() / totals.sum()
    if 0 < share < 1:
        variance = np.square(counts - share * totals).sum() / trials**2
        size = share * (1 - share) / max(variance, share * (1 - share) / trials)
    else:  # Nothing shows how alike an item's trials are, so count each item once.
        size = trials**2 / np.square(totals).sum()
    pull = _Z**2 / size
    middle, half = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (middle - half) / (1 + pull) if share > 0 else 0, (middle + half) / (1 + pull) if share < 1 else 1


def _bootstrap(counts: PerItem, totals: PerItem, seed: int) -> tuple[float, float]:
    """The percentile bootstrap over items. Drawing a count for each outcome keeps large sets cheap."""
    outcomes, frequencies = np.unique(np.stack([counts, totals], 1), axis=0, return_counts=True)
    draws = np.random.default_rng(seed).multinomial(len(counts), frequencies / len(counts), BOOTSTRAP_DRAWS)
    successes, trials = (draws @ outcomes).T
    low, high = np.percentile(successes / trials, [2.5, 97.5])
    return low, high


def permutation_p(
    blocks: Sequence[Int[np.ndarray, "prompt item"]], seed: int = 0, permutations: int = PERMUTATIONS
) -> float:
    """The one-sided p-value that prompts score no higher with their own items than with any others.

    Entry `[i, k]` of a square block is item k's score on prompt i. Items are shuffled within their block.
    Every pairing must be allowed, an item's own and those with the same label too: ruling some out would
    depend on the true pairing, which would then no longer be one draw among equals.
    """
    rng, shuffled = np.random.default_rng(seed), np.zeros(permutations, np.int64)
    for block in (block for block in blocks if block.any()):
        prompts = np.arange(len(block))
        shuffled += block[prompts, rng.permuted(np.tile(prompts, (permutations, 1)), axis=1)].sum(1)
    observed = sum(np.trace(block) for block in blocks)
    return (1 + int((shuffled >= observed).sum())) / (1 + permutations)
