"""Fits a Jacobian lens. Run the same command again to resume after a kill."""

from typing import TYPE_CHECKING

from absl import flags

from jaxfill import app, files
from jaxfill.lens.recipe import MAX_TOKENS, SKIP_FIRST, WIKITEXT_CONVERGENCE

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens

_LAYERS_PER_ROW = 12


def define(values: app.Flags) -> None:
    app.define_model(values)
    flags.DEFINE_string(
        "out", None, "The lens file or bucket URL to write, such as lens.safetensors.", values, required=True
    )
    flags.DEFINE_string(
        "corpus", "builtin", "builtin, wikitext, or a text, JSON, JSONL, CSV, TSV or Parquet file.", values
    )
    flags.DEFINE_string("column", None, "The corpus's text column, if its name is unusual.", values)
    flags.DEFINE_integer("prompts", None, "How many prompts to use. By default, all.", 1, None, values)
    flags.DEFINE_integer(
        "offset", 0, "Prompts to leave out first, to split a fit for `jaxfill merge`.", 0, None, values
    )
    flags.DEFINE_integer(
        "max_tokens", MAX_TOKENS, "Tokens kept of each prompt. Fewer give a quick lens.", 2, None, values
    )
    flags.DEFINE_integer("skip_first", SKIP_FIRST, "Leading positions to leave out.", 0, None, values)
    app.define_indices("layers", "Source layers. By default, all before the target.", values)
    flags.DEFINE_integer("target_layer", -1, "The layer whose output is differentiated.", flag_values=values)
    about = f"Stop when ten prompts move the mean by less than this. {WIKITEXT_CONVERGENCE} for wikitext; 0 is never."
    flags.DEFINE_float("converge", None, about, 0, None, values)
    flags.DEFINE_integer("min_prompts", 100, "Never stop on convergence before this many.", 1, None, values)
    flags.DEFINE_bool("overwrite", False, "Replace another fit that is at --out.", values)


def main(values: app.Flags) -> None:
    from jaxfill.lens.fit import fit
    from jaxfill.text.corpus import WIKITEXT_PASSAGES, is_wikitext, load_corpus, passages

    files.path(
        values.out
    ).exists()  # Reports a bad URL or missing credentials before a large model has loaded.
    wikitext = is_wikitext(values.corpus)
    prompts = values.prompts or (WIKITEXT_PASSAGES if wikitext else None)
    # Reading what is sure to be needed reports a bad corpus before the model has loaded.
    texts = load_corpus(values.corpus, limit=prompts and values.offset + prompts, column=values.column)
    passed_on = (
        "offset",
        "max_tokens",
        "skip_first",
        "layers",
        "target_layer",
        "min_prompts",
        "out",
        "overwrite",
    )
    lens = fit(
        app.load_model(values, to_fit=values.max_tokens >= MAX_TOKENS and values.layers is None),
        passages(values.corpus, values.column) if prompts else texts,
        prompts=prompts,
        converge=WIKITEXT_CONVERGENCE if wikitext and values.converge is None else values.converge or None,
        corpus_name=values.corpus,
        **app.options(values, *passed_on),
    )
    show_lens(lens, values.out)


def show_lens(lens: "Lens", path: str) -> None:
    from jaxfill.text.terminal import show, table

    made, errors = lens.provenance, list(lens.split_half_errors().items())
    show(f"{path}: {lens.label}{', converged' * made.converged}.")
    show(f"Self-check: J v is within {made.check_error:.1g} of an independent JVP.")
    for start in range(0, len(errors), _LAYERS_PER_ROW):
        layers, values = zip(*errors[start : start + _LAYERS_PER_ROW], strict=True)
        show(
            "",
            table(
                ["layer", *map(str, layers)], [["split-half error", *(f"{value:.1%}" for value in values)]]
            ),
        )
