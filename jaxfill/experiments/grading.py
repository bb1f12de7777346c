"""Grading free text by string rules: the published ones, or ones that respect word boundaries."""

import functools
import re
import unicodedata
from typing import NamedTuple

from jaxfill.experiments.protocol import Protocol

_LEADING_MARKS = " \"'`-.,:;!?"
_ARTICLE = re.compile(r"(?:(?:the|an?|le|la|les|el|los|las|une?|una)\s+|l')")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han put no space between words.
_WORD_CHARACTER = rf"[^\W_{_UNSPACED}]"
_COMPOUND = re.compile(rf"-{_WORD_CHARACTER}")
_HAN_NUMERAL = "[零一二两三四五六七八九十百千万亿]"


def starts_with(text: str, answer: str, protocol: Protocol) -> bool:
    """Whether a continuation opens with the answer.

    With word boundaries, `four` no longer accepts `fourteen`, nor `twenty` `twenty-one`, and an article
    may come first.
    """
    if not protocol.word_boundaries:
        return text.strip().lstrip(_LEADING_MARKS).lower().startswith(answer.lower())
    opening = _opening(_folded(text))
    article = _ARTICLE.match(opening)
    # The text as it stands serves an answer that is itself a mark, such as `$`.
    starts = [_folded(text).lstrip(), opening, *([_opening(opening[article.end() :])] if article else [])]
    whole = _whole(answer)
    matches = filter(None, map(whole.spelling.match, starts))
    return any(whole.bounds(found) and not _COMPOUND.match(found.string, found.end()) for found in matches)


def mentions(text: str, name: str, protocol: Protocol) -> bool:
    """Whether the name occurs anywhere, in any letter case. With word boundaries, `Niger` is not in `Nigeria`."""
    return has_word(text, name) if protocol.word_boundaries else name.lower() in text.lower()


def has_word(text: str, word: str) -> bool:
    whole, folded, start = _whole(word), _folded(text), 0
    while found := whole.spelling.search(folded, start):
        if whole.bounds(found):
            return True
        start = found.start() + 1
    return False


def _opening(folded: str) -> str:
    """Skips quotes, dashes and markup, but not a minus sign."""
    first = re.search(r"-?\d|[^\W_]", folded)
    return folded[first.start() :] if first else ""


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


class _Whole(NamedTuple):
    """The boundaries are patterns of their own. They are slow to compile, and all answers share a few of them."""

    before: re.Pattern[str]
    spelling: re.Pattern[str]
    after: re.Pattern[str]

    def bounds(self, found: re.Match[str]) -> bool:
        return bool(
            self.before.match(found.string, found.start()) and self.after.match(found.string, found.end())
        )


@functools.lru_cache(maxsize=4096)
def _whole(answer: str) -> _Whole:
    """A number also does not match a part of `3.14`, `1,000` or `十四`. A blank answer matches nothing."""
    folded = _folded(answer).strip()
    before = rf"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, folded) else ""
    after = rf"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, folded[-1:]) else ""
    before += r"(?<!\d[.,])" * folded[:1].isdigit()
    after += r"(?![.,]\d)" * folded[-1:].isdigit()
    if re.fullmatch(f"{_HAN_NUMERAL}+", folded):
        before, after = f"(?<!{_HAN_NUMERAL})", f"(?!{_HAN_NUMERAL})"
    spelling = r"\s+".join(map(re.escape, folded.split())) or "(?!)"
    return _Whole(re.compile(before), re.compile(spelling), re.compile(after))
