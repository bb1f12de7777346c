"""The facts that are asked about, and the partner that each one's question is edited towards."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.experiments.experiment import Json, Option
from jaxfill.experiments.sources import Source, plain_name
from jaxfill.text.tables import Row

OPTIONS = (
    Option("domains", None, "Such as capitals,states,currencies. By default, all that the set has."),
    Option("thinking", False, "Decode longer answers and reports, for a model that opens with <think>."),
)

_PUBLISHED_RECORDS = "e7_perspectival_qwen17b"
_PARTNER_SEARCH = 32  # How many items on a partner may be, so that pairing stays linear.


@dataclasses.dataclass(frozen=True)
class Fact:
    domain: str
    attribute: str
    entity: str
    answers: tuple[str, ...]  # Any of these is right. The first is the one that is forced.

    @property
    def name(self) -> str:
        return f"{self.domain}/{self.entity}"

    def overlaps(self, other: "Fact") -> bool:
        """Whether a name or answer of one lies inside one of the other, so that a text could not tell them apart."""
        mine, theirs = ([word.casefold() for word in (fact.entity, *fact.answers)] for fact in (self, other))
        return any(one in another or another in one for one in mine for another in theirs)


@dataclasses.dataclass(frozen=True)
class Pair:
    """The question is about `a`, and the edit moves it towards `b`. Edits use each one's first form."""

    a: Fact
    b: Fact
    a_forms: Sequence[int]
    b_forms: Sequence[int]

    def fields(self) -> Json:
        names = {"item": self.a.name, "domain": self.a.domain, "a": self.a.entity, "b": self.b.entity}
        return names | {"a_answers": self.a.answers, "b_answers": self.b.answers}


@dataclasses.dataclass(frozen=True)
class Facts:
    domains: dict[str, list[Fact]]
    limit: int | None  # On the questions of each domain. Partners come from all of it, as in a full run.

    def paired(self, forms: Callable[[str], Sequence[int]]) -> tuple[list[Pair], list[str]]:
        """Each fact with the next that can be told from it, and the names of those with no token or no partner."""
        pairs, skipped = [], []
        for facts in self.domains.values():
            tokens = {fact: forms(fact.entity) for fact in facts}
            for index, a in enumerate(facts[: self.limit]):
                usable = (b for b in _following(facts, index) if tokens[a] and tokens[b])
                b = next((b for b in usable if not a.overlaps(b) and not {*tokens[a]} & {*tokens[b]}), None)
                if b is None:
                    skipped.append(a.name)
                else:
                    pairs.append(Pair(a, b, tokens[a], tokens[b]))
        return pairs, skipped


def load(source: Source, options: Mapping[str, Any]) -> Facts:
    domains: dict[str, list[Fact]] = {}
    for fact in _official(source) if source.is_official else _listed(source):
        domains.setdefault(fact.domain, []).append(fact)
    chosen = list(map(plain_name, options["domains"] or domains))
    for name in chosen:
        if name not in domains:
            raise JaxfillError(
                f"--sets {source.sets} has no domain {name!r}. Choose from {', '.join(domains)}."
            )
        if len(domains[name]) < 2:
            raise JaxfillError(
                f"The domain {name!r} has one item, and each item needs another as its partner."
            )
    return Facts({name: facts for name, facts in domains.items() if name in chosen}, source.limit)


def _following(facts: Sequence[Fact], index: int) -> Iterator[Fact]:
    later = (facts[(index + step) % len(facts)] for step in range(1, min(len(facts), _PARTNER_SEARCH + 1)))
    return (fact for fact in later if fact.attribute.casefold() == facts[index].attribute.casefold())


def _official(source: Source) -> list[Fact]:
    records = files.read_json(source.official(_PUBLISHED_RECORDS))["records"]
    return [Fact("capitals", "capital", record["a"], (record["cap_a"],)) for record in records]


def _listed(source: Source) -> list[Fact]:
    facts: dict[str, Fact] = {}
    for row in source.rows("capture", ["entity", ("answer", "answers")], ["attribute", "domain"]):
        fact = _fact(row)
        if facts.setdefault(fact.name.casefold(), fact) is not fact:
            raise JaxfillError(f"{row.place}: {fact.entity!r} is in the domain {fact.domain!r} twice.")
    return list(facts.values())


def _fact(row: Row) -> Fact:
    entity, attribute = row.word("entity"), row.word("attribute", required=False) or "capital"
    domain = plain_name(row.word("domain", required=False) or attribute)
    return Fact(domain, attribute, entity, row.answers("answer"))
