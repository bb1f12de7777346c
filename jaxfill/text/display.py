"""Text made safe to print and possible to see."""

import reprlib
import unicodedata

_BRIEF_CHARS = 300
_SPACE_MARK = "·"
_MARK_CARRIER = "◌"
_NAMED_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
# Unicode counts these as printable, yet they leave no ink: fillers, blank Braille and variation selectors.
_INKLESS = frozenset(
    map(
        chr,
        [0x034F, 0x115F, 0x1160, 0x17B4, 0x17B5, 0x2800, 0x3164, 0xFFA0]
        + [*range(0x180B, 0x1810), *range(0xFE00, 0xFE10), *range(0xE0100, 0xE01F0)],
    )
)
# Where Python's "surrogateescape" puts the bytes 0x80 to 0xff that are not valid UTF-8.
_STRAY_BYTES = range(0xDC80, 0xDD00)


def visible(text: str, *, keep_newlines: bool = False) -> str:
    """Returns `text` with controls, bidi marks and unusual blanks spelled as escapes.

    Nothing in the result can move a terminal's cursor or reorder a line. Ordinary spaces stay.
    """
    kept = "\n" if keep_newlines else ""
    return "".join(char if _has_glyph(char) or char in kept else _escape(char) for char in text)


def brief(value: object) -> str:
    """A user's value, however large or deeply nested, in a form that fits in a message."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlist, shortener.maxlevel = 80, 24, 3
    text = visible(shortener.repr(value))
    return text if len(text) <= _BRIEF_CHARS else f"{text[:_BRIEF_CHARS]}..."


def token_label(token: bytes) -> str:
    r"""Returns a label in which every byte of `token` shows, such as `·Paris`, `\n` or `\xe4`."""
    text = token.decode("utf-8", errors="surrogateescape")
    # A token's own backslashes and dots are escaped, so that they cannot pass for our notation.
    label = visible(text.replace("\\", "\\\\")).replace(_SPACE_MARK, _escape(_SPACE_MARK))
    if label and unicodedata.category(label[0]).startswith("M"):
        label = _MARK_CARRIER + label  # A leading accent would attach to whatever is printed before it.
    return label.replace(" ", _SPACE_MARK)


def _has_glyph(char: str) -> bool:
    return char.isprintable() and char not in _INKLESS


def _escape(char: str) -> str:
    code = ord(char)
    if char in _NAMED_ESCAPES:
        return _NAMED_ESCAPES[char]
    if code < 0x80 or code in _STRAY_BYTES:
        return f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
