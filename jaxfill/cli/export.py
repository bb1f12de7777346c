"""Writes a lens in the published .pt format, which other lens tools read."""

from absl import flags

from jaxfill import app, files, processes
from jaxfill.text.display import visible


def define(values: app.Flags) -> None:
    flags.DEFINE_string("lens", None, "The lens file to read.", values, required=True)
    flags.DEFINE_string("out", None, "The .pt file to write.", values, required=True)
    flags.register_validator(
        "out", lambda out: out is None or out.lower().endswith(".pt"), "must end in .pt", values
    )
    flags.DEFINE_bool("overwrite", False, "Replace a file that is at --out.", values)


def main(values: app.Flags) -> None:
    from jaxfill.lens.lens import Lens

    def write() -> None:
        with files.exclusive(values.out, "job"):
            files.refuse_existing(values.out, values.overwrite)
            Lens.load(values.lens).save(values.out)

    processes.by_writer(write)
    print(f"Wrote {visible(values.out)}")
