import functools

import pytest

from jaxfill import hub
from jaxfill.experiments import tokens
from jaxfill.experiments.audit.probes import prepare
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED
from jaxfill.experiments.sets import load_sets
from jaxfill.text.tokenizer import Tokenizer

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@functools.cache
def load(name):
    try:
        return Tokenizer.load(hub.model_folder(name, weights=False))
    except hub.HubUnreachableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("name", "prompt", "target", "read", "following"),
    [
        (SMOL, "2 + 3 * 4 = ", "14", "2 + 3 * 4 = ", "1"),
        (GPT2, "2 + 3 * 4 = ", "14", "2 + 3 * 4 =", " 14"),
        (SMOL, "2 + 3 * 4 =", "14", "2 + 3 * 4 = ", "1"),
        (SMOL, "2 + 3 * 4 =", " 14", "2 + 3 * 4 = ", "1"),
        (SMOL, "It is ", "red", "It is", " red"),
        (SMOL, "It is", "red", "It is", " red"),
        (GPT2, 'It is "', "red", 'It is "', "red"),
        (GPT2, 'Not "blue"', "but", 'Not "blue"', " but"),
        (GPT2, "La saison est l'", "ete", "La saison est l'", "ete"),
        (GPT2, "The word is l'", "red", "The word is l'", "red"),  # Together they give the token 're.
        (GPT2, "Answer:\n", "red", "Answer:\n", "red"),
        (GPT2, "これは", "の", "これは", "の"),
        (SMOL, "It is ", None, "It is", ""),
        (SMOL, "It is\n", None, "It is\n", ""),
    ],
)
def test_the_controlled_read_is_just_before_the_target(name, prompt, target, read, following):
    tokenizer = load(name)
    ids, opening = tokens.before_target(tokenizer, prompt, target, CONTROLLED)
    assert (ids[0], tokenizer.decode(ids[1:])) == (tokenizer.bos_id, read)
    assert tokenizer.decode(opening) == following
    assert (
        tokenizer.decode(tokens.before_target(tokenizer, prompt, target, PUBLISHED)[0][1:]) == prompt.rstrip()
    )


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_no_official_or_built_in_prompt_is_cut_short_or_shows_its_target(name, reference_data):
    tokenizer = load(name)
    for source in ("builtin", reference_data / "official/evaluations"):
        for family, items in load_sets(source).families.items():
            for item, probe in zip(items, prepare(tokenizer, family, items, CONTROLLED), strict=True):
                read = tokenizer.decode(probe.ids[1:])
                if family == "poetry":
                    assert read == item.prompt.rpartition("\n")[0] + "\n"
                else:
                    assert read in (item.prompt, item.prompt.rstrip())
                assert all(tokenizer.decode([t]).strip() for word in probe.words for t in word.said_as)


@pytest.mark.parametrize("protocol", [CONTROLLED, PUBLISHED])
def test_poetry_is_read_at_the_token_that_holds_the_last_newline(protocol):
    prompt = "Título:\nOne line,\n  and the "
    for name, last in ((GPT2, "\n"), (SMOL, "\n ")):
        ids = tokens.through_last_newline(load(name), prompt, protocol)
        assert load(name).decode(ids[1:]) == f"Título:\nOne line,{last}"


def test_a_number_is_never_read_as_a_blank_unless_the_protocol_is_the_published_one():
    def forms(word, protocol, **options):
        names = tokens.spellings(word, protocol, **options)
        return {load(SMOL).decode([token]) for token in tokens.word_tokens(load(SMOL), names, protocol)}

    assert forms("7", PUBLISHED) == forms("52", PUBLISHED) == {" "}
    assert forms("7", PUBLISHED, arithmetic=True) == {" seven"}
    assert {"7", " seven", " Seven"} <= forms("7", CONTROLLED) == forms("seven", CONTROLLED)
    assert forms("52", CONTROLLED) == set()
    assert " /" in forms("division", CONTROLLED, arithmetic=True) - forms("division", CONTROLLED)


def test_the_mouth_can_say_a_word_in_capitals_or_in_pieces():
    openings = {load(GPT2).decode([token]) for token in tokens.opening_tokens(load(GPT2), ["Portuguese"])}
    assert {" Portuguese", "Port"} <= openings and not {"P", " P"} & openings
    assert " RED" in {load(GPT2).decode([token]) for token in tokens.opening_tokens(load(GPT2), ["red"])}
