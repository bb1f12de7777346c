"""The prompt of `read` and `generate`."""

from typing import TYPE_CHECKING

from absl import flags

from jaxfill import app
from jaxfill.text.arguments import read_prompt

if TYPE_CHECKING:
    from jaxfill.models.model import Model


def define_prompt(values: app.Flags) -> None:
    flags.DEFINE_string("prompt", None, "The text, taken as it is.", values)
    flags.DEFINE_string(
        "prompt_file", None, "A UTF-8 file that holds the text, in place of --prompt.", values
    )
    flags.mark_flags_as_mutual_exclusive(["prompt", "prompt_file"], required=True, flag_values=values)
    flags.register_validator("prompt", lambda prompt: prompt != "", "is empty", values)
    flags.DEFINE_bool("chat", False, "Send the prompt as a user's turn in the model's chat template.", values)


def prompt_text(values: app.Flags, model: "Model") -> str:
    text = read_prompt(values.prompt_file) if values.prompt is None else values.prompt
    return model.tokenizer.chat(text) if values.chat else text
