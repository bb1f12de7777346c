"""Column names match whatever their case, and whether words are joined by spaces, hyphens or underscores."""

import difflib
import logging
import re
from collections.abc import Iterable, Sequence

from jaxfill.errors import JaxfillError
from jaxfill.text.display import brief

logger = logging.getLogger(__name__)

Column = str | tuple[str, ...]  # A name, or a name followed by others that it may go by.

_NEAR_MISS = 0.75  # The likeness from which a name is taken for a misspelling.
_REMEMBERED_HEADERS = 256


class Columns:
    """The columns that a caller wants from one file."""

    def __init__(self, required: Sequence[Column], optional: Sequence[Column] = ()) -> None:
        self.required = [(c,) if isinstance(c, str) else c for c in required]
        self.optional = [(c,) if isinstance(c, str) else c for c in optional]
        self._located: dict[tuple[str, ...], dict[str, int]] = {}  # Every JSON object is its own header.
        self._warned: set[str] = set()

    @property
    def only(self) -> str | None:
        """The required column, if there is just one. A bare text can then stand for a row."""
        return self.required[0][0] if len(self.required) == 1 else None

    def all_in(self, header: Iterable[str]) -> bool:
        present = set(map(_normalised, header))
        return all(present.intersection(map(_normalised, names)) for names in self.required)

    def first_names_in(self, header: Iterable[str]) -> bool:
        return {_normalised(names[0]) for names in self.required} <= set(map(_normalised, header))

    def locate(self, header: Iterable[str], place: str) -> dict[str, int]:
        """Returns the position in `header` of each wanted column that is there."""
        header = tuple(header)
        if header in self._located:
            return self._located[header]
        positions = self._positions(header, place)
        if len(self._located) < _REMEMBERED_HEADERS:
            self._located[header] = positions
            self._warn_of_near_misses(header, positions, place)
        return positions

    def _positions(self, header: Sequence[str], place: str) -> dict[str, int]:
        present = [_normalised(name) for name in header]
        positions = {}
        for names in self.required + self.optional:
            spellings = list(map(_normalised, names))
            accepted = spellings[:1] if spellings[0] in present else spellings
            found = [i for i, name in enumerate(present) if name in accepted]
            if len(found) > 1:
                choices = brief([header[i] for i in found])
                raise JaxfillError(f"{place}: more than one column could be {names[0]!r}: {choices}.")
            if found:
                positions[names[0]] = found[0]
            elif names in self.required:
                raise JaxfillError(
                    f"{place}: there is no column {names[0]!r} among {brief(list(header))}. "
                    "Rename the column, or add a header if there is none."
                )
        return positions

    def _warn_of_near_misses(self, header: Sequence[str], positions: dict[str, int], place: str) -> None:
        """A misspelt optional column would otherwise be dropped without a word."""
        for name in {names[0] for names in self.optional} - positions.keys() - self._warned:
            unused = {_normalised(each): each for i, each in enumerate(header) if i not in positions.values()}
            for near in difflib.get_close_matches(_normalised(name), unused, 1, _NEAR_MISS):
                self._warned.add(name)
                logger.warning("%s: the column %r is ignored. Should it be %r?", place, unused[near], name)


def _normalised(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()
