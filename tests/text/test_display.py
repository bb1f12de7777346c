import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxfill.text.display import token_label, visible


def test_ordinary_text_is_unchanged():
    assert visible("Zürich, 中文 and C:\\new 🙂") == "Zürich, 中文 and C:\\new 🙂"


def test_controls_are_spelled_out():
    assert visible("\x1b[31m\r\n\x9b\u202e\xa0\U000e0041") == r"\x1b[31m\r\n\u009b\u202e\u00a0\U000e0041"
    assert visible("a\r\nb", keep_newlines=True) == "a\\r\nb"


def test_no_character_gets_through_that_could_steer_a_terminal():
    shown = visible("".join(map(chr, range(0x10000))))
    assert not {unicodedata.category(char) for char in shown} & {"Cc", "Cf", "Cs", "Zl", "Zp"}


@pytest.mark.parametrize(
    "token, label",
    [
        (b"  a", "··a"),
        (b"\\n", r"\\n"),
        ("·".encode(), r"\u00b7"),
        (b"\xb7", r"\xb7"),
        ("中".encode() + b"\xe4", r"中\xe4"),
        ("\u0301".encode(), "◌\u0301"),
        ("\u3164\ufe0f".encode(), r"\u3164\ufe0f"),
    ],
)
def test_token_labels(token, label):
    assert token_label(token) == label


@given(st.sets(st.binary(max_size=3), min_size=20))
def test_different_tokens_have_different_labels(tokens):
    assert len({token_label(token) for token in tokens}) == len(tokens)
