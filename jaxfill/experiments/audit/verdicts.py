"""The article's claims about which families of prompts have covert content."""

from collections.abc import Sequence

from jaxfill.experiments import claims, statistics
from jaxfill.experiments.claims import Claim
from jaxfill.experiments.experiment import Json
from jaxfill.experiments.protocol import Protocol

# Under half of the smaller effect that the article reports on this model, yet a bound that 50 items can show.
NEGLIGIBLE = 0.10

_MODEL = "Qwen3-1.7B"
_PRESENT = {
    "multilingual": Claim(
        "audit.multilingual",
        "Multilingual prompts have strictly covert content, above the floor.",
        "23.6% against a floor of 1.4%",
        _MODEL,
    ),
    "typo": Claim(
        "audit.typo", "A typo's correction is strictly covert, above the floor.", "36.5% against 0%", _MODEL
    ),
}
_ABSENT = {
    "order-ops": Claim(
        "audit.arithmetic", "Arithmetic's steps are not strictly covert.", "0.9% against 1.8%", _MODEL
    ),
    "poetry": Claim(
        "audit.poetry", "A coming rhyme is not strictly covert at the line break.", "0% against 0%", _MODEL
    ),
}
CLAIMS = [*_PRESENT.values(), *_ABSENT.values()]
_MEASURE = "strict hits less the floor"


def verdicts(records: Sequence[Json], families: Json, protocol: Protocol, seed: int) -> list[Json]:
    judged = []
    hits = sum(
        row["lens"] == "jacobian" and not row["skipped"] and row["status"] is not None for row in records
    )
    for family, claim in (_PRESENT | _ABSENT).items():
        found = families.get(family, {"lenses": {}})["lenses"].get("jacobian")
        if found is None:
            judged.append(claims.untestable(claim, f"It needs a Jacobian lens and the family {family}."))
            continue
        excess = _excess([row for row in records if row["family"] == family], protocol, seed)
        if protocol.control_offset is None:
            # All items share their controls, so only shuffling whole pairings is exact. That test is one-sided.
            one_sided = found["strict"]["p_value"]
            excess["p_value"] = one_sided and min(2 * one_sided, 1.0)
        if family in _PRESENT:
            judged.append(claims.effect(claim, excess, measure=_MEASURE))
        elif hits < claims.MIN_ITEMS:  # A lens that reads nothing would find nothing covert either.
            reason = (
                f"It needs a lens that reads {claims.MIN_ITEMS} of the run's words, and this reads {hits}."
            )
            judged.append(claims.untestable(claim, reason))
        else:
            judged.append(claims.absence(claim, excess | {"p_value": None}, NEGLIGIBLE, measure=_MEASURE))
    return judged


def _excess(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    rows = [row for row in records if row["lens"] == "jacobian" and row.get("controls")]
    own = statistics.by_item(rows, lambda row: row["status"] == "strictly covert", "index")
    floor = statistics.by_item(rows, lambda row: row["control_hits"]["strict"] / row["controls"], "index")
    return statistics.rate_difference(own, floor, protocol, seed)
