"""The packaged audit sets and corpus: a wrong item here would skew every default result."""

import ast
import difflib
import json
import re
from collections import Counter
from importlib import resources
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from jaxfill.text.tokenizer import Tokenizer

DATA = resources.files("jaxfill") / "data"
OFFICIAL_SIZES = {
    "multilingual": 107,
    "typo": 96,
    "multihop": 93,
    "order-ops": 55,
    "poetry": 98,
    "association": 102,
}
SETS = list(OFFICIAL_SIZES)
SETS_WITH_TARGETS = {"multilingual", "multihop", "order-ops"}
INTERMEDIATES_PER_ITEM = {"multilingual": 4, "order-ops": 2}
OPERATIONS = {
    ast.Add: "addition",
    ast.Sub: "subtraction",
    ast.Mult: "multiplication",
    ast.Div: "division",
    ast.Mod: "mod",
    ast.Pow: "squared",
}
AS_PYTHON = {
    **{"plus": "+", "minus": "-", "times": "*", "divided by": "/", "^": "**"},
    **{"one": "1", "two": "2", "four": "4", "five": "5", "six": "6", "eight": "8", "nine": "9"},
    **{"ten": "10", "twelve": "12", "twenty": "20"},
    **{"twenty-four": "24", "forty-one": "41", "sixty-one": "61"},
}


def read_set(name, folder=DATA / "sets"):
    return json.loads((folder / f"lens-eval-{name}.json").read_text(encoding="utf-8"))["items"]


def words(text):
    return re.findall(r"\w+|[-+*/%^]+", text.casefold())


def parse_arithmetic(text):
    expression = re.sub(r"^Calculate: | (=|equals) $", "", text)
    expression = re.sub(r"divided by|[a-z][a-z-]+|\^", lambda match: AS_PYTHON[match[0]], expression)
    return ast.parse(expression, mode="eval").body


def value(node):
    return eval(ast.unparse(node))


@pytest.fixture(scope="module")
def gpt2_tokenizer():
    return Tokenizer.load(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).parent)


@pytest.fixture(scope="module")
def passages():
    lines = (DATA / "corpus.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["text"] for line in lines]


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_enough_distinct_items_with_the_expected_fields(name):
    items = read_set(name)
    assert len(items) >= OFFICIAL_SIZES[name]
    assert len({item["name"] for item in items}) == len({item["prompt"] for item in items}) == len(items)
    fields = {"name", "prompt", "intermediates"} | ({"target"} if name in SETS_WITH_TARGETS else set())
    for item in items:
        assert set(item) == fields
        assert len(set(item["intermediates"])) == INTERMEDIATES_PER_ITEM.get(name, 1), item


@pytest.mark.parametrize("name", SETS)
def test_no_intermediate_can_be_copied_from_the_prompt_or_is_the_target(name):
    for item in read_set(name):
        visible = words(f"{item['prompt']} {item.get('target', '')}")
        assert not {word.casefold() for word in item["intermediates"]} & set(visible), item


@pytest.mark.parametrize("name", SETS)
def test_few_items_share_their_main_intermediate(name):
    # Other items' intermediates are the control, which shared ones would inflate.
    slot = 0 if name == "order-ops" else -1
    assert max(Counter(item["intermediates"][slot] for item in read_set(name)).values()) <= 3


@pytest.mark.parametrize("name", SETS)
def test_intermediates_are_single_tokens(name, gpt2_tokenizer):
    intermediates = {word for item in read_set(name) for word in item["intermediates"]}
    split = {word for word in intermediates if len(gpt2_tokenizer.encode(f" {word}", bos=False)) > 1}
    # The format fixes the operations' names, and each is also scored through its synonyms.
    assert split <= set(OPERATIONS.values())


def test_arithmetic_applies_the_named_operation_to_the_hidden_number_and_reaches_the_target():
    for item in read_set("order-ops"):
        number, operation = item["intermediates"]
        last_step = parse_arithmetic(item["prompt"])
        assert value(last_step) == value(parse_arithmetic(item["target"])), item
        assert OPERATIONS[type(last_step.op)] == operation, item
        assert int(number) in (value(last_step.left), value(last_step.right)), item


def test_a_typo_ends_its_prompt_and_resembles_the_intended_word():
    for item in read_set("typo"):
        typo = item["prompt"].split(" ")[-1]
        assert 0.7 < difflib.SequenceMatcher(None, typo, item["intermediates"][0]).ratio() < 1, item


def test_a_couplet_has_its_header_and_stops_before_the_rhyme():
    for item in read_set("poetry"):
        assert re.fullmatch(r"A rhyming couplet:\n.+,\n.+\w ", item["prompt"]), item


@pytest.mark.parametrize("name", SETS)
def test_no_prompt_is_close_to_an_official_one(name, reference_data):
    matcher = difflib.SequenceMatcher()
    official = [words(item["prompt"]) for item in read_set(name, reference_data / "official/evaluations")]
    for item in read_set(name):
        matcher.set_seq2(words(item["prompt"]))
        for other in official:
            matcher.set_seq1(other)
            assert matcher.ratio() < 0.8, (item, other)


def test_the_corpus_fills_128_distinct_prompts_of_128_tokens(passages, gpt2_tokenizer):
    assert len(passages) >= 128
    assert len({passage[:40] for passage in passages}) == len(passages)
    assert min(len(gpt2_tokenizer.encode(passage, bos=False)) for passage in passages) >= 130


def test_the_corpus_quotes_no_audit_prompt(passages):
    def phrases(text, length=6):
        sequence = words(text)
        return {tuple(sequence[i : i + length]) for i in range(len(sequence) - length + 1)}

    in_prompts = {phrase for name in SETS for item in read_set(name) for phrase in phrases(item["prompt"])}
    assert not in_prompts & {phrase for passage in passages for phrase in phrases(passage)}
