"""From the cone's records to its dimensions, its verdict and its tables."""

from collections.abc import Iterator, Sequence

from jaxfill.experiments import cells, claims, statistics
from jaxfill.experiments.experiment import Json, Table
from jaxfill.experiments.protocol import Protocol

NARROWS = claims.Claim(
    "cone.narrows",
    "Transport narrows the cone of word directions.",
    "81.9 to 7.6 dimensions, uncentred",
    "Qwen3-1.7B",
)
WAYS = ("uncentred", "centred")
_COSINES = {
    "Mean cosine": "mean_cosine",
    "Median cosine": "median_cosine",
    "Mean absolute cosine": "mean_absolute_cosine",
}


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    judged = "centred" if protocol.centred_cones else "uncentred"
    cones = {row["layer"]: {way: row[way] for way in WAYS} for row in records if row["kind"] == "cone"}
    pairs = [row for row in records if row["kind"] == "pair"]
    middle = next((row["layer"] for row in pairs if row["arm"] == "transported"), None)

    # The dimension is one over the mean squared cosine. All n^2 cosines share n words, but disjoint pairs share none.
    transported, raw = (
        statistics.by_item(pairs, lambda row: row[judged] ** 2, arm=arm) for arm in ("transported", "raw")
    )
    overlap = statistics.difference(transported, raw, protocol, seed) | {"percent": True}
    measure = f"squared {judged} cosine of word pairs, transported less raw"
    return {
        "judged": judged,
        "layer": middle,
        "raw": cones.pop(None, None),
        "transported": cones.get(middle),
        "profile": [{"layer": layer} | cone for layer, cone in cones.items()],
        "overlap": overlap,
        "claims": [claims.effect(NARROWS, overlap, measure=measure)],
    }


def tables(summary: Json) -> Iterator[Table]:
    def numbers(shape: Json) -> list[str]:
        return [cells.number(shape["dimension"]), *(f"{shape[key]:.3f}" for key in _COSINES.values())]

    if not summary["profile"]:
        return
    yield (
        f"The cone of {len(summary['details']['words'])} words, at layer {summary['layer']}",
        ["Vectors", "Dimension", *_COSINES],
        [[f"{arm}, {way}", *numbers(summary[arm][way])] for way in WAYS for arm in ("raw", "transported")],
    )
    yield (
        "Transported, by layer",
        ["Layer", "Dimension", *_COSINES, "Centred dimension"],
        [
            [str(row["layer"]), *numbers(row["uncentred"]), cells.number(row["centred"]["dimension"])]
            for row in summary["profile"]
        ],
    )


def notes(summary: Json) -> Iterator[str]:
    kept, skipped = (len(summary["details"][key]) for key in ("words", "skipped"))
    gain = "times the final norm's gain" if summary["settings"]["switches"]["norm_gain"] else "as stored"
    yield f"Raw vectors are rows of the unembedding, {gain}. The verdict is on {summary['judged']} vectors."
    if skipped:
        yield f"{skipped} of {kept + skipped} words are left out, not being one token after a space."
