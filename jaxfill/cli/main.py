"""Finds the subcommand and hands over to it."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

import jaxfill
from jaxfill import app, processes
from jaxfill.errors import JaxfillError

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
    "launch": "Start a command on Slurm, on Kubernetes, or as several local processes.",
}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments == ["--version"]:
        print(f"jaxfill {jaxfill.__version__}")
        sys.exit(0)
    name, command, arguments = find_command(arguments)
    if os.environ.get(processes.COUNT) and not _uses_mesh(command):
        _leave_to_the_first(name)
    app.run(name, command, arguments)


def find_command(words: Sequence[str]) -> tuple[str, ModuleType, list[str]]:
    """The name and module of the command that `words` begin with, and its arguments."""
    arguments = list(words)
    choice = _choose("jaxfill", "command", list(COMMANDS), COMMANDS.__getitem__, arguments)
    if choice == "run":
        return *_find_experiment(arguments), arguments
    module = importlib.import_module(f"jaxfill.cli.{choice}")
    if choice == "launch":
        target = _choose("jaxfill launch", "target", list(module.TARGETS), module.TARGETS.get, arguments)
        return f"jaxfill launch {target}", module.command(target), arguments
    return f"jaxfill {choice}", module, arguments


def _find_experiment(arguments: list[str]) -> tuple[str, ModuleType]:
    from jaxfill.experiments import catalogue

    def about(name: str) -> str:
        return catalogue.find(name).about.strip().splitlines()[0]

    choice = _choose("jaxfill run", "experiment", catalogue.names(), about, arguments)

    from jaxfill.experiments.run_flags import command

    return f"jaxfill run {choice}", command(catalogue.find(choice))


def _uses_mesh(command: ModuleType) -> bool:
    values = app.Flags()
    command.define(values)
    return "mesh" in values


def _leave_to_the_first(name: str) -> None:
    """Without a mesh there is no work to share, so the first process runs as if it were alone."""
    try:
        place = processes.place()
    except JaxfillError as error:
        app.fail(name, str(error))
    if place and place.process:
        sys.exit(0)
    for variable in processes.VARIABLES:
        os.environ.pop(variable, None)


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
