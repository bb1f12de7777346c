"""Turns a Hugging Face model into a self-contained Orbax checkpoint that loads onto any mesh.

The same command resumes an unfinished conversion, and checks and repairs a finished one.
"""

from absl import flags

from jaxfill import app
from jaxfill.text.display import visible


def define(values: app.Flags) -> None:
    about = "A hub id, a Hugging Face folder or a converted checkpoint."
    flags.DEFINE_string("model", None, about, values, required=True)
    flags.DEFINE_string(
        "out", None, "The folder or bucket URL to write: a new or empty one.", values, required=True
    )
    about = "int4 packs the routed experts, or the projections of a model that has none."
    flags.DEFINE_enum("quantize", None, ["int4"], about, values)


def main(values: app.Flags) -> None:
    from jaxfill.checkpoints.convert import convert

    done = convert(values.model, values.out, quantize=values.quantize)
    folder, size = visible(str(done.folder)), f"{done.size / 1e6:,.1f} MB"
    print(f"Wrote and verified {folder} ({size})." if done.written else f"{folder} is complete ({size}).")
    if done.errors:
        worst = max(done.errors, key=done.errors.__getitem__)
        print(
            f"int4 changed {len(done.errors)} weights by a relative error of {done.error:.2%}, "
            f"and at most {done.errors[worst]:.2%} in {worst}."
        )
