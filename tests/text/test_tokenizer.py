import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from jaxfill.errors import JaxfillError
from jaxfill.text.tokenizer import TOKENIZER_FILES, Tokenizer

JSON_FAMILIES = ["gpt2", "pythia", "smollm2", "gemma", "llama2", "llama3", "qwen"]
FAMILIES = [*JSON_FAMILIES, "kimi"]
TEXTS = [
    "The capital of France is Paris, and the capital of Italy is Rome. " * 3,
    " Paris  12345 ,\tdon't\r\n\n   café 龘 👩‍🎨 ",
    "<turn>user<end><think><|endoftext|>",
    "",
]


@pytest.mark.parametrize("family", JSON_FAMILIES)
def test_ids_equal_transformers(family, tokenizer_of, oracle_of):
    ours, oracle = tokenizer_of(family), oracle_of(family)
    bos = [] if family == "qwen" else [oracle.bos_token_id]
    assert ours.vocab_size == len(oracle)
    assert oracle.eos_token_id in ours.eos_ids
    if family == "smollm2":
        # transformers' GPT2Tokenizer class discards this checkpoint's rule that sets digits apart.
        from transformers import PreTrainedTokenizerFast

        oracle = PreTrainedTokenizerFast.from_pretrained(oracle.name_or_path)
    for text in TEXTS:
        plain = oracle.encode(text, add_special_tokens=False)
        assert ours.encode(text, bos=False) == plain
        assert ours.encode(text) == bos + plain


@pytest.mark.parametrize("family, name", [("gpt2", "gpt2"), ("smollm2", "smollm2-135m")])
def test_ids_equal_those_behind_the_reference_jacobians(family, name, tokenizer_of, reference_data):
    with safe_open(reference_data / "golden" / f"{name}.safetensors", "np") as golden:
        facts, expected = golden.metadata(), golden.get_tensor("input_ids").ravel().tolist()
    assert tokenizer_of(family).encode(facts["text"])[: int(facts["max_tokens"])] == expected


@pytest.mark.parametrize("family", ["gpt2", "smollm2", "gemma", "llama3"])
def test_a_typed_bos_is_not_doubled(family, tokenizer_of):
    tokenizer = tokenizer_of(family)
    assert tokenizer.encode(tokenizer.decode([tokenizer.bos_id]) + "Rome") == tokenizer.encode("Rome")


def test_qwen_has_no_bos_even_if_only_the_model_config_speaks_of_one(folder_of, tmp_path):
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(folder_of("qwen") / name, tmp_path)
    assert Tokenizer.load(tmp_path).bos_id is None


def test_eos_ids_gather_every_file(tokenizer_of):
    assert tokenizer_of("gemma").decode(tokenizer_of("gemma").eos_ids) == "<eos><end>"
    assert tokenizer_of("kimi").decode(tokenizer_of("kimi").eos_ids) == "[EOS]<|im_end|>"


@pytest.mark.parametrize("family", ["gpt2", "gemma", "llama3", "kimi"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_decoding_restores_any_text(family, tokenizer_of, text):
    tokenizer = tokenizer_of(family)
    assert tokenizer.decode(tokenizer.encode(text, bos=False)) == text


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_keeps_spaces_and_special_tokens_and_skips_unused_ids(family, tokenizer_of):
    tokenizer = tokenizer_of(family)
    ids = tokenizer.encode(TEXTS[1], bos=False)
    eos = tokenizer.show(tokenizer.eos_ids[0])
    assert (
        tokenizer.decode(np.array([*ids, tokenizer.vocab_size, -1, tokenizer.eos_ids[0]])) == TEXTS[1] + eos
    )
    assert tokenizer.show(tokenizer.vocab_size) == f"<id {tokenizer.vocab_size}>"


@pytest.mark.parametrize("family", FAMILIES)
def test_offsets_cover_the_text_with_its_spaces(family, tokenizer_of):
    tokenizer, text = tokenizer_of(family), TEXTS[1]
    ids, spans = tokenizer.encode_with_offsets(text)
    if tokenizer.bos_id is not None:
        assert (ids.pop(0), spans.pop(0)) == (tokenizer.bos_id, (0, 0))
    owner_of_byte = [index for index, char in enumerate(text) for _ in char.encode()]
    ends = np.cumsum([len(tokenizer.token_bytes(i)) for i in ids])
    starts = [0, *ends[:-1]]
    assert spans == [(owner_of_byte[a], owner_of_byte[b - 1] + 1) for a, b in zip(starts, ends, strict=True)]


@pytest.mark.parametrize("family", ["gemma", "llama2", "llama3", "qwen", "kimi"])
def test_labels_show_spaces_newlines_and_parts_of_characters(family, tokenizer_of):
    tokenizer = tokenizer_of(family)
    labels = [tokenizer.show(i) for i in tokenizer.encode(" Paris\r\n龘", bos=False)]
    assert "".join(labels) == r"·Paris\r\n\xe9\xbe\x98"


@pytest.mark.parametrize("family", ["gpt2", "smollm2"])
def test_every_real_token_has_its_own_printable_label(family, tokenizer_of):
    tokenizer = tokenizer_of(family)
    labels = {tokenizer.show(i) for i in range(tokenizer.vocab_size)}
    assert len(labels) == tokenizer.vocab_size
    assert all(label.isprintable() and " " not in label for label in labels)


@pytest.mark.parametrize("family", ["smollm2", "qwen", "kimi"])
def test_the_listed_files_make_a_complete_copy(family, folder_of, tokenizer_of, tmp_path):
    for path in folder_of(family).iterdir():
        if path.name in (*TOKENIZER_FILES, "config.json"):
            shutil.copy(path, tmp_path)
    copy, original = Tokenizer.load(tmp_path), tokenizer_of(family)
    assert copy.encode(copy.chat(TEXTS[2])) == original.encode(original.chat(TEXTS[2]))
    assert (copy.bos_id, copy.eos_ids) == (original.bos_id, original.eos_ids)


@pytest.mark.parametrize(
    "family, name, content, message",
    [
        ("qwen", "tokenizer.json", None, "no tokenizer.json or tiktoken.model"),
        ("qwen", "tokenizer.json", '{"model": ', "not a valid tokenizer"),
        ("qwen", "tokenizer_config.json", "[]", "JSON object"),
        ("qwen", "tokenizer_config.json", json.dumps({"added_tokens_decoder": {"x": {}}}), "malformed"),
        ("qwen", "tokenizer_config.json", json.dumps({"added_tokens_decoder": {"9999": "<a>"}}), "not fit"),
        ("kimi", "tiktoken.model", "version https://git-lfs.github.com/spec/v1", "not a tiktoken file"),
        ("kimi", "tiktoken.model", "YQ== 0\n", "missing some tokens"),
        ("kimi", "tokenizer_config.json", None, "names the special tokens"),
    ],
)
def test_a_broken_file_is_named(family, name, content, message, folder_of, tmp_path):
    path = shutil.copytree(folder_of(family), tmp_path / "copy") / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(JaxfillError, match=message):
        Tokenizer.load(path.parent)


@pytest.mark.parametrize("text, message", [("ab\udcff", "character 3"), (["a"], "got list")])
def test_what_is_not_text_is_refused(text, message, tokenizer_of):
    with pytest.raises(JaxfillError, match=message):
        tokenizer_of("qwen").encode(text)
