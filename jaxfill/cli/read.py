"""Shows the top tokens and tracked words at each layer and position, marked shadow or covert."""

import json

from absl import flags

from jaxfill import app, files, processes
from jaxfill.cli.prompt_flags import define_prompt, prompt_text


def define(values: app.Flags) -> None:
    app.define_model(values)
    app.define_lens(values)
    define_prompt(values)
    flags.DEFINE_multi_string("track", [], "A word whose rank to follow.", values)
    app.define_indices("layers", "Layers to read. By default, all that the lens has.", values)
    app.define_indices("positions", "Positions to read and show in full.", values)
    flags.DEFINE_integer("top_k", 10, "Tokens kept at each layer and position.", 1, None, values)
    flags.DEFINE_string("html", None, "Also write an explorer of the reading to this page.", values)
    flags.DEFINE_bool("json", False, "Print the whole reading as JSON.", values)


def main(values: app.Flags) -> None:
    from jaxfill.lens.reading import read
    from jaxfill.lens.reading_text import MOST_SHOWN, reading_tables
    from jaxfill.text.terminal import console, show

    page = values.html and files.path(values.html)
    model, lens = app.load_model_and_lens(values)
    options = app.options(values, "track", "layers", "positions", "top_k")
    if not (values.positions or values.json or values.html):
        options["positions"] = slice(-MOST_SHOWN, None)  # Earlier ones would be read and never shown.
    prompt = prompt_text(values, model)
    reading = read(model, prompt, lens, **options)
    if page:
        from jaxfill.lens.explorer import Explorer

        logit = [read(model, prompt, None, **options | {"layers": reading.layers})] if lens else []
        processes.by_writer(lambda: Explorer(reading, *logit).save(page))
    if values.json:
        print(json.dumps(reading.to_json()))
    else:
        show(*reading_tables(reading, console().width, values.positions and reading.positions))
