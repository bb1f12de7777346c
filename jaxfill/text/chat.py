"""Renders a checkpoint's own chat template, as transformers does. Templates are untrusted code."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from jaxfill.errors import JaxfillError
from jaxfill.text.display import visible

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]

# Appended to a final message, to find where it ends. The space shows whether the template trims.
_END_MARK = "JAXFILL_END_OF_MESSAGE "


class ChatText(str):
    """A rendered chat. Its template has written any BOS that it needs, so encoding adds none.

    Adding text on the right, such as the start of an answer, or trimming it there keeps the type.
    """

    def __add__(self, more: str) -> "ChatText":
        return ChatText(super().__add__(more))

    def rstrip(self, chars: str | None = None, /) -> "ChatText":
        return ChatText(super().rstrip(chars))


def render_chat(
    template: str,
    messages: str | Sequence[Message],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    variables: Mapping[str, Any],
) -> ChatText:
    """Renders `messages`; a string is one user turn. Continuing leaves out the generation prompt."""
    turns = _checked_turns(messages)
    if not continue_final_message:
        return ChatText(_render(template, turns, add_generation_prompt, variables))

    final = turns[-1]
    if not isinstance(final.get("content"), str):
        raise JaxfillError("To continue the final message, its 'content' must be text.")
    marked = {**final, "content": final["content"] + _END_MARK}
    text = _render(template, [*turns[:-1], marked], False, variables)
    start, mark, rest = text.rpartition(_END_MARK.strip())
    if not mark or final["content"].strip() not in text:
        raise JaxfillError(
            "This model's chat template rewrites the final message, so it cannot be continued."
        )
    return ChatText(start if rest.startswith(" ") else start.rstrip())


def _checked_turns(messages: str | Sequence[Message]) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping) or not messages:
        raise JaxfillError(
            "A chat is a string or a non-empty list of {'role': ..., 'content': ...} messages."
        )
    for number, message in enumerate(messages, start=1):
        # Jinja renders a missing field as nothing, so a misspelt key would silently empty the turn.
        if not (
            isinstance(message, Mapping) and "role" in message and {"content", "tool_calls"} & {*message}
        ):
            raise JaxfillError(f"Chat message {number} needs a 'role' and a 'content'.")
    return list(messages)


def _render(
    template: str, turns: list[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
) -> str:
    try:
        return _compile(template).render(
            {"tools": None, "documents": None, **variables},
            messages=turns,
            add_generation_prompt=add_generation_prompt,
        )
    except Exception as error:  # A template's expressions can raise anything.
        raise JaxfillError(f"The model's chat template failed: {visible(str(error))}") from error


@functools.cache
def _compile(template: str) -> "jinja2.Template":
    import jinja2.ext
    import jinja2.sandbox

    class GenerationBlocks(jinja2.ext.Extension):
        """`{% generation %}` marks text to train on. It does not change what is rendered."""

        tags = {"generation"}

        def parse(self, parser: "jinja2.parser.Parser") -> "jinja2.nodes.Node":
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlocks, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment.from_string(template)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes `<` and non-ASCII, which the model never saw."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
