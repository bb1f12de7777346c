"""Real tokenizers, and small ones built the way Gemma's, Llama's, Qwen's and Kimi's are."""

import base64
import functools
import json

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from jaxfill import hub
from jaxfill.text.tokenizer import Tokenizer as OurTokenizer

REAL = {
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m-deduped",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TRAINING_TEXT = [
    "The capital of France is Paris, and the capital of Italy is Rome.\n\nuser model assistant"
] * 3
KIMI_WORDS = ["get", "HTTPResponse", " don't", "123", "45", " abc", "中文", "def", " Paris", "aaaa"]
# Tokens across the boundaries of Kimi's pattern. Another pattern would let them form.
KIMI_TRAPS = ["getHTTPResponse", "12345", " 123", " abc中文def", "中文def", " abc中文"]
KIMI_SPECIALS = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|im_end|>",
    3: "<|im_user|>",
    4: "<|im_assistant|>",
    17: "<|im_middle|>",
}

TRIMMING_TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if message.role == 'system' %}{{ raise_exception('No system turn here') }}{% endif %}
<turn>{{ message.role }}
{{ message['content'] | trim }}<end>
{% endfor %}
{% if add_generation_prompt %}<turn>model
{% endif %}
"""
THINKING_TEMPLATE = """{%- set seen = namespace(turns=0) %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'note' %}{% continue %}{% endif %}
    {%- set seen.turns = seen.turns + 1 %}
    {{- '<turn>' + message.role + '\\n' }}
    {%- generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant ' ~ seen.turns }}
    {%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def save(folder, tokenizer, *, adds_bos, config, **settings):
    tokenizer.add_special_tokens(
        [AddedToken(t, normalized=False) for t in ("<bos>", "<eos>", "<turn>", "<end>")]
    )
    bos_id, end_id = tokenizer.token_to_id("<bos>"), tokenizer.token_to_id("<end>")
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<bos> $A", special_tokens=[("<bos>", bos_id)]
        )
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8, pad_id=end_id, pad_token="<end>")
    tokenizer.save(str(folder / "tokenizer.json"))
    write(
        folder,
        tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"} | settings,
        config=config | {"bos_token_id": bos_id},
        generation_config={"eos_token_id": [end_id]},
    )


def byte_fallback_bpe():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TRAINING_TEXT, trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    return Tokenizer(models.BPE(vocab, list(map(tuple, model["merges"])), byte_fallback=True))


def byte_level_bpe(digits):
    tokenizer = Tokenizer(models.BPE())
    pattern = rf"[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(TRAINING_TEXT, trainer)
    return tokenizer


def build_gemma(folder):
    tokenizer = byte_fallback_bpe()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    config = {"model_type": "gemma2"}
    save(folder, tokenizer, adds_bos=True, config=config, bos_token="<bos>", chat_template=TRIMMING_TEMPLATE)


def build_llama2(folder):
    """Puts a space before every text, and its decoder drops it again."""
    tokenizer = byte_fallback_bpe()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    bos = {"__type": "AddedToken", "content": "<bos>"}
    save(folder, tokenizer, adds_bos=True, config={"model_type": "llama"}, bos_token=bos)


def build_llama3(folder):
    templates = [
        {"name": "tool_use", "template": "tools"},
        {"name": "default", "template": TRIMMING_TEMPLATE},
    ]
    tokenizer, config = byte_level_bpe(r"\p{N}{1,3}"), {"model_type": "llama"}
    save(folder, tokenizer, adds_bos=True, config=config, bos_token="<bos>", chat_template=templates)


def build_qwen(folder):
    tokenizer = byte_level_bpe(r"\p{N}")
    tokenizer.normalizer = normalizers.NFC()
    only_in_config = {tokenizer.get_vocab_size() + 4: {"content": "<think>", "special": False}}
    settings = {"bos_token": None, "added_tokens_decoder": only_in_config}
    save(folder, tokenizer, adds_bos=False, config={"model_type": "qwen3"}, **settings)
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)


def build_kimi(folder):
    words = [word.encode() for word in ["aa", *KIMI_WORDS, *KIMI_TRAPS]]
    tokens = [bytes([byte]) for byte in range(256)] + words
    rows = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(rows))
    settings = {
        "added_tokens_decoder": {len(tokens) + i: {"content": name} for i, name in KIMI_SPECIALS.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "<|im_user|>{{ messages[0].content }}<|im_end|><|im_assistant|>",
    }
    write(
        folder, tokenizer_config=settings, config={"model_type": "deepseek_v3", "bos_token_id": len(tokens)}
    )


BUILDERS = {
    "gemma": build_gemma,
    "llama2": build_llama2,
    "llama3": build_llama3,
    "qwen": build_qwen,
    "kimi": build_kimi,
}


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        if family in REAL:
            return hub.model_folder(REAL[family], weights=False)
        folder = tmp_path_factory.mktemp(family)
        BUILDERS[family](folder)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def tokenizer_of(folder_of):
    return functools.cache(lambda family: OurTokenizer.load(folder_of(family)))


@pytest.fixture(scope="session")
def oracle_of(folder_of):
    transformers = pytest.importorskip("transformers")
    return functools.cache(lambda family: transformers.AutoTokenizer.from_pretrained(folder_of(family)))
