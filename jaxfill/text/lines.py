"""Users' text files, on a disk or in a bucket. They are UTF-8, with or without a byte-order mark."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxfill.errors import JaxfillError

MAX_TEXT_CHARS = 16 * 2**20  # In one line, cell or passage.
MAX_PROMPT_CHARS = 1_000_000

_SAVE_AS_UTF8 = "Save the file again with the encoding UTF-8, which Excel lists as 'CSV UTF-8'."
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except JaxfillError:
        raise
    except OSError as error:
        raise JaxfillError(f"Cannot read {path}: {error.strerror or type(error).__name__}.") from error


def read_lines(path: Path) -> Iterator[str]:
    """Yields a file's lines with their ends, which are all changed to newlines."""
    with _as_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARS + 1), ""), start=1):
            if len(line) > MAX_TEXT_CHARS:
                raise JaxfillError(f"{path}, line {number}: over the limit of {MAX_TEXT_CHARS:,} characters.")
            # Files that were joined together each bring a byte-order mark.
            yield _checked(line, path, number).removeprefix("\ufeff")


def read_text(path: Path, limit: int) -> str:
    """A whole file of at most `limit` characters, with its line ends changed to newlines."""
    with _as_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise JaxfillError(f"{path} is over the limit of {limit:,} characters.")
    return _checked(text, path, 1)


def first_invalid(text: str) -> int | None:
    """The index of the first character that is no Unicode: a stray byte, or half of a surrogate pair."""
    found = None if text.isascii() else _SURROGATE.search(text)
    return found.start() if found else None


@contextlib.contextmanager
def _as_text(path: Path) -> Iterator[io.TextIOWrapper]:
    # Bad bytes are kept until `_checked` refuses them, since a decoding error would not know its line.
    with opened(path) as file, io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        yield text


def _checked(text: str, path: Path, first_line: int) -> str:
    index, fault = first_invalid(text), "not UTF-8 text"
    if index is None:
        index, fault = text.find("\0"), "holds a NUL byte"
    if index >= 0:
        line = first_line + text.count("\n", 0, index)
        raise JaxfillError(f"{path}, line {line}: {fault}. {_SAVE_AS_UTF8}")
    return text
