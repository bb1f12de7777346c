import pytest

from jaxfill.errors import JaxfillError
from jaxfill.text.words import single_token_forms, word_token


@pytest.mark.parametrize(
    "family, word, token, spelling",
    [
        ("gpt2", "Paris", " Paris", " Paris"),
        ("gpt2", "Paris ", " Paris", " Paris"),
        ("gpt2", "7", " 7", " 7"),
        ("gpt2", "ization", "ization", "ization"),
        ("gpt2", " ization", "ization", " ization"),
        ("gpt2", "New Zealand", " New", " New Zealand"),
        ("smollm2", "7", "7", "7"),
        ("smollm2", " 7", "7", " 7"),
        ("qwen", "42", "4", " 42"),
        ("gemma", "42", "4", " 42"),
        ("kimi", "中文", "中文", "中文"),
    ],
)
def test_the_rule_for_a_word(family, word, token, spelling, tokenizer_of):
    tokenizer = tokenizer_of(family)
    chosen = word_token(tokenizer, word)
    assert tokenizer.decode([chosen.id]) == token
    assert tokenizer.decode(chosen.pieces) == spelling
    assert chosen.whole == (token == spelling)


@pytest.mark.parametrize("word", ["", " ", "\n"])
def test_an_empty_word_is_refused(word, tokenizer_of):
    with pytest.raises(JaxfillError, match="Expected a word"):
        word_token(tokenizer_of("qwen"), word)


def test_forms_are_distinct_whole_and_not_blank(tokenizer_of):
    def forms(family, spellings, **options):
        tokenizer = tokenizer_of(family)
        return [tokenizer.decode([i]) for i in single_token_forms(tokenizer, spellings, **options)]

    assert forms("gpt2", ["red", "Red", "New Zealand", ""]) == [" red", "red", " Red", "Red"]
    assert forms("gpt2", ["Red", "ization", " "], vary=False) == [" Red"]
    assert forms("smollm2", ["7", "42"]) == ["7"]
    assert forms("smollm2", ["7"], vary=False) == []
