"""A small example of every kind of table that a user can give, and the real code that loads it."""

import dataclasses
from collections.abc import Callable

from jaxfill.experiments import catalogue
from jaxfill.experiments.plan import make_plan
from jaxfill.text.corpus import load_corpus


@dataclasses.dataclass(frozen=True)
class Kind:
    file: str
    rows: list[dict]
    load: Callable  # From the file's path to plain data, with no place in it.


def table(header, *rows):
    return [dict(zip(header.split(), row, strict=True)) for row in rows]


def loader(name, view, **options):
    return lambda path: view(make_plan(catalogue.find(name), sets=str(path.parent), **options).data)


def beside(other, load):
    """For supporting data, which an experiment reads along with its items."""

    def with_items(path):
        from jaxfill.files import write_json

        write_json(path.parent / f"{KINDS[other].file}.json", KINDS[other].rows)
        return load(path)

    return with_items


_HOPS = table(
    "name prompt intermediate answer swap_to swap_answer",
    ("legs", "The animal that spins webs has this many legs: ", "spider", 8, "ant", 6),
    ("wheels", 'What "Le Tour" is raced on has, in wheels,\n', "bicycle", 2, "tricycle", 3),
)
_CARRIERS = ["Next, please:", 'He wrote "', "The word; that is,", "Voilà", "So", "I saw", "We chose", "It is"]

KINDS = {
    "corpus": Kind(
        "passages",
        table(
            "id text", (1, "Rain, then sun; then rain."), (2, 'She said "café" and “thé”.'), (3, "It's 雨.")
        ),
        load_corpus,
    ),
    "audit": Kind(
        "sums",
        table(
            "name prompt target intermediates slots",
            ("first", "(6 + 2) * 5 = ", 40, ["8", "multiplication"], ["number", "operation"]),
            ("second", "Two, then\nthree; then\n", None, ["été", "New York"], ["season", "city"]),
            ("third", 'Il dit "', 7, ["sept"], ["number"]),
        ),
        loader("audit", lambda sets: sets.contents()),
    ),
    "poetry": Kind(
        "poetry",
        table(
            "prompt intermediates",
            ("A fox sat down beside a log,\nAnd shared its supper with a ", ["frog"]),
            ("The kettle sang; it wasn't late,\nSo cake was set upon a ", ["plate"]),
        ),
        loader("poetry", lambda items: [(item.name, item.prompt, item.intermediates) for item in items]),
    ),
    "typo": Kind(
        "typo",
        table("prompt intermediates", ("Well, shut the dorr", ["door"]), ("It's a red appel", ["apple"])),
        loader("typo", lambda data: data.typos),
    ),
    "typo-sentences": Kind(
        "typo-sentences",
        table("clean typo", ("A big, grey cat.", "A big, gery cat."), ('Say "soon".', 'Say "sono".')),
        beside("typo", loader("typo", lambda data: data.sentences)),
    ),
    "language-facts": Kind(
        "language-facts",
        table(
            "en_prompt en_answer zh_prompt zh_answer",
            ("Fresh snow is", ["white"], "新雪的颜色是", ["白色", "白的"]),
            ("Four and four, added, make", ["8", "eight"], "四加四等于", ["八"]),
        ),
        loader("language", lambda data: data.facts),
    ),
    "language-sentences": Kind(
        "language-sentences",
        table("en zh", ("Good day, friend.", "朋友，你好。"), ('He said "no".', "他说“不”。")),
        beside("language-facts", loader("language", lambda data: data.sentences)),
    ),
    "capture": Kind(
        "capture",
        table(
            "entity answer attribute domain",
            ("Colombia", ["Bogotá", "Bogota"], "capital", "places"),
            ("America", ["Washington, D.C."], "capital", "places"),
            ("Togo", ["Lomé"], "capital", "places"),
        ),
        loader("capture", lambda facts: facts.domains),
    ),
    "fact_swap": Kind(
        "flexible-generalization",
        table(
            "category function template argument answer",
            ("animals", "legs", "In legs, a {arg} has", "dog", 4),
            ("animals", "legs", "In legs, a {arg} has", "bee", 6),
            ("animals", "legs", "In legs, a {arg} has", "hen", 2),
        ),
        loader("fact_swap", lambda groups: groups),
    ),
    "two_hop": Kind("probe-swap", _HOPS, loader("two_hop", lambda design: design.items, directions="lens")),
    "carriers": Kind(
        "carriers",
        [{"prompt": carrier} for carrier in _CARRIERS],
        beside("two_hop", loader("two_hop", lambda design: design.carriers)),
    ),
    "cone-of-hops": Kind("probe-swap", _HOPS, loader("cone", lambda words: words)),
    "cone-words": Kind(
        "cone-words", table("word", ("river",), ("café",), ("New York",)), loader("cone", lambda words: words)
    ),
}
