"""Joins lenses of one model, fitted on different prompts, into the lens of all those prompts."""

from absl import flags

from jaxfill import app, files, processes
from jaxfill.cli.fit import show_lens

ARGUMENTS = "LENS LENS..."


def define(values: app.Flags) -> None:
    flags.DEFINE_string("out", None, "The lens file to write.", values, required=True)
    flags.DEFINE_bool("overwrite", False, "Replace a file that is at --out.", values)


def main(values: app.Flags, paths: list[str]) -> None:
    from jaxfill.lens.lens import Lens
    from jaxfill.lens.merging import merge

    def write() -> None:
        with files.exclusive(values.out, "job"):
            files.refuse_existing(values.out, values.overwrite)
            merged = merge(map(Lens.load, paths))
            merged.save(values.out)
        show_lens(merged, values.out)

    processes.by_writer(write)
