"""Fits a quick lens on a small model, reads one prompt, runs three experiments and writes a report.

It takes a few minutes on a laptop, and running it again reuses the lens.
"""

from typing import Any

from absl import flags

from jaxfill import app, files, processes

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Most of a Jacobian's variance is shared by a prompt's positions, so many short prompts beat a few long ones.
_PROMPTS, _TOKENS = 12, 32
_PROMPT = (
    "Here is a question from the quiz night at our local library. "
    "The language spoken in the country of the Eiffel Tower is"
)
_TRACKED = "France"
_SHORT_RUNS: dict[str, dict[str, Any]] = {
    "audit": {},
    "capture": {"items": 12, "domains": "capitals"},
    "typo": {"items": 16, "doses": 0.125, "max_tokens": 4},
}


def define(values: app.Flags) -> None:
    app.define_model(values, default=_MODEL)
    flags.DEFINE_string("out", "jaxfill-demo", "The folder to write.", values)
    flags.DEFINE_bool("overwrite", False, "Replace another lens or run that is in --out.", values)


def main(values: app.Flags) -> None:
    from jaxfill.cli.fit import show_lens
    from jaxfill.experiments.results import renderables
    from jaxfill.experiments.running import run
    from jaxfill.lens.fit import fit
    from jaxfill.lens.reading import read
    from jaxfill.lens.reading_text import reading_tables
    from jaxfill.report.page import READINGS, report_folders
    from jaxfill.text.terminal import console, plain, show

    out = files.path(values.out)
    lens_path = out / "quick-lens.safetensors"
    show(plain(f"1. Fitting a quick lens on {values.model}: {_PROMPTS} prompts of {_TOKENS} tokens", "bold"))
    model = app.load_model(values)
    lens = fit(model, prompts=_PROMPTS, max_tokens=_TOKENS, out=lens_path, overwrite=values.overwrite)
    show_lens(lens, str(lens_path))

    show("", plain(f"2. Reading: {_PROMPT}", "bold"))
    reading = read(model, _PROMPT, lens, track=_TRACKED)
    show(*reading_tables(reading, console().width, reading.positions[-1:]))
    logit = read(model, _PROMPT, track=_TRACKED, layers=reading.layers)

    for step, (name, choices) in enumerate(_SHORT_RUNS.items(), 3):
        show("", plain(f"{step}. Running {name}", "bold"))
        result = run(name, model, lens, out=out, overwrite=values.overwrite, **choices)
        show(*renderables(result.experiment, result.summary))
    processes.by_writer(lambda: files.write_json(out / READINGS, [reading.to_json(), logit.to_json()]))
    show("", f"Wrote {report_folders([out])}. For numbers to publish, fit a full lens with `jaxfill fit`.")
