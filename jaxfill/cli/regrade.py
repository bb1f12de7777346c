"""Grades and summarises finished runs again, in place, from their records and without the model.

DIR is one run's folder, the --out of `jaxfill run`, or that of `jaxfill study`.
"""

from absl import flags

from jaxfill import app, files
from jaxfill.experiments.protocol import PROTOCOLS
from jaxfill.experiments.regrading import regrade
from jaxfill.experiments.results import renderables
from jaxfill.experiments.run_flags import define_judge
from jaxfill.text.terminal import show

ARGUMENTS = "DIR [DIR...]"


def define(values: app.Flags) -> None:
    about = "Take this protocol's string rules and intervals. By default, each run keeps its own."
    flags.DEFINE_enum("grading", None, list(PROTOCOLS), about, values)
    define_judge(values)


def main(values: app.Flags, folders: list[str]) -> None:
    from jaxfill.report.page import REPORT

    for folder in folders:
        for path, result in regrade(folder, **app.options(values, "grading", "judge")).items():
            show(*renderables(result.experiment, result.summary), f"Wrote {path}.", "")
        if (files.path(folder) / REPORT).exists():  # It may cover other folders too, so it is not rebuilt.
            show(f"The report in {folder} still has the old grades. Run `jaxfill report` again.")
