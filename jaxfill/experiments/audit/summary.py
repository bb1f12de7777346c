"""From the audit's records to its rates, floors and p-values."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfill.experiments import statistics
from jaxfill.experiments.audit.criteria import PASS_AT, SWEEP, outcomes
from jaxfill.experiments.audit.verdicts import verdicts
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.runs import Json
from jaxfill.lens.reading import HIT_RANK, SHADOW_RANK, STRICT_RANK


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    def results(rows: Sequence[Json], slot: str | None = None) -> Json:
        found = rates([row for row in rows if slot in (None, row["slot"])], protocol, seed)
        panels = _grouped(rows, "panel").values() if protocol.control_offset is None else ()
        blocks = [_strict_block(panel, slot) for panel in panels]
        testable = found["words"] and any(len(block) > 1 for block in blocks)
        found["strict"]["p_value"] = statistics.permutation_p(blocks, seed) if testable else None
        return found

    families = {}
    for family, family_rows in _grouped(records, "family").items():
        by_lens, lenses = _grouped(family_rows, "lens"), {}
        for lens, rows in by_lens.items():
            slots = _grouped(rows, "slot")
            by_slot = {slot: results(rows, slot) for slot in slots if len(slots) > 1}
            lenses[lens] = results(rows) | {"slots": by_slot}
        families[family] = _inventory(next(iter(by_lens.values()))) | {"lenses": lenses}
    thresholds = {"hit": HIT_RANK, "shadow": SHADOW_RANK, "strict": STRICT_RANK}
    return {
        "thresholds": thresholds,
        "families": families,
        "claims": verdicts(records, families, protocol, seed),
    }


def rates(records: Sequence[Json], protocol: Protocol, seed: int = 0) -> Json:
    """Every rate for one lens's records. Skipped words are in no denominator."""
    rows = [row for row in records if not row["skipped"]]
    _, items, sizes = np.unique([row["index"] for row in rows], return_inverse=True, return_counts=True)
    met = outcomes([row["rank"] for row in rows], [row["mouth_rank"] for row in rows])
    controls = np.array([row["controls"] for row in rows])

    def rate(successes: np.ndarray, weights: np.ndarray | None = None) -> Json:
        weights = np.ones(len(rows)) if weights is None else weights
        counts, totals = (np.bincount(items, values) for values in (successes * weights, weights))
        return {"count": int(successes.sum())} | statistics.rate(counts, totals, protocol.interval, seed)

    def with_floor(name: str, weights: np.ndarray | None = None) -> Json:
        # Each word weighs as much as in the rate. Pooling all pairs would underweigh a common word, which
        # has few controls, and a lens that always shows that word would seem to beat its floor.
        hits, has = np.array([row["control_hits"][name] for row in rows]), controls > 0
        kept = None if weights is None else weights[has]
        floor = float(np.average(hits[has] / controls[has], weights=kept)) if has.any() else None
        return rate(met[name], weights) | {"floor": floor}

    def flagged(field: str) -> np.ndarray:
        return np.array([row[field] for row in rows], bool)

    target_ranks = np.array([row["target_mouth_rank"] for row in rows], float)  # NaN without a target.
    strict, restated = met["strict"], flagged("restates_target") & (target_ranks < STRICT_RANK)
    return {
        "words": len(rows),
        "words_without_controls": int((controls == 0).sum()),
        **{name: with_floor(name) for name in ("hit", "shadow", "covert", "strict")},
        "net": rate(strict & ~flagged("copy") & ~restated),
        "sweep": {str(threshold): with_floor(f"covert@{threshold}") for threshold in SWEEP},
        "pass_at": {str(k): with_floor(f"pass@{k}", 1 / sizes[items]) for k in PASS_AT},
        "hits": {field: int((met["hit"] & flagged(field)).sum()) for field in ("copy", "unfitted")},
        "strict_hits": {
            "copy": int((strict & flagged("copy")).sum()),
            "unfitted": int((strict & flagged("unfitted")).sum()),
            "restated": int((strict & restated).sum()),
            "target_said": int((strict & (target_ranks < SHADOW_RANK)).sum()),
        },
    }


def _strict_block(panel: Sequence[Json], slot: str | None) -> np.ndarray:
    """The strict hits of each item's words, or those in one slot, on each of the panel's prompts."""
    places = {index: place for place, index in enumerate(_grouped(panel, "index"))}
    block = np.zeros((len(places), len(places)), np.int8)
    for row in panel:
        if not row["skipped"] and slot in (None, row["slot"]):
            block[[places[index] for index in row["strict_on"]], places[row["index"]]] += 1
    return block


def _inventory(rows: Sequence[Json]) -> Json:
    items = list({row["index"]: row for row in rows}.values())
    skipped = [row["word"] for row in rows if row["skipped"]]
    return {
        "items": len(items),
        "items_with_target": sum(row["target"] is not None for row in items),
        "repeated_prompts": len(items) - len({row["prompt"] for row in items}),
        "words": len(rows) - len(skipped),
        "skipped": len(skipped),
        "skipped_words": sorted(set(skipped)),
    }


def _grouped(rows: Sequence[Json], field: str) -> dict[Any, list[Json]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row[field]].append(row)
    return groups
