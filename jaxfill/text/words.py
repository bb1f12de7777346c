"""Which token stands for a word. The lens reads and edits single tokens, and many words are several."""

import dataclasses
from collections.abc import Iterable

from jaxfill.errors import JaxfillError
from jaxfill.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class WordToken:
    """The token `id` chosen for `word`, and all the `pieces` of the spelling that it was taken from."""

    word: str
    id: int
    pieces: tuple[int, ...]

    @property
    def whole(self) -> bool:
        """Whether the token is the entire word. If not, it also starts other words."""
        return len(self.pieces) == 1


def word_token(tokenizer: Tokenizer, word: str) -> WordToken:
    """Returns the one token that stands for `word` in edits and tracking.

    That is the word after a space if this is one token, else the bare word if that is, else the first
    token of the spaced word that is not blank. A word typed with a leading space is spelled only so.
    Trailing whitespace is ignored.
    """
    typed = word.rstrip()
    if not typed:
        raise JaxfillError(f"Expected a word, but got {word!r}.")
    spellings = [typed] if typed[0].isspace() else [f" {typed}", typed]
    for spelling in spellings:
        if (token_id := _only_token(tokenizer, spelling)) is not None:
            return WordToken(word, token_id, (token_id,))
    pieces = tuple(tokenizer.encode(spellings[0], bos=False))
    for token_id in pieces:
        if not is_blank(tokenizer, token_id):
            return WordToken(word, token_id, pieces)
    raise JaxfillError(f"This model's tokenizer has no token for {word!r}.")


def single_token_forms(tokenizer: Tokenizer, spellings: Iterable[str], *, vary: bool = True) -> list[int]:
    """Returns the distinct ids of those forms of `spellings` that are exactly one token, never a blank.

    Each is tried as given, in lower case and capitalised, after a space and bare. Without `vary`, it is
    tried only as given, after a space.
    """
    forms = []
    for spelling in [spellings] if isinstance(spellings, str) else spellings:
        word = spelling.strip()
        if vary:
            forms += [
                space + cased for cased in (word, word.lower(), word.capitalize()) for space in (" ", "")
            ]
        else:
            forms.append(f" {word}")
    ids = (_only_token(tokenizer, form) for form in dict.fromkeys(forms))
    return list(dict.fromkeys(i for i in ids if i is not None))


def is_blank(tokenizer: Tokenizer, token_id: int) -> bool:
    """Whether a token is only whitespace, like the space that Qwen and SmolLM2 split from a digit."""
    return not tokenizer.decode([token_id]).strip()


def loose_spelling(tokenizer: Tokenizer, token_id: int) -> str:
    """A token's text without case or surrounding blanks, by which a readout counts as a copy of the prompt."""
    spelling = tokenizer.token_bytes(token_id).decode(errors="surrogateescape")
    return spelling.strip().casefold() or spelling


def _only_token(tokenizer: Tokenizer, spelling: str) -> int | None:
    ids = tokenizer.encode(spelling, bos=False)
    return ids[0] if len(ids) == 1 and not is_blank(tokenizer, ids[0]) else None
