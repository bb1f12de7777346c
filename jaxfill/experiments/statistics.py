"""Estimates with 95% intervals, and exact tests. The independent unit is the item, not the trial or the seed.

`by_item` gathers an arm's outcomes from records. From those, `proportion`, `mean`, `difference` and
`rate_difference` give an estimate: a dict of `value`, `low`, `high`, `items` and `percent`, which says how to show
it. `claims` and `cells.estimate` take such estimates. What cannot be estimated is None.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxfill.experiments.protocol import Protocol

BOOTSTRAP_DRAWS = 10_000
PERMUTATIONS = 9_999
PAIRED_PERMUTATIONS = 99_999
_MANY_ITEMS = 256  # Past this, draws are made in ways that cost less for each item.
_JOINT_CHOICES = 2**12
_COUNTS_AT_ONCE = 2**18  # Bounds the bootstrap's memory.
_Z = 1.959963984540054  # The normal distribution's 97.5th percentile.

PerItem = Float[np.ndarray, " item"]
Json = dict[str, Any]
Outcomes = dict[Hashable, dict[int | None, list[float]]]  # Each item's trials, by seed.


def by_item(
    records: Iterable[Json], outcome: str | Callable[[Json], Any], item: str = "item", **where: Any
) -> Outcomes:
    """The `outcome`, a field or a function, of the records whose fields equal `where`. None is left out."""
    outcomes: Outcomes = {}
    for record in records:
        if all(record.get(field) == wanted for field, wanted in where.items()):
            value = record[outcome] if isinstance(outcome, str) else outcome(record)
            if value is not None:
                outcomes.setdefault(record[item], {}).setdefault(record.get("seed"), []).append(float(value))
    return outcomes


def proportion(outcomes: Outcomes, protocol: Protocol, seed: int = 0) -> Json:
    """The share of trials that succeed, also as a `count` of `trials`."""
    counts, totals = _sums(outcomes.values())
    found = rate(counts, totals, protocol.interval, seed)
    sizes = {"count": int(counts.sum()), "trials": int(totals.sum()), "items": len(outcomes)}
    return {"value": found.pop("rate"), **found, **sizes, "percent": True}


def mean(outcomes: Outcomes, protocol: Protocol, seed: int = 0) -> Json:
    """The mean of items' means. Its interval is Student's where a rate's would be Wilson's."""
    return _mean(_item_means(outcomes.values()), protocol, seed)


def difference(first: Outcomes, second: Outcomes, protocol: Protocol, seed: int = 0) -> Json:
    """The mean of `first` less `second` over the items in both, with the `p_value` of `paired_p`."""
    return _mean(_differences(first, second), protocol, seed) | {"p_value": paired_p(first, second, seed)}


def rate_difference(first: Outcomes, second: Outcomes, protocol: Protocol, seed: int = 0) -> Json:
    """`difference` for outcomes from 0 to 1. Its interval has a width even if no item differs.

    That is Bonett and Price's: Wald's, after adding one item that differs each way.
    """
    found = difference(first, second, protocol, seed) | {"percent": True}
    found["differing"] = int((np.abs(_differences(first, second)) > 1e-12).sum())
    if protocol.interval == "wilson" and found["items"]:
        padded = np.append(_differences(first, second), [-1, 1])
        half = _Z * padded.std() / np.sqrt(len(padded))
        found |= {
            "low": max(float(padded.mean() - half), -1.0),
            "high": min(float(padded.mean() + half), 1.0),
        }
    return found


def mcnemar_p(only_first: int, only_second: int) -> float:
    """The exact two-sided test, from the counts of discordant pairs."""
    from scipy.stats import binomtest

    return float(binomtest(only_first, only_first + only_second).pvalue) if only_first + only_second else 1.0


def paired_p(first: Outcomes, second: Outcomes, seed: int = 0) -> float | None:
    """The two-sided p-value that two arms are alike, by exchanging them within each item.

    With one true-or-false trial an item it is McNemar's exact test. An item's trials move together, so a second
    language or a further seed adds precision but no independent evidence.
    """
    choices = [_exchanged(first[item], second[item]) for item in first if item in second]
    if not choices:
        return None
    choices = [each for each in choices if np.ptp(each) > 1e-12]
    observed = np.array([each[0] for each in choices])
    if all(len(each) == 2 and np.isclose(abs(each[0]), abs(observed[0])) for each in choices):
        return mcnemar_p(int((observed > 0).sum()), int((observed < 0).sum()))
    rng = np.random.default_rng(seed)
    tables = _joined(choices) if len(choices) > _MANY_ITEMS else choices
    excess = sum(rng.choice(each, PAIRED_PERMUTATIONS) for each in tables) - observed.sum()
    tail = min(np.sum(excess >= -1e-9), np.sum(excess <= 1e-9))
    return min(1.0, 2 * (1 + int(tail)) / (1 + PAIRED_PERMUTATIONS))


def fisher(table: Sequence[Sequence[int]]) -> Json:
    """Fisher's two-sided exact test of a 2x2 table of items, and its conditional odds ratio with an exact interval.

    An infinite or undefined value is None.
    """
    from scipy.stats import contingency, fisher_exact

    ratio = contingency.odds_ratio(table)
    ends = {"value": ratio.statistic, **ratio.confidence_interval()._asdict()}
    return {
        **{name: float(value) if np.isfinite(value) else None for name, value in ends.items()},
        "items": int(np.sum(table)),
        "percent": False,
        "p_value": float(fisher_exact(table).pvalue),
    }


def _sums(items: Iterable[Mapping[Any, list[float]]]) -> tuple[PerItem, PerItem]:
    pairs = [(sum(map(sum, seeds.values())), sum(map(len, seeds.values()))) for seeds in items]
    sums, sizes = np.array(pairs, float).reshape(-1, 2).T
    return sums, sizes


def _item_means(items: Iterable[Mapping[Any, list[float]]]) -> PerItem:
    return np.divide(*_sums(items))


def _differences(first: Outcomes, second: Outcomes) -> PerItem:
    shared = [item for item in first if item in second]
    return _item_means(first[item] for item in shared) - _item_means(second[item] for item in shared)


def _exchanged(first: Mapping[Any, list[float]], second: Mapping[Any, list[float]]) -> np.ndarray:
    """The differences that an item was equally likely to show if the arms are alike, the observed one first."""
    if len(first) > 1 and len(second) == 1:
        return -_exchanged(second, first)
    if len(first) == 1 and len(second) > 1:
        # One draw less the mean of many is skewed, so its sign is no coin toss. Any draw could have been the one.
        draws = np.array([np.mean(trials) for trials in (*first.values(), *second.values())])
        return (draws - draws.mean()) * len(draws) / len(second)
    return np.subtract(*_item_means([first, second])) * np.array([1, -1])


def _joined(choices: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Every sum of one choice from each of about a dozen items, so that one draw does for them all."""
    sums = np.zeros(1)
    for each in choices:
        if len(sums) * len(each) > _JOINT_CHOICES:
            yield sums
            sums = np.zeros(1)
        sums = np.add.outer(sums, each).ravel()
    yield sums


def _mean(values: PerItem, protocol: Protocol, seed: int) -> Json:
    from scipy.special import stdtrit

    count = len(values)
    found = {"value": float(values.mean()) if count else None, "low": None, "high": None}
    if count > 1:
        if protocol.interval == "wilson":
            half = stdtrit(count - 1, 0.975) * values.std(ddof=1) / np.sqrt(count)
            low, high = values.mean() - half, values.mean() + half
        else:
            low, high = _bootstrap(values, np.ones(count), seed)
        found |= {"low": float(low), "high": float(high)}
    return found | {"items": count, "percent": False}


def rate(
    counts: ArrayLike,
    totals: ArrayLike,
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
    rng, step = np.random.default_rng(seed), max(_COUNTS_AT_ONCE // len(outcomes), 1)
    sizes = np.diff([*range(0, BOOTSTRAP_DRAWS, step), BOOTSTRAP_DRAWS])
    if 8 * len(outcomes) > len(counts) > _MANY_ITEMS:  # Few items are alike, and an item is cheaper to draw.
        drawn = (rng.integers(len(counts), size=(size, len(counts))) for size in sizes)
        sums = [np.stack([counts[items].sum(1), totals[items].sum(1)], 1) for items in drawn]
    else:
        sums = [rng.multinomial(len(counts), frequencies / len(counts), size) @ outcomes for size in sizes]
    successes, trials = np.concatenate(sums).T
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
