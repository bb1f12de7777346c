"""Command-line arguments that are kept in files: flags, and a prompt.

absl's own `--flagfile` takes a byte-order mark for part of a flag, and reads only from a disk.
"""

import logging
import re
from collections.abc import Iterator, Sequence

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.text.display import brief
from jaxfill.text.lines import MAX_PROMPT_CHARS, read_text

logger = logging.getLogger(__name__)

MAX_FLAG_CHARS = 2**20  # In one file.
MAX_FLAG_FILES = 64  # In one command, however they include each other.

_FLAG = re.compile(r"(--?[\w-]+)(?:(?:\s*=|\s+)(.*))?")
_INCLUDE = re.compile(r"--?flagfile(?:=(.*))?", re.DOTALL)
_SHELL_HABIT = re.compile(r"""["'“‘].*["'”’]|.*\s#\s.*|.*\s\\""")


def with_flag_files(arguments: Sequence[str]) -> list[str]:
    """The arguments, with each `--flagfile` before any `--` replaced by the flags in its file."""
    expanded: list[str] = []
    pending, opened = list(reversed(arguments)), 0
    while pending and pending[-1] != "--":
        argument = pending.pop()
        if not (include := _INCLUDE.fullmatch(argument)):
            expanded.append(argument)
            continue
        if include[1] is None and not pending:
            raise JaxfillError("--flagfile needs a file.")
        location = pending.pop() if include[1] is None else include[1]
        if (opened := opened + 1) > MAX_FLAG_FILES:
            raise JaxfillError(
                f"{location} is over the limit of {MAX_FLAG_FILES} flag files. Does it include itself?"
            )
        pending += reversed(list(_flags_in(location))) if location else []
    return expanded + pending[::-1]


def read_prompt(location: files.PathLike) -> str:
    """A file's whole text, but for the one line break that editors put at its end."""
    prompt = read_text(files.path(location), MAX_PROMPT_CHARS).removesuffix("\n")
    if not prompt:
        raise JaxfillError(f"{location} is empty.")
    return prompt


def _flags_in(location: str) -> Iterator[str]:
    text = read_text(files.path(location), MAX_FLAG_CHARS)
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = f"{location}, line {number}"
        if not line or line.startswith(("#", "//")):
            continue
        if line.startswith(("–", "—", "```")):
            raise JaxfillError(f"{place}: expected a flag that starts with --, but got {brief(line)}.")
        flag = _FLAG.fullmatch(line)
        if flag is None or flag[2] is None:
            yield line  # A switch, a path, or the value of the flag on the line before.
            continue
        if _SHELL_HABIT.fullmatch(flag[2]):
            logger.warning(
                "%s: no shell reads this file, so the value of %s is %s.", place, flag[1], brief(flag[2])
            )
        # Only after `--name = value` is a leading space not the value's own.
        yield f"{flag[1]}={flag[2] if line.startswith(f'{flag[1]}=') else flag[2].lstrip()}"
