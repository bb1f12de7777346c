"""A checkpoint's tokenizer, with one rule for BOS and nothing cut off."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike, read_json
from jaxfill.text.chat import ChatText, Message, render_chat
from jaxfill.text.display import token_label
from jaxfill.text.kimi import KimiVocabulary
from jaxfill.text.lines import MAX_TEXT_CHARS, first_invalid
from jaxfill.text.vocabulary import AddedTokens, JsonVocabulary, Span, Vocabulary

# What `Tokenizer.load` reads, where present. It also reads config.json, which belongs to the model.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)


class Tokenizer:
    """Turns text into token ids and back.

    Attributes:
        bos_id: The id put before raw text, or None. A tokenizer that defines a BOS gets it even where
            transformers leaves it out (GPT-2, Pythia, SmolLM2), as in the published lenses: the first
            position is an attention sink, and a word there would be read badly. Qwen and Kimi have none.
        eos_ids: Every id that ends a text or a turn.
        vocab_size: One more than the largest id. A model's embedding may be padded beyond it.
        chat_template: The template's source, or None for a base model.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        bos_id: int | None,
        eos_ids: tuple[int, ...],
        chat_template: str | None,
        special_tokens: Mapping[str, str],
    ) -> None:
        self.bos_id = bos_id
        self.eos_ids = eos_ids
        self.vocab_size = vocabulary.size
        self.chat_template = chat_template
        self._vocabulary = vocabulary
        self._special_tokens = special_tokens

    @classmethod
    def load(cls, folder: PathLike) -> "Tokenizer":
        """Reads the tokenizer of a Hugging Face folder or a converted checkpoint."""
        folder = Path(folder)
        settings = _read_settings(folder / "tokenizer_config.json")
        config = _read_settings(folder / "config.json")
        model_configs = [config, config.get("text_config") or {}]
        generation = _read_settings(folder / "generation_config.json")
        named = _read_settings(folder / "special_tokens_map.json") | settings
        special_tokens = _special_tokens(named)
        vocabulary = _read_vocabulary(folder, settings)

        bos_id = _bos_id(vocabulary, named, model_configs)
        eos_ids = [vocabulary.find(special_tokens["eos_token"])] if "eos_token" in special_tokens else []
        for source in (*model_configs, generation):
            listed = source.get("eos_token_id")
            eos_ids += listed if isinstance(listed, list) else [listed]
        if isinstance(vocabulary, KimiVocabulary):
            eos_ids.append(vocabulary.find("<|im_end|>"))  # Ends a turn, but some configs omit it.
        return cls(
            vocabulary,
            bos_id=bos_id,
            eos_ids=tuple(dict.fromkeys(i for i in eos_ids if isinstance(i, int))),
            chat_template=_read_chat_template(folder, settings),
            special_tokens=special_tokens,
        )

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """Returns the ids of all of `text`, after a BOS unless it starts with one or is a rendered chat."""
        return self.encode_with_offsets(text, bos=bos)[0]

    def encode_with_offsets(self, text: str, *, bos: bool = True) -> tuple[list[int], list[Span]]:
        """Returns `encode`'s ids and each one's character span, blanks included. An added BOS has (0, 0)."""
        _check_text(text)
        ids, spans = self._vocabulary.split(text)
        if bos and self.bos_id is not None and not isinstance(text, ChatText) and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids], [(0, 0), *spans]
        return ids, spans

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """Returns the text of `ids`, with special tokens and any leading space. Unused ids give nothing."""
        return b"".join(map(self.token_bytes, ids)).decode("utf-8", errors="replace")

    def token_bytes(self, token_id: SupportsIndex) -> bytes:
        """Returns one token's bytes, which may be part of a character, or none for an unused id."""
        index = int(token_id)
        return self._vocabulary.token_bytes(index) or b"" if 0 <= index < self.vocab_size else b""

    def show(self, token_id: SupportsIndex) -> str:
        r"""Returns a label that is never blank and is safe to print, such as `·Paris`, `\n` or `\xe4`."""
        return token_label(self.token_bytes(token_id)) or f"<id {int(token_id)}>"

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **template_args: Any,
    ) -> ChatText:
        """Renders a conversation with the checkpoint's template.

        Args:
            messages: One user message, or a list of `{"role": ..., "content": ...}`.
            add_generation_prompt: End with the opening of the assistant's turn.
            continue_final_message: End inside the last message instead, for the model to go on with it.
            template_args: Variables for the template, such as Qwen3's `enable_thinking=False`.
        """
        if self.chat_template is None:
            raise JaxfillError("This model has no chat template. Give it raw text, or use its chat version.")
        return render_chat(
            self.chat_template,
            messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables={**self._special_tokens, **template_args},
        )


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise JaxfillError(f"Expected text, but got {type(text).__name__}.")
    if len(text) > MAX_TEXT_CHARS:  # Tokenizing takes over a hundred bytes a character.
        raise JaxfillError(f"The text is over the limit of {MAX_TEXT_CHARS:,} characters.")
    if (index := first_invalid(text)) is not None:
        raise JaxfillError(f"The text is not valid Unicode at character {index + 1}.")


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path) if path.exists() else {}
    if not isinstance(settings, dict):
        raise JaxfillError(f"{path} should hold a JSON object.")
    return settings


def _read_vocabulary(folder: Path, settings: Mapping[str, Any]) -> Vocabulary:
    json_file, tiktoken_file = folder / "tokenizer.json", folder / "tiktoken.model"
    # Where Kimi has both, the JSON is a third party's conversion, which may split text differently.
    if tiktoken_file.exists():
        return KimiVocabulary(tiktoken_file, _added_tokens(settings, folder))
    if json_file.exists():
        return JsonVocabulary(json_file, _added_tokens(settings, folder))
    raise JaxfillError(
        f"{folder} has no tokenizer.json or tiktoken.model. Copy the tokenizer's files there; "
        "transformers' `AutoTokenizer.from_pretrained(...).save_pretrained(...)` writes them."
    )


def _added_tokens(settings: Mapping[str, Any], folder: Path) -> AddedTokens:
    listed = settings.get("added_tokens_decoder") or {}
    if not isinstance(listed, dict) or not all(key.isdecimal() and _content(t) for key, t in listed.items()):
        raise JaxfillError(f"'added_tokens_decoder' in {folder / 'tokenizer_config.json'} is malformed.")
    return {int(key): t if isinstance(t, dict) else {"content": t} for key, t in listed.items()}


def _content(token: Any) -> str | None:
    """A special token is stored as its text, or as an object with the text under "content"."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _special_tokens(named: Mapping[str, Any]) -> dict[str, str]:
    return {key: text for key, token in named.items() if key.endswith("_token") and (text := _content(token))}


def _bos_id(
    vocabulary: Vocabulary, named: Mapping[str, Any], model_configs: Sequence[Mapping[str, Any]]
) -> int | None:
    family = str(model_configs[0].get("model_type"))
    if isinstance(vocabulary, KimiVocabulary) or family.startswith("kimi"):
        return None  # Kimi names a BOS but never uses it.
    if "bos_token" in named:
        name = _content(named["bos_token"])
        return vocabulary.find(name) if name else None
    if family.startswith("qwen"):
        return None  # Qwen's config.json calls its padding token BOS.
    # GPT-2 names its special tokens only in the model's config.
    listed = (config.get("bos_token_id") for config in model_configs)
    return next((i for i in listed if isinstance(i, int) and 0 <= i < vocabulary.size), None)


def _read_chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise JaxfillError(f"Cannot read {path}: {error}.") from error
    stored = settings.get("chat_template") or _read_settings(folder / "chat_template.json").get(
        "chat_template"
    )
    if isinstance(stored, list):
        return next((entry.get("template") for entry in stored if entry.get("name") == "default"), None)
    return stored
