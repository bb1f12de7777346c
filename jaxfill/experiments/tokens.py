"""From an item's text to tokens: where a prompt is read, and which tokens stand for a word."""

import unicodedata
from collections.abc import Sequence

from jaxfill.errors import JaxfillError
from jaxfill.experiments.protocol import Protocol
from jaxfill.text.tokenizer import Tokenizer
from jaxfill.text.words import is_blank, single_token_forms

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_TEENS = "sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
# Other numbers take several words, and so never one token.
_NUMBER_WORDS = dict(
    zip(map(str, [*range(20), *range(20, 100, 10)]), f"{_UNITS} {_TEENS} {_TENS}".split(), strict=True)
)
_DIGITS = {word: digits for digits, word in _NUMBER_WORDS.items()}
_OPERATIONS = {
    "addition": ("+", "plus", "add", "added", "sum"),
    "subtraction": ("-", "minus", "subtract", "subtracted", "difference"),
    "multiplication": ("*", "times", "multiply", "multiplied", "product"),
    "division": ("/", "divide", "divided", "quotient"),
    "mod": ("%", "modulo", "remainder"),
    "squared": ("^", "square", "exponent", "power"),
}
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI")
_TELLING_BYTES = 3


def spellings(word: str, protocol: Protocol, *, arithmetic: bool = False) -> list[str]:
    """The word and its other names. Only in arithmetic does "division" also mean "/"."""
    others = [
        _NUMBER_WORDS.get(word) if arithmetic or protocol.vary_forms else None,
        _DIGITS.get(word.lower()) if protocol.vary_forms else None,
        *(_OPERATIONS.get(word.lower(), ()) if arithmetic else ()),
    ]
    return [word, *filter(None, others)]


def word_tokens(tokenizer: Tokenizer, names: Sequence[str], protocol: Protocol) -> list[int]:
    """The tokens by which a lens reads a word with these `names`. If there are none, it cannot be scored."""
    forms = single_token_forms(tokenizer, names, vary=protocol.vary_forms)
    if not forms and protocol.first_token_fallback:
        return tokenizer.encode(f" {names[0]}", bos=False)[:1]
    return forms


def opening_tokens(tokenizer: Tokenizer, names: Sequence[str]) -> list[int]:
    """The tokens by which a model could start to say a word, in any letter case.

    A first piece counts if it is half the word or three bytes long. Shorter ones start too many words.
    """
    openings = []
    for name in names:
        for cased in dict.fromkeys([name, name.lower(), name.capitalize(), name.upper()]):
            for token in first_token(tokenizer, cased) + first_token(tokenizer, f" {cased}"):
                if len(tokenizer.token_bytes(token).strip()) >= min(_TELLING_BYTES, len(cased.encode()) / 2):
                    openings.append(token)
    return openings


def first_token(tokenizer: Tokenizer, text: str) -> list[int]:
    """The first token of `text` that is not blank, if it has one."""
    return [token for token in tokenizer.encode(text, bos=False) if not is_blank(tokenizer, token)][:1]


def before_target(
    tokenizer: Tokenizer, prompt: str, target: str | None, protocol: Protocol
) -> tuple[list[int], list[int]]:
    """The ids up to the position that is read, and the target's first non-blank token, if any."""
    if target is None:
        return tokenizer.encode(_trimmed(prompt, protocol)), []
    text = prompt + " " * _needs_space(prompt, target) + target
    ids, spans = tokenizer.encode_with_offsets(text)
    start = len(text) - len(target.lstrip())
    first = next(
        (i for i, (_, end) in enumerate(spans) if end > start and not is_blank(tokenizer, ids[i])), 0
    )
    # A token such as 'd or "The straddles the two. Stopping before it would hide the prompt's end.
    if not first or text[spans[first][0] : start].strip():
        return tokenizer.encode(_trimmed(prompt, protocol)), first_token(tokenizer, target)
    return ids[:first] if protocol.read_before_target else tokenizer.encode(prompt.rstrip()), [ids[first]]


def through_last_newline(tokenizer: Tokenizer, prompt: str, protocol: Protocol) -> list[int]:
    """The ids up to the token that holds the last newline, which may also hold punctuation."""
    text = _trimmed(prompt, protocol)
    ids, spans = tokenizer.encode_with_offsets(text)
    newline = text.rfind("\n")
    holders = [index for index, (start, end) in enumerate(spans) if start <= newline < end]
    if not holders:
        raise JaxfillError("'prompt' has no line break, and poetry is read at the last one.")
    return ids[: holders[-1] + 1]


def _trimmed(prompt: str, protocol: Protocol) -> str:
    """A trailing space belongs to the next word's token. A trailing newline does not."""
    return prompt.rstrip(" \t" if protocol.read_before_target else None)


def _needs_space(prompt: str, target: str) -> bool:
    """Whether a space is missing between the two, as it is when a spreadsheet has trimmed the prompt."""
    last = prompt[-1]
    if target[0].isspace() or unicodedata.name(last, "").startswith(_UNSPACED_SCRIPTS):
        return False
    closes_quote = last == '"' and prompt.count('"') % 2 == 0
    return unicodedata.category(last)[0] in "LMN" or last in ".,:;!?=>)]%”»" or closes_quote
