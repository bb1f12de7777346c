"""How every command runs, and the absl flags that several share.

A command is a module with a docstring, `define(values)` and `main(values)`. It imports JAX only inside `main`,
so that `--help` and mistakes in flags are answered at once.
"""

import contextlib
import io
import logging
import os
import sys
import time
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from absl import flags

from jaxfill import out_of_memory, processes, stopping
from jaxfill.errors import JaxfillError
from jaxfill.redaction import redacted
from jaxfill.text.arguments import with_flag_files
from jaxfill.text.display import visible

if TYPE_CHECKING:
    from jaxfill.lens.lens import Lens
    from jaxfill.models.model import Model

Flags = flags.FlagValues
HELP_FLAGS = ("-h", "--help")
_LONGEST_RANGE = 2**20
# Most errors strike every process. If the writer reports one within this time, the job ends and it is shown once.
_WRITERS_TURN_SECONDS = 6


@processes.together()
def run(name: str, command: ModuleType, arguments: Sequence[str]) -> NoReturn:
    """A user's mistake gives one message and no traceback.

    A command that takes paths as well as flags names them in `ARGUMENTS`, and its `main` gets them as a list.
    """
    values, usage = Flags(), getattr(command, "ARGUMENTS", None)
    command.define(values)
    if any(argument in HELP_FLAGS for argument in (*arguments[:1], *arguments[-1:])):
        print(_help(f"{name} [flags] {usage or ''}", command.__doc__ or "", values))
        sys.exit(0)
    try:
        positional = values([name, *with_flag_files(arguments)])[1:]
        if bool(positional) != bool(usage):
            raise flags.Error(
                f"Expected {usage}" if usage else f"Unexpected {positional[0]!r}. Quote text that has spaces"
            )
    except (flags.Error, JaxfillError) as error:
        fail(name, f"{str(error).rstrip('.')}. See `{name} --help`.", status=2)
    _log_to_terminal()
    try:
        with stopping.on_sigterm(), out_of_memory.explained():
            processes.join()
            with _printing_in_writer():
                command.main(values, *([positional] if usage else []))
    except stopping.Stopped:
        if not processes.is_writer():
            sys.exit(stopping.STATUS)
        fail(name, "Stopped by SIGTERM. Run the same command again to go on.", status=stopping.STATUS)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again at exit.
    except (JaxfillError, OSError) as error:
        if not processes.is_writer():
            time.sleep(_WRITERS_TURN_SECONDS)
        fail(name, str(error))
    except KeyboardInterrupt:
        fail(name, "Interrupted.", status=130)
    sys.exit(0)


def fail(name: str, message: str, status: int = 1) -> NoReturn:
    print(f"{name}: {_printable(message)}", file=sys.stderr)
    sys.exit(status)


def define_model(values: Flags, default: str | None = None) -> None:
    about = "A hub id, a Hugging Face folder or a converted checkpoint."
    flags.DEFINE_string("model", default, about, values, required=default is None)
    flags.DEFINE_enum("dtype", "auto", ["auto", "float32", "bfloat16"], "auto is float32 on a CPU.", values)
    flags.DEFINE_string("mesh", None, "Such as expert=4,tensor=2. By default it suits the devices.", values)
    flags.DEFINE_bool("stream", False, "Hold only a layer or two of weights in memory.", values)


def define_lens(values: Flags) -> None:
    about = "A lens file, ours or a published .pt, or a hub repository such as neuronpedia/jacobian-lens."
    flags.DEFINE_string("lens", None, f"{about} Without one, the logit lens is used.", values)


def define_indices(name: str, about: str, values: Flags) -> None:
    flags.DEFINE(_IndexParser(), name, None, f"{about} Such as 3,8-12; -1 is the last.", values)


def options(values: Flags, *names: str) -> dict[str, Any]:
    """Flags as the keyword arguments of a command's Python twin."""
    return {name: values[name].value for name in names}


def load_model(values: Flags, *, to_fit: bool = False) -> "Model":
    from jaxfill.checkpoints.loading import load

    return load(values.model, dtype=values.dtype, mesh=values.mesh, stream=values.stream, to_fit=to_fit)


def load_model_and_lens(values: Flags) -> tuple["Model", "Lens | None"]:
    from jaxfill.lens.lens_files import load_lens

    # The lens comes first, so that a wrong path is reported before a large model has loaded.
    lens = None if values.lens is None else load_lens(values.lens, values.model)
    model = load_model(values)
    return model, lens and lens.bound_to(model)


class _IndexParser(flags.ArgumentParser):
    """Numbers and ranges that include both ends."""

    def parse(self, argument: Any) -> list[int]:  # type: ignore[override]
        indices: list[int] = []
        for part in (part.strip() for part in argument.split(",")):
            dash = part.find("-", 1)
            try:
                first, last = map(int, (part[:dash], part[dash + 1 :]) if dash > 0 else (part, part))
            except ValueError:
                raise ValueError("expected numbers and ranges such as 3,8-12") from None
            if not 0 <= last - first < _LONGEST_RANGE:
                raise ValueError(f"the range {part} runs backwards or is too long")
            indices += range(first, last + 1)
        return indices


class _VisibleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + _printable(record.getMessage())


def _log_to_terminal() -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("jaxfill")
    handler.setFormatter(_VisibleFormatter())
    handler.addFilter(lambda _: processes.is_writer())
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    sys.excepthook = _print_traceback


def _print_traceback(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Libraries quote URLs and headers in their errors."""
    sys.stderr.write(redacted("".join(traceback.format_exception(kind, error, trace))))


def _printable(message: str) -> str:
    return visible(redacted(message), keep_newlines=True)


def _printing_in_writer() -> contextlib.AbstractContextManager[Any]:
    """The other processes have the same results. Their errors may be their own, and are still shown."""
    return contextlib.nullcontext() if processes.is_writer() else contextlib.redirect_stdout(io.StringIO())


def _help(usage: str, about: str, values: Flags) -> str:
    lines = [f"usage: {usage.strip()}", "", about.strip(), ""]
    for flag in (values[name] for name in values):
        default = "" if flag.default in (None, False, []) else f" (default: {flag.default})"
        text = flag.help.replace(";\n    repeat this option to specify a list of values", " Can be repeated.")
        lines.append(flags.text_wrap(text + default, 100, " " * 20, f"  --{flag.name:<15} "))
    return "\n".join([*lines, f"  --{'flagfile':<15} Read further flags from a file, one a line."])
