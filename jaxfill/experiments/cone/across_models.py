"""Whether models with narrower cones have noisier lenses. A model is one observation, so there are always few."""

import math
from collections.abc import Iterable

import numpy as np

from jaxfill.errors import JaxfillError
from jaxfill.experiments import claims, statistics
from jaxfill.experiments.experiment import Json

MIN_MODELS = 3  # Two are always in perfect order, one way or the other.


def against_false_positives(cones: Iterable[Json], captures: Iterable[Json], seed: int = 0) -> Json:
    """Spearman's correlation of the transported dimension with the lens's false-positive rate in `capture`.

    It takes summaries of one protocol, and pairs those that used the same lens. The article expects it to be negative.
    """
    by_lens = [_by_lens(cones), _by_lens(captures)]
    if len({run["settings"]["protocol"] for runs in by_lens for run in runs.values()}) > 1:
        raise JaxfillError("Cones and false positives can be compared only within one protocol.")
    points, left_out = [], []
    for lens, run in (by_lens[1] | by_lens[0]).items():
        cone, capture = (runs.get(lens, {}) for runs in by_lens)
        noise = (capture.get("lens_agreement") or {}).get("false_positives")
        model = run["settings"]["model"]
        if cone.get("transported") and noise and noise["items"] >= claims.MIN_ITEMS:
            dimension = cone["transported"][cone["judged"]]["dimension"]
            points.append({"model": model, "dimension": dimension, "false_positives": noise})
        else:
            left_out.append(model)
    if len({point["model"] for point in points}) < len(points):
        raise JaxfillError("Two lenses of one model are not two observations. Give one run for each model.")
    points.sort(key=lambda point: point["dimension"])
    found = _spearman([p["dimension"] for p in points], [p["false_positives"]["value"] for p in points], seed)
    return {"points": points, "models": len(points), "left_out": left_out, **found}


def _by_lens(summaries: Iterable[Json]) -> dict[str, Json]:
    runs: dict[str, Json] = {}
    for summary in summaries:
        settings = summary["settings"]
        key = settings["lens_digest"] or settings["model"]
        if runs.setdefault(key, summary) != summary:
            raise JaxfillError(
                f"There are two {summary['experiment']} runs of {settings['model']}. Give one."
            )
    return runs


def _spearman(first: list[float], second: list[float], seed: int) -> Json:
    from scipy import stats

    count, nothing = len(first), {"spearman": None, "p_value": None}
    if count < MIN_MODELS:
        return nothing | {"caveat": f"A correlation needs {MIN_MODELS} models, and this has {count}."}
    if min(len(set(first)), len(set(second))) == 1:
        return nothing | {"caveat": "One of the two measures is the same for every model."}
    ranks = stats.rankdata(second)
    test = stats.permutation_test(
        (stats.rankdata(first),),
        lambda shuffled: np.corrcoef(shuffled, ranks)[0, 1],
        permutation_type="pairings",
        n_resamples=statistics.PERMUTATIONS,  # Every order, up to seven models.
        random_state=seed,
    )
    caveat = f"Only {count} models, and those of one family are not independent."
    if (smallest := 2 / math.factorial(count)) > 0.05:
        caveat += (
            f" Even a perfect order would give p = {smallest:.2f}, so this is a description and no test."
        )
    return {"spearman": float(test.statistic), "p_value": float(test.pvalue), "caveat": caveat}
