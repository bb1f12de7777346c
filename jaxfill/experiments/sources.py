"""Finding an experiment's data files by name: built in, official, or in a user's folder."""

import hashlib
import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxfill import files, hub
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.text.display import brief
from jaxfill.text.lines import opened
from jaxfill.text.tables import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, Column, Row, read_table

logger = logging.getLogger(__name__)

MAX_ITEMS = 100_000  # In one file,
MAX_FILE_BYTES = 256 * 2**20  # which is at most this large.

# What the experiments look for in a folder. The audit takes any other table there for a family of prompts.
FILE_NAMES = (
    "capture",
    "carriers",
    "cone-words",
    "flexible-generalization",
    "language-facts",
    "language-sentences",
    "probe-swap",
    "typo-sentences",
)

BUILTIN_FOLDER = Path(__file__).parents[1] / "data" / "experiments"
UPSTREAM = (
    "https://raw.githubusercontent.com/anthropics/jacobian-lens/581d398613e5602a5af361e1c34d3a92ea82ba8e/data"
)
COMPANION = (
    "https://raw.githubusercontent.com/tao-hpu/jspace-replication/e03ee9711e2b8b7116f173aff32de38a3a463c51"
)
PINNED = {
    f"{UPSTREAM}/experiments": {
        "flexible-generalization": "f48d8e877c7422e14fa60794984fde07bbd11acbda4030c0149ec0a593773fdd",
        "probe-swap": "a0edd27ca23f7b4d0fbe90448c2ddcc7457a3d812121bf024ed12a032ff86796",
    },
    f"{COMPANION}/results": {
        "e6_covert_register_qwen17b": "2210a374d089c68046ebabda8103f30a28e36f706447483ff5f5907b48f8f00f",
        "e6t_typo_register_qwen17b": "d0131e9285799eb9f1e2480b34425f20e569b4f3b99c9e4f80785c94da3ee399",
        "e7_perspectival_qwen17b": "9869f2eebabaa0c1f6beb61c5515ca51c96e6926250ef01ab0f9e81816e339e5",
    },
}


class Source:
    """The value of --sets. It remembers what was read through it, which becomes a run's `sets_digest`."""

    def __init__(self, sets: PathLike = "builtin", limit: int | None = None) -> None:
        self.sets = str(sets)
        self.limit = limit  # From --items. An experiment keeps this many items of each kind, or all for None.
        self._digest = hashlib.sha256()

    @property
    def is_official(self) -> bool:
        return self.sets == "official"

    @property
    def is_own(self) -> bool:
        return self.sets not in ("builtin", "official")

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    def has_own(self, name: str) -> bool:
        return self.is_own and _named(self.sets, name) is not None

    def find(self, name: str, *, or_builtin: bool = False) -> Path:
        """The file `name`, given without its extension, in the user's folder or else among the built-in ones.

        A user's folder must hold it, unless `or_builtin`, which suits supporting data such as carrier phrases.
        One file that is given in place of a folder may have any name that is not another's in `FILE_NAMES`.
        With --sets official this is the built-in file: ask `is_official`, and call `official` where there is one.
        """
        found = _named(self.sets, name) if self.is_own else None
        if found is None and (or_builtin or not self.is_own):
            found = _named(BUILTIN_FOLDER, name)
            if self.is_own and found:
                logger.info("%s has no file %r, so the built-in one is used.", self.sets, name)
        elif found is None and (one := files.path(self.sets)).is_file():
            found = None if plain_name(one.stem) in FILE_NAMES else one
        if found is None:
            there = [path.name for path in tables_in(self.sets if self.is_own else BUILTIN_FOLDER)]
            raise JaxfillError(
                f"--sets {self.sets} has no file {name!r} among {brief(there)}. "
                f"Its name must end in {', '.join(TABLE_SUFFIXES)}."
            )
        return self._remembered(found)

    def rows(
        self,
        name: str,
        required: Sequence[Column],
        optional: Sequence[Column] = (),
        *,
        or_builtin: bool = False,
    ) -> list[Row]:
        """All rows of the table that `find` gives, whatever `limit` is."""
        return table_rows(self.find(name, or_builtin=or_builtin), required, optional)

    def official(self, name: str) -> Path:
        """Downloads a JSON file in `PINNED`, such as "probe-swap" or "e7_perspectival_qwen17b"."""
        ((folder, sha256),) = ((folder, files[name]) for folder, files in PINNED.items() if name in files)
        return self._remembered(hub.download_pinned(f"{folder}/{name}.json", sha256))

    def include(self, contents: Any) -> None:
        """Adds to the digest JSON data that was read another way, as `sets.sets_from` does."""
        self._digest.update(json.dumps(contents, sort_keys=True).encode())

    def _remembered(self, path: Path) -> Path:
        with opened(_within_limit(path)) as file:
            self._digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
        return path


def table_rows(path: Path, required: Sequence[Column], optional: Sequence[Column] = ()) -> list[Row]:
    return read_table(_within_limit(path), required, optional, most=MAX_ITEMS)


def tables_in(sets: PathLike) -> list[Path]:
    """The one file that was named, or those in a folder that may hold data.

    Workbooks are among them, so that one is refused rather than overlooked.
    """
    location = files.path(sets)
    if not str(sets) or not location.exists():
        raise JaxfillError(f"There is no folder {str(sets)!r}. Give --sets builtin, official or a folder.")
    if not location.is_dir():
        return [location]
    # Excel and LibreOffice keep a lock file beside an open one, and macOS a `._` twin.
    shown = (path for path in location.iterdir() if not path.name.startswith((".", "~$")))
    tables = (path for path in shown if path.suffix.lower() in TABLE_SUFFIXES + WORKBOOK_SUFFIXES)
    return sorted(tables, key=lambda path: path.name)


def is_surely_data(path: Path) -> bool:
    """A .txt file may be notes, and a workbook what a table beside it was saved from."""
    return path.suffix.lower() not in (".txt", *WORKBOOK_SUFFIXES)


def the_one(paths: Sequence[Path], what: str) -> Path:
    """Chooses among files of one name."""
    texts = [path for path in paths if path.suffix.lower() == ".txt"]
    first, *others = list(filter(is_surely_data, paths)) or texts or paths[:1]
    if others:
        raise JaxfillError(f"{first} and {others[0]} are both {what}. Keep one of them.")
    return first


def plain_name(name: str) -> str:
    return re.sub(r"[\s_]+", "-", unicodedata.normalize("NFC", name.strip().casefold()))


def _named(folder: PathLike, name: str) -> Path | None:
    found = [path for path in tables_in(folder) if plain_name(path.stem) == plain_name(name)]
    return the_one(found, f"the file {name!r}") if found else None


def _within_limit(path: Path) -> Path:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise JaxfillError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes.")
    return path
