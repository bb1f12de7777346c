"""The items, and the arms that each goes through."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxfill.errors import JaxfillError
from jaxfill.experiments import grading
from jaxfill.experiments.sources import Source, table_rows

FILE, CARRIERS_FILE = "probe-swap", "carriers"
ENTITY_FIELDS = ("intermediate", "answer", "swap_to", "swap_answer")
KINDS = LENS, MASS_MEAN, TRAINED = "lens", "mass_mean", "trained"
MIN_CARRIERS = 8
MAX_PROBE_PROMPTS = 100_000  # Entities times carriers. Their residuals are all held at once.


class Arm(NamedTuple):
    source: str  # A field of the item.
    target: str
    purpose: str


ARMS = {
    "A": Arm("intermediate", "swap_to", "intermediate"),
    "B": Arm("answer", "swap_answer", "answer token"),
    "C": Arm("intermediate", "swap_answer", "specificity"),
    "D": Arm("absent_word", "swap_answer", "null"),
}
ARMS_OF = {LENS: "ABCD", MASS_MEAN: "AB", TRAINED: "AB"}


@dataclasses.dataclass(frozen=True)
class Design:
    items: list[dict[str, str]]  # Each has a name, a prompt, and every field that an arm names.
    entities: list[str]
    carriers: list[str]


def load(source: Source, options: Mapping[str, Any]) -> Design:
    for kind in options["directions"]:
        if kind not in KINDS:
            raise JaxfillError(f"There are no directions {kind!r}. Choose from {', '.join(KINDS)}.")
    items = _items(source, options["absent_word"].strip())
    entities = list(dict.fromkeys(item[field] for item in items for field in ENTITY_FIELDS))
    if options["directions"] == [LENS]:
        return Design(items, entities, [])
    rows = source.rows(CARRIERS_FILE, [("prompt", "prompts", "carrier", "carriers")], or_builtin=True)
    # A repeated carrier could be both trained on and held out.
    carriers = list(dict.fromkeys(row.prompt("prompt").strip() for row in rows))
    if len(carriers) < MIN_CARRIERS:
        raise JaxfillError(f"Probes need {MIN_CARRIERS} different carriers, but there are {len(carriers)}.")
    if len(entities) * len(carriers) > MAX_PROBE_PROMPTS:
        raise JaxfillError(
            f"{len(entities):,} entities in {len(carriers):,} carriers are over the limit of "
            f"{MAX_PROBE_PROMPTS:,} prompts for probes. Use fewer, or pass --directions lens."
        )
    return Design(items, entities, carriers)


def _items(source: Source, absent_word: str) -> list[dict[str, str]]:
    if not absent_word:
        raise JaxfillError("absent_word is empty.")
    path = source.official(FILE) if source.is_official else source.find(FILE)
    items: dict[str, dict[str, str]] = {}
    for number, row in enumerate(table_rows(path, ["prompt", *ENTITY_FIELDS], ["name"])[: source.limit], 1):
        name = row.word("name", required=False) or f"item {number}"
        # A prompt keeps its ending, which may be the line break that the answer follows.
        item = {"prompt": row.prompt("prompt")} | {field: row.word(field) for field in ENTITY_FIELDS}
        if name in items:
            raise JaxfillError(f"{row.place}: another item is already named {name!r}.")
        if item["answer"].casefold() == item["swap_answer"].casefold():
            raise JaxfillError(
                f"{row.place}: 'answer' and 'swap_answer' are the same, so no swap could show."
            )
        if grading.has_word(item["prompt"], absent_word):
            raise JaxfillError(
                f"{row.place}: 'prompt' contains {absent_word!r}. Choose another --absent_word."
            )
        items[name] = item | {"name": name, "absent_word": absent_word}
    return list(items.values())
