"""Builds one offline page from finished runs, with its figures as PDF and PNG and its tables as CSV.

Each DIR is one experiment's folder, or the --out of `jaxfill run` or `jaxfill study`.
"""

from absl import flags

from jaxfill import app
from jaxfill.text.display import visible

ARGUMENTS = "DIR [DIR...]"


def define(values: app.Flags) -> None:
    flags.DEFINE_string(
        "html", None, "The page to write. By default, report.html in the first folder.", values
    )


def main(values: app.Flags, folders: list[str]) -> None:
    from jaxfill.report.page import report_folders

    print(f"Wrote {visible(str(report_folders(folders, values.html)))}")
