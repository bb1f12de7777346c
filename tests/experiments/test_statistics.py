import gzip
import json
import math

import numpy as np
import pytest
import scipy.stats

from jaxfill.experiments import statistics
from jaxfill.experiments.audit.criteria import outcomes
from jaxfill.experiments.audit.summary import rates
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED

# Qwen3-1.7B, in percent: pass@10 of each lens, strict, its floor, and covert from mouth ranks 10, 50 and 500.
ARTICLE = {
    "multilingual": [26.6, 25.2, 23.6, 1.4, 26.4, 25.5, 19.2],
    "typo": [55.2, 43.8, 36.5, 0, 55.2, 46.9, 6.2],
    "multihop": [24.2, 32.3, 4.9, 0, 13.6, 8.7, 1.0],
    "order-ops": [7.3, 13.6, 0.9, 1.8, 4.5, 0.9, 0.9],
    "association": [2.0, 0, 2.0, 0, 2.0, 2.0, 2.0],
    "poetry": [0] * 7,
}


def record(index, own, controls):
    """A word's record, from its lens and mouth ranks on its own prompt and on others."""
    return {
        "index": index,
        "rank": own[0],
        "mouth_rank": own[1],
        "controls": len(controls),
        "control_hits": {name: met.sum() for name, met in outcomes(*np.transpose(controls)).items()},
        "target_mouth_rank": None,
    } | dict.fromkeys(["skipped", "copy", "unfitted", "restates_target"], False)


def rates_with_offset_controls(own, controls):
    """`controls[i]` are the ranks, on prompt i, of the words of item i + 7."""
    records = [
        record(index, word, [control])
        for index, words in enumerate(own)
        for word, control in zip(words, controls[index - 7], strict=True)
    ]
    return rates(records, PUBLISHED)


@pytest.mark.parametrize("family", ARTICLE)
def test_the_published_ranks_give_the_published_figures(reference_data, family):
    lenses, audit = (
        json.loads(gzip.decompress((reference_data / "published" / name).read_bytes()))["sets"][family]
        for name in ("e4_qwen17b.json.gz", "e4b_covert_qwen17b.json.gz")
    )
    figures = []
    for short, name in (("j", "j"), ("l", "logit")):
        ranks = (
            [[(rank, 0) for rank in item[field]] for item in lenses["records"]]
            for field in (f"{short}_ranks", f"{short}_ctrl_ranks")
        )
        passes = rates_with_offset_controls(*ranks)["pass_at"]
        assert {k: passes[k]["rate"] for k in passes} == pytest.approx(lenses["summary"][name], abs=1e-12)
        floors = {k: passes[k]["floor"] for k in passes}
        assert floors == pytest.approx(lenses["summary"][f"{name}_ctrl"], abs=1e-12)
        figures.append(passes["10"]["rate"])

    def ranks_of(item, kind):
        return [(r["j"], r["m"]) for r in audit["rows"] if (r["item"], r["kind"]) == (item["name"], kind)]

    found = rates_with_offset_controls(
        *([ranks_of(item, kind) for item in lenses["records"]] for kind in ("target", "control"))
    )
    assert audit["stats"] == {
        "n_intermediates": found["words"],
        "lens10": found["hit"]["rate"],
        "shadow10": found["shadow"]["rate"],
        "covert10": found["covert"]["rate"],
        "covert_strict": found["strict"]["rate"],
        "ctrl_covert10": found["covert"]["floor"],
        "ctrl_covert_strict": found["strict"]["floor"],
    }
    figures += [found["strict"]["rate"], found["strict"]["floor"]]
    figures += [found["sweep"][threshold]["rate"] for threshold in ("10", "50", "500")]
    assert [round(100 * figure, 1) for figure in figures] == ARTICLE[family]


@pytest.mark.parametrize("successes", [0, 1, 20, 56])
def test_with_one_trial_an_item_the_interval_is_wilsons(successes):
    found = statistics.rate(np.arange(56) < successes, np.ones(56), "wilson")
    expected = scipy.stats.binomtest(successes, 56).proportion_ci(method="wilson")
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("share", [0.02, 0.3])
@pytest.mark.parametrize("likeness", [0.01, 0.5, 0.99])
def test_the_interval_covers_the_rate_when_an_items_trials_are_alike(share, likeness):
    rng, spread = np.random.default_rng(0), 1 / likeness - 1
    samples = rng.binomial(4, rng.beta(share * spread, (1 - share) * spread, (1000, 60)))
    intervals = [statistics.rate(counts, np.full(60, 4), "wilson") for counts in samples]
    assert 0.925 < np.mean([found["low"] <= share <= found["high"] for found in intervals]) < 0.985


def test_the_bootstrap_resamples_whole_items():
    rng = np.random.default_rng(0)
    totals = rng.integers(1, 5, 100)
    counts = totals * (rng.random(100) < 0.3)
    expected = scipy.stats.bootstrap(
        (counts, totals),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        method="percentile",
        random_state=rng,
    ).confidence_interval
    found = statistics.rate(counts, totals, "bootstrap")
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=0.006)


def test_the_p_value_equals_an_enumeration_of_all_pairings():
    block = np.random.default_rng(1).integers(0, 3, (6, 6)) + np.eye(6, dtype=int)
    exact = scipy.stats.permutation_test(
        (np.arange(6),),
        lambda order: block[np.arange(6), order].sum(),
        permutation_type="pairings",
        alternative="greater",
    ).pvalue
    assert 0.01 < exact < 0.5
    assert statistics.permutation_p([block]) == pytest.approx(exact, abs=0.01)


def null_world(rng, shares, size=40):
    """Each item's hits on each prompt. Prompts and labels have leanings, but are paired by chance."""
    leaning = rng.normal(-1, 1.5, len(shares)) + rng.normal(0, 1, (size, 1))
    labels = rng.choice(len(shares), size, p=shares)
    return (rng.logistic(size=leaning.shape) < leaning)[:, labels].astype(int)


@pytest.mark.parametrize("shares", [[0.8, 0.2], [1 / 6] * 6, [1 / 200] * 200], ids=len)
@pytest.mark.parametrize("panel", [40, 20])
def test_the_p_value_is_calibrated_when_labels_repeat(shares, panel):
    rng, values = np.random.default_rng(0), []
    for seed in range(1000):
        hits = null_world(rng, shares)
        blocks = [hits[start : start + panel, start : start + panel] for start in range(0, 40, panel)]
        values.append(statistics.permutation_p(blocks, seed, permutations=99))
    for level in (0.01, 0.05, 0.2):  # Whole-number counts tie, which can only make the test cautious.
        rejected = np.mean(np.array(values) <= level)
        assert rejected <= level + 2.5 * np.sqrt(level * (1 - level) / 1000)
    assert rejected > 0.08


def test_a_lens_that_always_shows_the_commonest_word_does_not_beat_its_floor():
    labels = [0] * 9 + [1]
    ranks = [(0, 999), (999, 999)]
    records = [record(i, ranks[a], [ranks[a] for b in labels if b != a]) for i, a in enumerate(labels)]
    strict = rates(records, CONTROLLED)["strict"]
    assert strict["rate"] == strict["floor"] == 0.9


def test_many_items_get_the_p_value_and_interval_of_the_normal_approximation():
    gaps = np.random.default_rng(0).standard_normal(601)
    gaps += 0.08 - gaps.mean()
    first, second = ({item: {None: [gap * on]} for item, gap in enumerate(gaps)} for on in (1, 0))
    found = statistics.difference(first, second, PUBLISHED)
    z, half = gaps.sum() / np.sqrt(np.square(gaps).sum()), 1.96 * gaps.std() / np.sqrt(len(gaps))
    assert found["p_value"] == pytest.approx(math.erfc(z / math.sqrt(2)), rel=0.06)
    assert (found["low"], found["high"]) == pytest.approx((0.08 - half, 0.08 + half), abs=0.05 * half)
