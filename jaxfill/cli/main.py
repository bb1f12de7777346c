"""Finds the subcommand and hands over to it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import jaxfill
from jaxfill import app

COMMANDS = {
    "demo": "Fit a quick lens on a small model, read it and audit it.",
    "fit": "Fit a Jacobian lens.",
    "tune": "Train a tuned lens, to compare with.",
    "read": "Show what a model holds at each layer, and whether it is about to say it.",
    "generate": "Continue a prompt with and without an edit, beside a matched control.",
    "run": "Run an experiment.",
    "study": "Fit or reuse lenses, run every experiment on each model, and build the report.",
    "regrade": "Grade finished runs again, without the model.",
    "report": "Build one page from run folders.",
    "merge": "Join lenses fitted on different prompts.",
    "export": "Write a lens in the published .pt format.",
    "plan": "Size a model from its config: memory, mesh, disk and time.",
    "convert": "Turn a Hugging Face model into an Orbax checkpoint, optionally int4.",
}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments == ["--version"]:
        print(f"jaxfill {jaxfill.__version__}")
        sys.exit(0)
    choice = _choose("jaxfill", "command", list(COMMANDS), COMMANDS.__getitem__, arguments)
    if choice == "run":
        _run_experiment(arguments)
    app.run(f"jaxfill {choice}", importlib.import_module(f"jaxfill.cli.{choice}"), arguments)


def _run_experiment(arguments: list[str]) -> NoReturn:
    from jaxfill.experiments import catalogue

    def about(name: str) -> str:
        return catalogue.find(name).about.strip().splitlines()[0]

    catalogue.find(_choose("jaxfill run", "experiment", catalogue.names(), about, arguments)).main(arguments)


def _choose(
    name: str, kind: str, options: list[str], about: Callable[[str], str], arguments: list[str]
) -> str:
    """Takes the first argument off the list."""
    if not arguments or arguments[0] in app.HELP_FLAGS:
        width = max(map(len, options)) + 2
        listing = "".join(f"  {option:<{width}}{about(option)}\n" for option in options)
        print(
            f"usage: {name} {kind.upper()} [flags]\n\n{listing}\n`{name} {kind.upper()} --help` lists its flags."
        )
        sys.exit(0 if arguments else 2)
    if arguments[0] not in options:
        app.fail(name, f"There is no {kind} {arguments[0]!r}. Choose from {', '.join(options)}.", status=2)
    return arguments.pop(0)
