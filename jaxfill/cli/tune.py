"""Trains a tuned lens: for each layer, an affine map whose readout predicts the model's own output.

Run the same command again to resume after a kill.
"""

from absl import flags

from jaxfill import app, files


def define(values: app.Flags) -> None:
    app.define_model(values)
    flags.DEFINE_string(
        "out", None, "The lens file to write, such as tuned.safetensors.", values, required=True
    )
    flags.DEFINE_string(
        "corpus", "builtin", "builtin, wikitext, or a text, JSON, JSONL, CSV, TSV or Parquet file.", values
    )
    flags.DEFINE_string("column", None, "The corpus's text column, if its name is unusual.", values)
    about = "How many prompts to use, of which a tenth is held out. By default, all."
    flags.DEFINE_integer("prompts", None, about, 2, None, values)
    flags.DEFINE_integer("max_tokens", None, "Tokens kept of each prompt. By default, 128.", 2, None, values)
    app.define_indices("layers", "By default, all before the last.", values)
    flags.DEFINE_integer("epochs", 1, "Passes over the text.", 1, None, values)
    flags.DEFINE_float(
        "learning_rate", 0.1, "Adam's highest, in units of the residual's size.", 0, None, values
    )
    flags.DEFINE_integer("seed", 0, "For the held-out split and the order of tokens.", 0, None, values)
    flags.DEFINE_bool("overwrite", False, "Replace another file that is at --out.", values)


def main(values: app.Flags) -> None:
    from jaxfill.lens.tuned import tune
    from jaxfill.text.corpus import load_corpus
    from jaxfill.text.terminal import show, table

    files.path(
        values.out
    ).exists()  # Reports a bad URL or missing credentials before a large model has loaded.
    limit = values.prompts if values.corpus == "wikitext" else None
    texts = load_corpus(values.corpus, limit=limit, column=values.column)
    passed_on = ("prompts", "max_tokens", "layers", "epochs", "learning_rate", "seed", "out", "overwrite")
    lens = tune(app.load_model(values), texts, corpus_name=values.corpus, **app.options(values, *passed_on))
    tuning = lens.provenance.tuning
    assert tuning is not None
    rows = ([str(n), f"{tuning.logit_lens_kl[n]:.3f}", f"{tuning.held_out_kl[n]:.3f}"] for n in lens.layers)
    show(
        f"{values.out}: {lens.label}.",
        f"KL from the model's output on {len(tuning.held_out_hashes)} held-out prompts, in nats:",
        table(["layer", "logit lens", "tuned lens"], rows),
    )
