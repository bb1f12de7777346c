import pytest

from jaxfill.errors import JaxfillError
from jaxfill.text.chat import render_chat

CONVERSATION = [
    {"role": "user", "content": "The capital of France? {{ 1 + 1 }}"},
    {"role": "assistant", "content": " Paris <é> "},
    {"role": "user", "content": "And Italy?"},
    {"role": "assistant", "content": "It is "},
]
TOOLS = [{"z": "<é>", "a": 1}]


@pytest.mark.parametrize("family", ["smollm2", "gemma", "llama3", "qwen"])
@pytest.mark.parametrize(
    "turns, options",
    [
        (1, {"add_generation_prompt": True}),
        (3, {"add_generation_prompt": True, "enable_thinking": False}),
        (4, {"add_generation_prompt": False}),
        (4, {"add_generation_prompt": False, "continue_final_message": True}),
    ],
)
def test_text_and_ids_equal_transformers(family, turns, options, tokenizer_of, oracle_of):
    ours, oracle, messages = tokenizer_of(family), oracle_of(family), CONVERSATION[:turns]
    text = ours.chat(messages, **options)
    assert text == oracle.apply_chat_template(messages, tokenize=False, **options)
    assert ours.encode(text) == oracle.apply_chat_template(messages, return_dict=False, **options)


def test_tools_are_written_as_transformers_writes_them(tokenizer_of, oracle_of):
    options = {"tools": TOOLS, "add_generation_prompt": True}
    expected = oracle_of("qwen").apply_chat_template(CONVERSATION, tokenize=False, **options)
    assert tokenizer_of("qwen").chat(CONVERSATION, **options) == expected


def test_a_string_is_one_user_turn_and_continuing_needs_no_other_option(tokenizer_of):
    tokenizer = tokenizer_of("gemma")
    assert tokenizer.chat("Hi") == "<bos><turn>user\nHi<end>\n<turn>model\n"
    assert tokenizer.chat(CONVERSATION, continue_final_message=True).endswith("<turn>assistant\nIt is")


def test_a_chat_gets_no_bos_that_its_template_did_not_write(tokenizer_of):
    tokenizer = tokenizer_of("gemma")
    text = tokenizer.chat("Hi", bos_token="") + "Rome"
    assert tokenizer.bos_id not in tokenizer.encode(text)
    assert tokenizer.bos_id in tokenizer.encode("".join(text))


@pytest.mark.parametrize(
    "family, messages, message",
    [
        ("gpt2", "Hi", "no chat template"),
        ("gemma", [], "non-empty list"),
        ("gemma", CONVERSATION[0], "non-empty list"),
        ("gemma", [CONVERSATION[0], {"role": "user", "text": "Hi"}], "message 2 needs"),
        ("gemma", [{"role": "system", "content": "Hi"}], "No system turn here"),
    ],
)
def test_a_bad_chat_is_explained(family, messages, message, tokenizer_of):
    with pytest.raises(JaxfillError, match=message):
        tokenizer_of(family).chat(messages)


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% if %}", "template failed"),
        ("{{ messages[0].content | upper }}", "cannot be continued"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_clearly(template, message):
    with pytest.raises(JaxfillError, match=message):
        render_chat(template, "Hi", add_generation_prompt=False, continue_final_message=True, variables={})
