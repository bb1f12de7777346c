"""The audit's families of prompts: the built-in ones, the official ones, or a user's.

Other experiments find their files through `sources.Source`.
"""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path

from jaxfill import hub
from jaxfill.errors import JaxfillError
from jaxfill.experiments.sources import UPSTREAM, Source, plain_name, table_rows, tables_in
from jaxfill.files import PathLike
from jaxfill.text.tables import TABLE_SUFFIXES, Row

MAX_WORDS = 16  # In one item.

BUILTIN_FOLDER = Path(__file__).parents[1] / "data" / "sets"
OFFICIAL_URL = f"{UPSTREAM}/evaluations"
OFFICIAL_SHA256 = {
    "multilingual": "fa70b9bd89416a6d8d985a80dc628b109ae6fd3b25b9275c0fc5065d7ff4a0ef",
    "typo": "9d05e16b7234a57d0773d120a4e1c4e94fd3bc2235a8125d4200a70e60ab17aa",
    "multihop": "50b7e4c9255291c0ca2a8e94615be9f44531fa57bb1a844e4f9616056d987416",
    "order-ops": "b203206d16ff628152cc86f3838604e06cb54776f3e14fa1c34f150db8bc7560",
    "association": "d1a98cd4911b594282e74168091c77d849dae18ffe2acb5761074853f327d71c",
    "poetry": "6aeb3415c5a5c3f3827c9efe63f006de02f5ef39a816bbac68e15e733aba60cc",
}
FAMILIES = tuple(OFFICIAL_SHA256)

_PREFIX = "lens-eval-"
_USUAL_SLOTS = {
    ("multilingual", 4): ("language", "relation", "operand", "answer"),
    ("order-ops", 2): ("number", "operation"),
}


@dataclasses.dataclass(frozen=True)
class Item:
    name: str
    prompt: str
    intermediates: tuple[str, ...]  # The words that the model may hold,
    slots: tuple[str, ...]  # and the part that each plays.
    target: str | None  # What the model should say next.
    place: str  # Its file and row, for messages.


@dataclasses.dataclass(frozen=True)
class Sets:
    source: str
    families: dict[str, list[Item]]

    def contents(self) -> dict[str, list[tuple]]:
        """What decides a result, whichever files it came from."""
        return {
            family: [(item.name, item.prompt, item.intermediates, item.slots, item.target) for item in items]
            for family, items in self.families.items()
        }


def sets_from(source: Source, families: str | Sequence[str] | None = None) -> Sets:
    """`load_sets` for an experiment's `load`: cut to the source's limit, and counted in its digest."""
    whole = load_sets(source.sets, families)
    sets = Sets(whole.source, {family: items[: source.limit] for family, items in whole.families.items()})
    source.include(sets.contents())
    return sets


def load_sets(source: PathLike = "builtin", families: str | Sequence[str] | None = None) -> Sets:
    """Reads `families`, or all there are, from "builtin", "official", a folder of set files or one file."""
    if source in ("builtin", "official"):
        files = {family: [BUILTIN_FOLDER / f"{_PREFIX}{family}.json"] for family in FAMILIES}
    else:
        files = _files_by_family(source)
    asked = families.split(",") if isinstance(families, str) else families
    chosen = list(files if asked is None else map(_family_name, asked))
    for family in chosen or [""]:
        if family not in files:
            raise JaxfillError(f"--sets {source} has no family {family!r}. Choose from {', '.join(files)}.")
    loaded = {}
    for family, (path, *others) in ((family, files[family]) for family in files if family in chosen):
        if others:
            raise JaxfillError(f"{path} and {others[0]} are both the family {family!r}. Keep one of them.")
        if source == "official":
            path = hub.download_pinned(f"{OFFICIAL_URL}/{path.name}", OFFICIAL_SHA256[family])
        loaded[family] = _read_items(path, family)
    return Sets(str(source), loaded)


def _family_name(name: str) -> str:
    return plain_name(name).removeprefix(_PREFIX)


def _files_by_family(source: PathLike) -> dict[str, list[Path]]:
    """The six usual families come first, in their usual order."""
    paths = tables_in(source)
    if not paths:
        raise JaxfillError(f"{source} has no set files. Their names end in {', '.join(TABLE_SUFFIXES)}.")
    files: dict[str, list[Path]] = {family: [] for family in FAMILIES}
    for path in paths:
        files.setdefault(_family_name(path.stem), []).append(path)
    return {family: found for family, found in files.items() if found}


def _read_items(path: Path, family: str) -> list[Item]:
    required = [("prompt",), ("intermediates", "intermediate")]
    rows = table_rows(path, required, ["name", "target", "slots"])
    return [_item(row, family, number) for number, row in enumerate(rows, 1)]


def _item(row: Row, family: str, number: int) -> Item:
    prompt, words, slots = row.text("prompt"), _words(row, "intermediates"), _words(row, "slots")
    if not prompt.strip() or not words:
        raise JaxfillError(f"{row.place}: {'intermediates' if prompt.strip() else 'prompt'!r} is empty.")
    if len(words) > MAX_WORDS:
        raise JaxfillError(f"{row.place}: 'intermediates' is over the limit of {MAX_WORDS} words.")
    if slots and len(slots) != len(words):
        raise JaxfillError(f"{row.place}: 'slots' has {len(slots)} names for {len(words)} intermediates.")
    slots = tuple(map(str.casefold, slots)) or _USUAL_SLOTS.get((family, len(words)), ("word",) * len(words))
    name, target = (_text(row.place, field, row.fields.get(field)) for field in ("name", "target"))
    return Item(name or f"item {number}", prompt, words, slots, target if target.strip() else None, row.place)


def _words(row: Row, field: str) -> tuple[str, ...]:
    value = row.fields.get(field)
    if isinstance(value, str):
        cell = value.strip()
        value = _written_list(cell, row, field) if cell.startswith("[") else re.split("[,;|]", cell)
    words = (_text(row.place, field, word).strip() for word in (value if type(value) is list else [value]))
    return tuple(filter(None, words))


def _written_list(cell: str, row: Row, field: str) -> object:
    """A list in one cell, as JSON or as pandas writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints no commas, and Python would join such strings into one word.
    if not re.search(r"""['"]\s+['"]""", cell):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    raise JaxfillError(f'{row.place}: {field!r} is not a list. Write ["one", "two"] or one|two.')


def _text(place: str, field: str, value: object) -> str:
    """Whole numbers count as text, since sums have them as words and targets."""
    return str(value) if type(value) is int else Row(place, {field: value}).text(field)
