import pytest


def pieces(tokenizer, text):
    return [tokenizer.decode([i]) for i in tokenizer.encode(text)]


def test_text_splits_at_case_digit_and_han_boundaries_with_no_bos(tokenizer_of):
    expected = ["get", "HTTPResponse", " don't", " ", "123", "45", " abc", "中文", "def"]
    assert pieces(tokenizer_of("kimi"), "getHTTPResponse don't 12345 abc中文def") == expected


def test_special_ids_follow_the_ranks_and_keep_their_gaps(tokenizer_of, folder_of):
    tokenizer = tokenizer_of("kimi")
    ranks = len((folder_of("kimi") / "tiktoken.model").read_text().splitlines())
    assert tokenizer.vocab_size == ranks + 256
    assert tokenizer.encode("[BOS]<|im_middle|>") == [ranks, ranks + 17]
    assert tokenizer.show(ranks + 5) == f"<|reserved_token_{ranks + 5}|>"
    assert pieces(tokenizer, tokenizer.chat("get")) == [
        "<|im_user|>",
        "get",
        "<|im_end|>",
        "<|im_assistant|>",
    ]


@pytest.mark.parametrize(
    "start, cut", [("", 25_000), ("b ", 25_002), ("b " * 199_995, 400_000)], ids=range(3)
)
def test_long_text_is_cut_where_the_model_cuts_it(start, cut, tokenizer_of):
    text = start + "b" * (cut - len(start) - 1) + "aa"
    tokenizer = tokenizer_of("kimi")
    assert tokenizer.encode(text)[-2:] == [ord("a"), ord("a")]
    assert tokenizer.encode(text[:-3] + "aa")[-1:] == tokenizer.encode("aa")
