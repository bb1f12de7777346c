"""Kimi's and Moonlight's `tiktoken.model`, read without the checkpoint's remote code.

The file holds only the ranks. The split pattern and the block of special ids are fixed for the family.
"""

import base64
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from jaxfill.errors import JaxfillError
from jaxfill.text.vocabulary import AddedTokens, Span

_SPECIAL_ID_COUNT = 256

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# The model's own tokenizer cuts text at these lengths, which keeps tiktoken's regex within its stack.
_MAX_SECTION_CHARS = 400_000
_MAX_RUN_CHARS = 25_000


class KimiVocabulary:
    """A `tiktoken.model`, run by tiktoken."""

    def __init__(self, path: Path, added_tokens: AddedTokens) -> None:
        import tiktoken

        ranks = _read_ranks(path)
        self.size = max(len(ranks) + _SPECIAL_ID_COUNT, max(added_tokens, default=-1) + 1)
        self._special_ids = {
            added_tokens[i]["content"] if i in added_tokens else f"<|reserved_token_{i}|>": i
            for i in range(len(ranks), self.size)
        }
        if min(added_tokens, default=-1) < len(ranks) or len(ranks) + len(self._special_ids) != self.size:
            raise JaxfillError(
                f"{path} needs its own checkpoint's tokenizer_config.json, whose 'added_tokens_decoder' "
                f"names the special tokens from id {len(ranks)} on."
            )
        self._backend = tiktoken.Encoding(
            "kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self._special_ids
        )

    def split(self, text: str) -> tuple[list[int], list[Span]]:
        ids = [i for part in _safe_parts(text) for i in self._backend.encode(part, allowed_special="all")]
        spans = []
        end = 0
        for token in self._backend.decode_tokens_bytes(ids):
            start = end - _continues_character(token[0])
            end += sum(not _continues_character(byte) for byte in token)
            spans.append((start, end))
        return ids, spans

    def token_bytes(self, token_id: int) -> bytes:
        return self._backend.decode_single_token_bytes(token_id)

    def find(self, name: str) -> int | None:
        return self._special_ids.get(name)


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own loader caches by path, and would go on returning a file that has been replaced."""
    try:
        rows = (line.split() for line in path.read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    except (OSError, ValueError) as error:
        raise JaxfillError(f"{path} is not a tiktoken file: {error}. Download it again.") from error
    if set(ranks.values()) != set(range(len(ranks))) or any(bytes([b]) not in ranks for b in range(256)):
        raise JaxfillError(f"{path} is missing some tokens. Download it again.")
    return ranks


def _continues_character(byte: int) -> bool:
    return 0x80 <= byte < 0xC0


def _safe_parts(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _MAX_SECTION_CHARS):
        section = text[offset : offset + _MAX_SECTION_CHARS]
        runs = re.finditer(r"\s+|\S+", section)
        cuts = [cut for run in runs for cut in range(run.start() + _MAX_RUN_CHARS, run.end(), _MAX_RUN_CHARS)]
        yield from (section[start:end] for start, end in itertools.pairwise([0, *cuts, len(section)]))
