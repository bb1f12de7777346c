"""Paired estimates and tests, and the verdicts drawn from them."""

import itertools

import numpy as np
import pytest
import scipy.stats

from jaxfill.experiments import catalogue, claims, statistics
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED

CLAIM = claims.Claim("test.claim", "It works.", "80%", "some model")


def outcomes(values):
    """From an array of `[item]`, `[item, seed]` or `[item, seed, trial]`."""
    values = np.asarray(values, float)
    values = values.reshape(values.shape + (1,) * (3 - values.ndim))
    return {item: dict(enumerate(seeds)) for item, seeds in enumerate(values.tolist())}


def arms(only_first, only_second, items):
    places = np.arange(items)
    return outcomes(places < only_first), outcomes(places >= items - only_second)


def test_outcomes_are_gathered_by_item_and_seed_without_the_ungraded():
    rows = [
        ("a", "x", 0, True),
        ("a", "x", 0, False),
        ("a", "x", 1, True),
        ("b", "x", 0, None),
        ("a", "y", 0, 1),
    ]
    records = [dict(zip(["item", "arm", "seed", "hit"], row, strict=True)) for row in rows]
    gathered = statistics.by_item(records, "hit", arm="x")
    assert gathered == {"a": {0: [1, 0], 1: [1]}}
    found = statistics.proportion(gathered, CONTROLLED)
    assert (found["value"], found["count"], found["trials"], found["items"]) == (2 / 3, 2, 3, 1)


@pytest.mark.parametrize("protocol", [CONTROLLED, PUBLISHED])
def test_nothing_is_estimated_from_no_items(protocol):
    for found in [
        statistics.proportion({}, protocol),
        statistics.mean({}, protocol),
        statistics.rate_difference({}, outcomes([1]), protocol),
        statistics.fisher([[0, 0], [0, 0]]),
    ]:
        assert (found["value"], found["high"], found["items"]) == (None, None, 0)
        assert claims.absence(CLAIM, found, 0.1)["verdict"] == claims.UNTESTABLE


@pytest.mark.parametrize(("first", "second"), [(0, 0), (9, 1), (2, 13), (5, 5)])
def test_one_trial_an_item_gives_mcnemars_test_which_repeats_do_not_sharpen(first, second):
    expected = min(1, 2 * scipy.stats.binom.cdf(min(first, second), first + second, 0.5))
    once = arms(first, second, 30)
    assert statistics.paired_p(*once) == pytest.approx(expected)
    repeated = ({item: dict.fromkeys(range(5), of[0] * 2) for item, of in arm.items()} for arm in once)
    assert statistics.paired_p(*repeated) == pytest.approx(expected)


def test_a_difference_of_margins_has_students_interval_and_the_exact_sign_flip_test():
    first, second = np.random.default_rng(0).normal([[0.8], [0]], size=(2, 10))
    found = statistics.difference(outcomes(first), outcomes(second), CONTROLLED)
    assert (found["low"], found["high"]) == pytest.approx(
        scipy.stats.ttest_rel(first, second).confidence_interval()
    )
    exact = scipy.stats.permutation_test((first - second,), np.mean, permutation_type="samples").pvalue
    assert 0.001 < exact < 0.5 and found["p_value"] == pytest.approx(exact, abs=0.005)


def test_one_arm_against_many_seeds_equals_an_enumeration():
    draws = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0], [1, 0, 0], [1, 1, 1]])
    totals = np.array([sum(picks) for picks in itertools.product(*draws)])
    edit, control = outcomes(draws[:, 0]), outcomes(draws[:, 1:])
    assert statistics.paired_p(edit, control) == pytest.approx(2 * np.mean(totals >= 6), abs=0.005)
    assert statistics.paired_p(control, edit) == statistics.paired_p(edit, control)


@pytest.mark.parametrize("edit_seeds", [1, 4])
def test_the_test_holds_its_level_with_seeds_and_two_like_trials_an_item(edit_seeds, monkeypatch):
    monkeypatch.setattr(statistics, "PAIRED_PERMUTATIONS", 199)
    rng, values = np.random.default_rng(0), []
    for seed in range(300):
        draws = rng.random((15, edit_seeds + 4, 1)) + rng.normal(0, 0.05, (15, edit_seeds + 4, 2)) < 0.85
        values.append(
            statistics.paired_p(outcomes(draws[:, :edit_seeds]), outcomes(draws[:, edit_seeds:]), seed)
        )
    assert np.mean(np.array(values) <= 0.05) < 0.075 and np.mean(np.array(values) <= 0.5) > 0.25


def test_a_difference_of_rates_has_bonett_and_prices_interval():
    for first, second in [(0, 0), (12, 3)]:
        found = statistics.rate_difference(*arms(first, second, 50), CONTROLLED)
        up, down = (first + 1) / 52, (second + 1) / 52
        half = 1.959964 * np.sqrt((up + down - (up - down) ** 2) / 52)
        assert (found["low"], found["high"]) == pytest.approx((up - down - half, up - down + half))
        assert found["value"] == pytest.approx((first - second) / 50)


def test_fishers_test_of_the_lady_tasting_tea():
    found = statistics.fisher([[3, 1], [1, 3]])
    assert found["p_value"] == pytest.approx(34 / 70)
    assert found["low"] < 1 < found["value"] < found["high"]
    assert [statistics.fisher([[4, 0], [0, 4]])[key] for key in ("value", "high")] == [None, None]


@pytest.mark.parametrize(
    ("counts", "direction", "verdict"),
    [
        ((10, 0, 10), 1, claims.SUPPORTED),  # 2 / 2**10 is just under 0.05 / 24.
        ((9, 0, 30), 1, claims.NOT_SUPPORTED),
        ((0, 20, 30), 1, claims.NOT_SUPPORTED),
        ((0, 20, 30), -1, claims.SUPPORTED),
        ((9, 0, 9), 1, claims.UNTESTABLE),
    ],
)
def test_an_effect_needs_ten_items_the_right_sign_and_a_corrected_p(counts, direction, verdict):
    found = statistics.rate_difference(*arms(*counts), CONTROLLED)
    assert claims.effect(CLAIM, found, direction)["verdict"] == verdict


def test_absence_needs_a_narrow_interval_and_not_just_no_effect():
    def verdict(items, **bounds):
        found = statistics.rate_difference(*arms(0, 0, items), CONTROLLED)
        return claims.absence(CLAIM, found, **bounds)["verdict"]

    assert verdict(12, below=0.1) == verdict(12, above=-0.1) == claims.NOT_SUPPORTED
    assert verdict(50, below=0.1, above=-0.1) == claims.SUPPORTED
    unbounded = statistics.fisher([[5, 0], [20, 20]])
    assert claims.absence(CLAIM, unbounded, below=4)["verdict"] == claims.NOT_SUPPORTED


def test_the_correction_covers_every_claim_of_the_study():
    ids = [claim.id for name in catalogue.names() for claim in catalogue.find(name).claims]
    assert len(set(ids)) == len(ids) <= claims.STUDY_CLAIMS
