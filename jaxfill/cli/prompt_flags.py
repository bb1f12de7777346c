"""The prompt of `read` and `generate`."""

from typing import TYPE_CHECKING

from absl import flags

from jaxfill import app

if TYPE_CHECKING:
    from jaxfill.models.model import Model


def define_prompt(values: app.Flags) -> None:
    flags.DEFINE_string("prompt", None, "The text, taken as it is.", values, required=True)
    flags.register_validator("prompt", lambda prompt: prompt != "", "is empty", values)
    flags.DEFINE_bool("chat", False, "Send the prompt as a user's turn in the model's chat template.", values)


def prompt_text(values: app.Flags, model: "Model") -> str:
    return model.tokenizer.chat(values.prompt) if values.chat else values.prompt
