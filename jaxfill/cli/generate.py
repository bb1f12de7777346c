"""Continues a prompt. With an edit, shows the clean, edited and amplitude-matched control continuations."""

import json
from typing import Any

from absl import flags

from jaxfill import app
from jaxfill.cli.prompt_flags import define_prompt, prompt_text
from jaxfill.errors import JaxfillError

_EDITS = ("swap", "transfer", "steer", "ablate")


def define(values: app.Flags) -> None:
    app.define_model(values)
    app.define_lens(values)
    define_prompt(values)
    flags.DEFINE_string(
        "swap", None, "A:B exchanges two words' coordinates, clamped across the layers.", values
    )
    flags.DEFINE_string(
        "transfer", None, "A:B moves A's coordinate onto B, as the article's swaps do.", values
    )
    flags.DEFINE_string(
        "steer", None, "WORD:STRENGTH adds a word, in units of the mean residual norm.", values
    )
    flags.DEFINE_multi_string("ablate", None, "A word whose direction to remove.", values)
    flags.mark_flags_as_mutual_exclusive(list(_EDITS), flag_values=values)
    flags.DEFINE_float("strength", 1.0, "Multiplies the edit.", flag_values=values)
    app.define_indices("layers", "Layers to edit. By default, the workspace band.", values)
    app.define_indices("positions", "Prompt positions to edit. By default, all.", values)
    flags.DEFINE_integer("max_tokens", 16, "Tokens to generate.", 1, None, values)
    flags.DEFINE_float("temperature", 0.0, "0, the default, is greedy.", 0, None, values)
    flags.DEFINE_integer("seed", 0, "For sampling, and for the control's directions.", 0, None, values)
    flags.DEFINE_bool("json", False, "Print JSON.", values)


def main(values: app.Flags) -> None:
    edit = _edit(values)

    from jaxfill.lens.intervention import compare
    from jaxfill.lens.reading_text import describe_word
    from jaxfill.text.terminal import show, table

    model, lens = app.load_model_and_lens(values)
    prompt = prompt_text(values, model)
    sampling = app.options(values, "max_tokens", "temperature", "seed")
    if not edit:
        (text,) = model.generate(prompt, **sampling).texts
        return print(json.dumps({"clean": text})) if values.json else show(text)

    result = compare(
        model, prompt, lens, layers=values.layers, positions=values.positions, **edit, **sampling
    )
    if values.json:
        return print(json.dumps(vars(result), default=vars))
    return show(
        f"{model.name}, edited along the {result.lens}",
        *(describe_word(word, model.tokenizer) for word in result.words),
        f"Layers: {','.join(map(str, result.layers))}",
        f"The edit averages {result.relative_size:.1%} of the residual's norm, and so does the control.\n",
        table(["clean", "edited", "matched control"], [[result.clean, result.edited, result.control]]),
    )


def _edit(values: app.Flags) -> dict[str, Any]:
    if values.ablate:
        return {"ablate": values.ablate, "strength": values.strength}
    for kind in ("swap", "transfer"):
        if (text := values[kind].value) is not None:
            if len(pair := text.split(":")) != 2:
                raise JaxfillError(f"--{kind} takes two words, as in France:Japan, not {text!r}.")
            return {kind: pair, "strength": values.strength}
    if values.steer is not None:
        word, _, strength = values.steer.rpartition(":")
        try:
            return {"steer": [word], "strength": float(strength) * values.strength}
        except ValueError:
            raise JaxfillError(
                f"--steer takes a word and a strength, as in ocean:0.1, not {values.steer!r}."
            ) from None
    if unused := [name for name in ("lens", "layers", "positions", "strength") if values[name].present]:
        raise JaxfillError(f"--{unused[0]} needs an edit: one of --{', --'.join(_EDITS)}.")
    return {}
