"""Finding an experiment's data files by name: built in, official, or in a user's folder."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxfill import hub
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.text.tables import TABLE_SUFFIXES, Column, Row, read_rows

logger = logging.getLogger(__name__)

MAX_ITEMS = 100_000  # In one file.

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
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    def find(self, name: str, *, or_builtin: bool = False) -> Path:
        """The file `name`, given without its extension, in the user's folder or else among the built-in ones.

        A user's folder must hold it, unless `or_builtin`, which suits supporting data such as carrier phrases.
        With --sets official this is the built-in file: ask `is_official`, and call `official` where there is one.
        """
        own = self.sets not in ("builtin", "official")
        found = _named(self.sets, name) if own else None
        if found is None and (or_builtin or not own):
            found = _named(BUILTIN_FOLDER, name)
            if own and found:
                logger.info("%s has no file %r, so the built-in one is used.", self.sets, name)
        if found is None:
            raise JaxfillError(
                f"--sets {self.sets} has no file {name!r}. Its name must end in {', '.join(TABLE_SUFFIXES)}."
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
        with path.open("rb") as file:
            self._digest.update(hashlib.file_digest(file, "sha256").digest())
        return path


def table_rows(path: Path, required: Sequence[Column], optional: Sequence[Column] = ()) -> list[Row]:
    rows = list(itertools.islice(read_rows(path, required, optional), MAX_ITEMS + 1))
    if not rows:
        raise JaxfillError(f"{path} has no items.")
    if len(rows) > MAX_ITEMS:
        raise JaxfillError(f"{path} is over the limit of {MAX_ITEMS:,} items.")
    return rows


def tables_in(sets: PathLike) -> list[Path]:
    """The data files in a folder, or the one file that was named."""
    location = Path(sets).expanduser()
    if not str(sets) or not location.exists():
        raise JaxfillError(f"There is no folder {str(sets)!r}. Give --sets builtin, official or a folder.")
    if not location.is_dir():
        return [location]
    tables = (path for path in location.iterdir() if path.suffix.lower() in TABLE_SUFFIXES)
    return sorted(path for path in tables if not path.name.startswith("."))


def plain_name(name: str) -> str:
    return re.sub(r"[\s_]+", "-", name.strip().casefold())


def _named(folder: PathLike, name: str) -> Path | None:
    found = [path for path in tables_in(folder) if plain_name(path.stem) == plain_name(name)]
    if len(found) > 1:
        raise JaxfillError(f"{found[0]} and {found[1]} are both the file {name!r}. Keep one of them.")
    return found[0] if found else None
