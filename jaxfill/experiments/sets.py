"""The audit's families of prompts: the built-in ones, the official ones, or a user's.

Other experiments find their files through `sources.Source`.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from jaxfill import files, hub
from jaxfill.errors import JaxfillError
from jaxfill.experiments.sources import (
    FILE_NAMES,
    UPSTREAM,
    Source,
    is_surely_data,
    plain_name,
    table_rows,
    tables_in,
    the_one,
)
from jaxfill.files import PathLike
from jaxfill.text.tables import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, Row

logger = logging.getLogger(__name__)

MAX_SLOTS = 256  # Different names in one family. Each gets its own rates, from a pass over all the items.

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
    asked = families.split(",") if isinstance(families, str) else families
    named = None if asked is None else list(map(_family_name, asked))
    if source in ("builtin", "official"):
        found = {family: [BUILTIN_FOLDER / f"{_PREFIX}{family}.json"] for family in FAMILIES}
    else:
        found = _files_by_family(source, named)
    chosen = list(found) if named is None else named
    for family in chosen or [""]:
        if family not in found:
            raise JaxfillError(f"--sets {source} has no family {family!r}. Choose from {', '.join(found)}.")
    loaded = {}
    for family in (family for family in found if family in chosen):
        path = the_one(found[family], f"the family {family!r}")
        if source == "official":
            path = hub.download_pinned(f"{OFFICIAL_URL}/{path.name}", OFFICIAL_SHA256[family])
        loaded[family] = _read_items(path, family)
    return Sets(str(source), loaded)


def _family_name(name: str) -> str:
    return plain_name(name).removeprefix(_PREFIX)


def _files_by_family(source: PathLike, asked: Sequence[str] | None) -> dict[str, list[Path]]:
    """The six usual families come first, in their usual order."""
    paths, in_folder = tables_in(source), files.path(source).is_dir()
    found: dict[str, list[Path]] = {family: [] for family in FAMILIES}
    passed_over = []
    for path in paths:
        name, family = plain_name(path.stem), _family_name(path.stem)
        is_meant = not in_folder or name != family or family in (*FAMILIES, *(asked or ()))
        if is_meant or (is_surely_data(path) and name not in FILE_NAMES):
            found.setdefault(family, []).append(path)
        elif path.suffix.lower() in WORKBOOK_SUFFIXES and name not in FILE_NAMES and asked is None:
            passed_over.append(path)
    for path in (path for path in passed_over if _family_name(path.stem) not in found):
        logger.warning("%s is left out. To audit it, save its sheet as 'CSV UTF-8'.", path)
    if not any(found.values()):
        endings = ", ".join(suffix for suffix in TABLE_SUFFIXES if suffix != ".txt")
        raise JaxfillError(f"{source} has no set files. Their names end in {endings}.")
    return {family: paths for family, paths in found.items() if paths}


def _read_items(path: Path, family: str) -> list[Item]:
    required = [("prompt", "prompts"), ("intermediates", "intermediate")]
    rows = table_rows(path, required, ["name", "target", "slots"])
    items = [_item(row, family, number) for number, row in enumerate(rows, 1)]
    if len({slot for item in items for slot in item.slots}) > MAX_SLOTS:
        raise JaxfillError(f"{path}: 'slots' is over the limit of {MAX_SLOTS} different names.")
    return items


def _item(row: Row, family: str, number: int) -> Item:
    prompt, words = row.prompt("prompt"), row.words("intermediates")
    slots = tuple(map(str.casefold, row.words("slots", required=False)))
    if slots and len(slots) != len(words):
        raise row.fault("slots", f"has {len(slots)} names for {len(words)} intermediates")
    slots = slots or _USUAL_SLOTS.get((family, len(words)), ("word",) * len(words))
    # A space that starts the target is the one between it and the prompt.
    name, target = (row.word(field, required=False, keep_blanks=True) for field in ("name", "target"))
    return Item(name or f"item {number}", prompt, words, slots, target or None, row.place)
