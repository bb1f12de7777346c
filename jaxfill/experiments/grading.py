"""Grading free text by string rules: the published ones, or ones that respect word boundaries."""

import re
import unicodedata

from jaxfill.experiments.protocol import Protocol

_LEADING_MARKS = " \"'`-.,:;!?"
_ARTICLE = re.compile(r"(?:(?:the|an?|le|la|les|el|los|las|une?|una)\s+|l')")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han put no space between words.
_WORD_CHARACTER = rf"[^\W_{_UNSPACED}]"


def starts_with(text: str, answer: str, protocol: Protocol) -> bool:
    """Whether a continuation opens with the answer.

    With word boundaries, `four` no longer accepts `fourteen`, and an article may come first.
    """
    if not protocol.word_boundaries:
        return text.strip().lstrip(_LEADING_MARKS).lower().startswith(answer.lower())
    folded = _folded(text)
    first = re.search(r"-?\d|[^\W_]", folded)  # Skips quotes, dashes and markup, but not a minus sign.
    opening = folded[first.start() :] if first else ""
    article = _ARTICLE.match(opening)
    pattern = _whole(answer)
    return bool(pattern.match(opening) or (article and pattern.match(opening[article.end() :])))


def mentions(text: str, name: str, protocol: Protocol) -> bool:
    """Whether the name occurs anywhere, in any letter case. With word boundaries, `Niger` is not in `Nigeria`."""
    return has_word(text, name) if protocol.word_boundaries else name.lower() in text.lower()


def has_word(text: str, word: str) -> bool:
    return _whole(word).search(_folded(text)) is not None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


def _whole(answer: str) -> re.Pattern[str]:
    """A number also does not match a part of `3.14` or `1,000`."""
    folded = _folded(answer).strip()
    before = rf"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, folded) else ""
    after = rf"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, folded[-1:]) else ""
    before += r"(?<!\d[.,])" * folded[:1].isdigit()
    after += r"(?![.,]\d)" * folded[-1:].isdigit()
    return re.compile(before + r"\s+".join(map(re.escape, folded.split())) + after)
