"""What a tokenizer file provides, and the reader for `tokenizer.json`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from jaxfill.errors import JaxfillError
from jaxfill.text.display import visible

Span = tuple[int, int]
AddedTokens = Mapping[int, Mapping[str, Any]]  # `added_tokens_decoder` of tokenizer_config.json

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Vocabulary(Protocol):
    """Splits text into tokens and spells tokens back. It adds no special token and cuts nothing off."""

    size: int

    def split(self, text: str) -> tuple[list[int], list[Span]]:
        """Returns the ids and their character spans. Tokens that share a character each span all of it."""

    def token_bytes(self, token_id: int) -> bytes | None:
        """Returns the token's bytes as they appear in the middle of a text, or None for an unused id."""

    def find(self, name: str) -> int | None:
        """Returns the id of a special token."""


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


class JsonVocabulary:
    """A `tokenizer.json`, run by the `tokenizers` library."""

    def __init__(self, path: Path, added_tokens: AddedTokens) -> None:
        import tokenizers

        try:
            self._backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises the base class.
            raise JaxfillError(f"{path} is not a valid tokenizer: {visible(str(error))}.") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # It would add special tokens and trim offsets.
        self._add_missing(added_tokens, path)
        self._added = self._backend.get_added_tokens_decoder()
        self._decoder = self._backend.decoder
        self._byte_level = "ByteLevel" in repr(self._decoder)
        self._byte_fallback = "ByteFallback" in repr(self._decoder)
        self.size = max(self._backend.get_vocab_size(False), max(self._added, default=-1) + 1)

    def split(self, text: str) -> tuple[list[int], list[Span]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def token_bytes(self, token_id: int) -> bytes | None:
        piece = self._backend.id_to_token(token_id)
        if piece is None:
            return None
        if self._byte_level:
            if token_id in self._added or not _BYTE_OF_LETTER.keys() >= set(piece):
                return piece.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self._decoder is None:
            return f" {piece}".encode()
        # Some decoders drop the space that starts a text, so put a letter before the piece.
        return self._decoder.decode(["a", piece])[1:].encode()

    def find(self, name: str) -> int | None:
        return self._backend.token_to_id(name)

    def _add_missing(self, added_tokens: AddedTokens, path: Path) -> None:
        """Some checkpoints list their newest tokens only in tokenizer_config.json."""
        import tokenizers

        for token_id, token in sorted(added_tokens.items()):
            content = token["content"]
            if self.find(content) is not None:
                continue
            flags = {flag: bool(token[flag]) for flag in _ADDED_TOKEN_FLAGS if flag in token}
            self._backend.add_tokens([tokenizers.AddedToken(content, **flags)])
            if self.find(content) != token_id:
                raise JaxfillError(
                    f"tokenizer_config.json gives {content!r} the id {token_id}, which does not fit {path}. "
                    "Take both files from the same checkpoint."
                )
