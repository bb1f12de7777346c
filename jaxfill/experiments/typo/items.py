"""Prompts that end in a misspelling, and the sentence pairs that make the axis."""

import dataclasses
import logging
import string
from collections.abc import Mapping
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.experiments import registers
from jaxfill.experiments.registers import Pair
from jaxfill.experiments.sets import sets_from
from jaxfill.experiments.sources import Source

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Typo:
    prompt: str
    misspelt: str  # Its last word.
    intended: str

    @property
    def clean(self) -> str:
        return self.prompt.removesuffix(self.misspelt) + self.intended


@dataclasses.dataclass(frozen=True)
class Data:
    sentences: list[Pair]  # Clean, then misspelt.
    typos: list[Typo]


def load(source: Source, options: Mapping[str, Any]) -> Data:
    registers.check_options(options)
    audited = sets_from(source, "typo").families["typo"]
    placed = [(item.place, _typo(item.place, item.prompt, item.intermediates[0])) for item in audited]
    registers.check_distinct((place, typo.prompt) for place, typo in placed)
    typos = [typo for _, typo in placed]
    return Data(_sentences(source, {typo.intended.casefold() for typo in typos}), typos)


def _typo(place: str, prompt: str, intended: str) -> Typo:
    prompt = prompt.strip().rstrip(".!? ")  # The questions that follow it bring their own full stop.
    misspelt = prompt.split()[-1] if prompt else ""
    if misspelt.casefold() in ("", intended.casefold()):
        raise JaxfillError(f"{place}: the prompt must end in a misspelling of {intended!r}.")
    return Typo(prompt, misspelt, intended)


def _sentences(source: Source, targets: set[str]) -> list[Pair]:
    """An axis made from an item's own word could erase that word, rather than the sense of a typo."""
    pairs = []
    for row in source.rows("typo-sentences", ["clean", "typo"], or_builtin=True):
        pair = row.prompt("clean").strip(), row.prompt("typo").strip()
        clean, typo = map(str.split, pair)
        changed = [index for index, (one, other) in enumerate(zip(clean, typo, strict=False)) if one != other]
        if len(clean) != len(typo) or len(changed) != 1 or changed == [0]:
            raise JaxfillError(f"{row.place}: 'clean' and 'typo' must differ in one word, and not the first.")
        word = clean[changed[0]].strip(string.punctuation + "“”‘’…")
        if word.casefold() in targets:
            logger.warning("%s is left out of the axis, because an item also misspells %r.", row.place, word)
        else:
            pairs.append(pair)
    if not pairs:
        raise JaxfillError(
            "Every pair in 'typo-sentences' misspells an item's word. The axis needs other words."
        )
    return pairs
