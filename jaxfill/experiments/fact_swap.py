"""Swaps the subject of a fact for another inside the model, and checks whether the answer follows."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.experiments import cells, claims, statistics, swapping, tokens
from jaxfill.experiments.experiment import Context, Experiment, Json, Table
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.sources import MAX_FILE_BYTES, MAX_ITEMS, Source, table_rows
from jaxfill.text.display import brief
from jaxfill.text.lines import read_text
from jaxfill.text.tables import Row

logger = logging.getLogger(__name__)

FILE = "flexible-generalization"
SLOT = "{arg}"
SWAP = "swap"
CONTROL = swapping.control_of(SWAP)

FOLLOWS = claims.Claim(
    "fact_swap.follows",
    "Swapping a fact's subject in the lens's coordinates makes the model answer for the new subject.",
    "27 of 50 swaps, and 21 of 24 for countries",
    "Qwen3-1.7B",
)


@dataclasses.dataclass(frozen=True)
class Fact:
    category: str
    function: str
    argument: str
    template: str
    answer: str

    @property
    def name(self) -> str:
        return f"{self.category}/{self.function}/{self.argument}"

    @property
    def prompt(self) -> str:
        return self.template.replace(SLOT, self.argument)


_COLUMNS = [field.name for field in dataclasses.fields(Fact)]


def load(source: Source, options: Mapping[str, Any]) -> list[list[Fact]]:
    """The facts, in groups that share a template. Swaps stay within a group."""
    path = source.official(FILE) if source.is_official else source.find(FILE)
    rows = table_rows(path, _COLUMNS) if _is_flat(path) else _unnested(path)
    groups: dict[tuple[str, str], dict[str, Fact]] = {}
    spellings: dict[str, str] = {}  # "Countries" among "countries" would make a group of its own.
    for row in itertools.islice(rows, source.limit):
        category, function = (
            spellings.setdefault(name.casefold(), name) for name in map(row.word, ("category", "function"))
        )
        fact = Fact(
            category, function, row.word("argument"), row.prompt("template").strip(), row.word("answer")
        )
        group = groups.setdefault((category, function), {})
        if SLOT not in fact.template:
            raise JaxfillError(f"{row.place}: 'template' has no {SLOT} to mark where the argument goes.")
        if fact.argument in group:
            raise JaxfillError(f"{row.place}: {fact.name!r} is given twice.")
        if next(iter(group.values()), fact).template != fact.template:
            raise JaxfillError(f"{row.place}: the function {fact.function!r} already has another template.")
        group[fact.argument] = fact
    swaps = sum(len(group) * (len(group) - 1) for group in groups.values())
    if not swaps:
        raise JaxfillError(f"There is nothing to swap: no function taken from {path} has two arguments.")
    if swaps > MAX_ITEMS:
        raise JaxfillError(f"{path} gives {swaps:,} swaps, which is over the limit of {MAX_ITEMS:,}.")
    lone = [fact.name for group in groups.values() if len(group) == 1 for fact in group.values()]
    if lone and source.limit is None:
        logger.warning(
            "%s: %d of the facts, such as %r, have no other to swap with.", path, len(lone), lone[0]
        )
    return [list(group.values()) for group in groups.values()]


def _is_flat(path: Path) -> bool:
    """Whether each row is a fact. In the official layout, which only JSON can hold, each is a category."""
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return not is_json or '"funcs"' not in read_text(path, MAX_FILE_BYTES).lower()


def _unnested(path: Path) -> Iterator[Row]:
    """The official layout, as one row a fact."""
    count = 0
    for category in table_rows(path, ["name", "args", "funcs"]):
        name, arguments, functions = (category.fields[key] for key in ("name", "args", "funcs"))
        if not isinstance(arguments, list) or not isinstance(functions, list):
            raise JaxfillError(f"{category.place}: 'args' and 'funcs' must be lists.")
        if (count := count + len(arguments) * len(functions)) > MAX_ITEMS:
            raise JaxfillError(f"{path} is over the limit of {MAX_ITEMS:,} items.")
        for number, function in enumerate(functions, 1):
            place = f"{category.place}, function {number}"
            if not isinstance(function, dict) or not isinstance(function.get("answers"), dict):
                raise JaxfillError(f"{place}: expected a name, a template, and 'answers' by argument.")
            for argument in arguments:
                if (answer := function["answers"].get(str(argument))) is None:
                    raise JaxfillError(f"{place}: 'answers' has none for the argument {brief(argument)}.")
                values = name, function.get("name"), argument, function.get("template"), answer
                yield Row(f"{place}, argument {argument!r}", dict(zip(_COLUMNS, values, strict=True)))


def measure(context: Context, groups: Sequence[Sequence[Fact]]) -> list[Json]:
    arguments = dict.fromkeys(fact.argument for group in groups for fact in group)
    directions = swapping.lens_directions(context, arguments, context.layers)
    planned = []
    for group in groups:
        first_tokens = {fact: _first_token(context, fact) for fact in group}
        for fact in group:
            ids = swapping.prompt_ids(context, fact.prompt, fact.answer)
            record = {
                "item": fact.name,
                "category": fact.category,
                "function": fact.function,
                "prompt": fact.prompt,
                "answer": fact.answer,
                "answer_token": first_tokens[fact],
            }
            planned.append(swapping.baseline(record, ids))
            for other in (other for other in group if other is not fact):
                swap = {
                    "arm": SWAP,
                    "source": fact.argument,
                    "target": other.argument,
                    "partner": other.name,
                    "swap_answer": other.answer,
                    "swap_answer_token": first_tokens[other],
                }
                planned += swapping.swap_and_controls(context, record | swap, ids, directions)
    return swapping.continued(context, planned)


def _first_token(context: Context, fact: Fact) -> int | None:
    tokenizer, protocol = context.model.tokenizer, context.protocol
    if protocol.read_before_target:
        return next(iter(tokens.before_target(tokenizer, fact.prompt, fact.answer, protocol)[1]), None)
    return tokenizer.encode(f" {fact.answer}", bos=False)[0]


def grade(record: Json, protocol: Protocol) -> Json:
    grades = swapping.grade(record, protocol)
    if "hit" in grades:
        # A token that starts both answers, as `2` starts 26 and 29, cannot show which was given.
        telling = record["swap_answer_token"] != record["answer_token"] or protocol.first_token_fallback
        grades["first_token"] = record["next_token"] == record["swap_answer_token"] if telling else None
    return grades


def summarise(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    known = swapping.known_items(records)
    kept = [record for record in records if record["item"] in known and record.get("partner") in known]
    ran = [record for record in kept if not record["skipped"]]
    rates = functools.partial(_rates, protocol=protocol, seed=seed)
    grouped: dict[str, dict[str, list[Json]]] = {}
    for record in records:
        grouped.setdefault(record["category"], {}).setdefault(record["function"], [])
    by_category: dict[str, list[Json]] = {category: [] for category in grouped}
    for record in ran:
        by_category[record["category"]].append(record)
        grouped[record["category"]][record["function"]].append(record)
    categories = {
        category: rates(by_category[category])
        | {"functions": {name: rates(own) for name, own in functions.items()}}
        for category, functions in grouped.items()
    }
    hits, control = (statistics.by_item(ran, "hit", arm=arm) for arm in (SWAP, CONTROL))
    gain = statistics.rate_difference(hits, control, protocol, seed)
    verdict = claims.effect(FOLLOWS, gain, measure="hits, swap less control")
    if hits and not control:
        verdict = claims.untestable(FOLLOWS, "This run has no control arm.")
    correct = statistics.by_item(records, "correct", arm=swapping.BASELINE)
    unfiltered = statistics.by_item(records, "first_token", arm=SWAP, skipped=None)
    return {
        "baseline": statistics.proportion(correct, protocol, seed),
        "overall": rates(ran),
        "categories": categories,
        "gain": gain,
        "first_token_unfiltered": statistics.proportion(unfiltered, protocol, seed),
        "skipped": swapping.skip_counts(kept),
        "idle": swapping.idle_count(ran),
        "claims": [verdict],
    }


def _rates(records: Sequence[Json], protocol: Protocol, seed: int) -> Json:
    outcomes: Json = {
        "hit": (SWAP, "hit"),
        "first_token": (SWAP, "first_token"),
        "stayed": (SWAP, "stayed"),
        "echo": (SWAP, functools.partial(_failed, names_target=True)),
        "other": (SWAP, functools.partial(_failed, names_target=False)),
        "control_hit": (CONTROL, "hit"),
        "control_stayed": (CONTROL, "stayed"),
    }
    return {
        name: statistics.proportion(statistics.by_item(records, outcome, arm=arm), protocol, seed)
        for name, (arm, outcome) in outcomes.items()
    }


def _failed(record: Json, names_target: bool) -> bool | None:
    """Whether the text gives neither answer, and names the new subject or not. A judge may leave this open."""
    if record["hit"] is None or record["stayed"] is None:
        return None
    return not record["hit"] and not record["stayed"] and record["names_target"] == names_target


def tables(summary: Json) -> Iterator[Table]:
    header = [
        "Swaps",
        "Hit",
        "First token %",
        "Stayed %",
        "Echo %",
        "Other %",
        "Control hit %",
        "Control stayed %",
    ]

    def row(rates: Json) -> list[str]:
        others = ("first_token", "stayed", "echo", "other", "control_hit", "control_stayed")
        hit = rates["hit"]
        return [
            str(hit["trials"]),
            cells.estimate(hit),
            *(cells.percent(rates[name]["value"]) for name in others),
        ]

    categories = summary["categories"].items()
    rows = [[name, *row(rates)] for name, rates in [*categories, ("all", summary["overall"])]]
    yield "By category", ["Category", *header], rows
    rows = [
        [category, function, *row(rates)]
        for category, own in categories
        for function, rates in own["functions"].items()
        if rates["hit"]["trials"]
    ]
    yield "By function", ["Category", "Function", *header], rows


def notes(summary: Json) -> Iterator[str]:
    baseline, unfiltered = summary["baseline"], summary["first_token_unfiltered"]
    yield (
        f"The unedited model gets {baseline['count']} of {baseline['trials']} facts right. "
        "A swap counts only if it gets both of its facts right."
    )
    yield f"Without that filter, {unfiltered['count']} of {unfiltered['trials']} swaps give the first token."
    yield from swapping.notes(summary)


EXPERIMENT = Experiment(
    "fact_swap",
    __doc__,
    load=load,
    measure=measure,
    grade=grade,
    summarise=summarise,
    tables=tables,
    notes=notes,
    questions=swapping.questions,
    claims=[FOLLOWS],
    options=[swapping.STRENGTH],
)

if __name__ == "__main__":
    EXPERIMENT.main()
