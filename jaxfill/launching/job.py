"""What every kind of launch is given, and the rules that they share."""

import dataclasses
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence

from jaxfill import processes
from jaxfill.errors import JaxfillError
from jaxfill.redaction import KNOWN_TOKENS, URL_USER, is_secret, secrets_here
from jaxfill.text.display import visible

MISTAKES = (1, 2)  # Statuses that a restart would only repeat.
PORTS = range(20000, 30000)  # Below those that Linux gives to outgoing connections.
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]*)=["']?([^\s"'$]+)""")  # A value from $(...) is not shown.


@dataclasses.dataclass(frozen=True)
class Job:
    """`arguments` are Python's, such as `["-m", "jaxfill", "fit", ...]`. Each node runs one process."""

    arguments: Sequence[str]
    nodes: int = 1
    gpus: int | None = None  # For each process.
    restarts: int = 0
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Request:
    """What a scheduler is asked for, besides nodes and GPUs. `cpus` and `memory` are for each node."""

    name: str
    cpus: int | None = None
    memory: str | None = None
    seconds: int | None = None


def refuse_secrets(texts: Iterable[str]) -> None:
    """A job's text ends up in scripts, manifests, process lists and logs. The message does not repeat it."""
    known = {value: f"the value of {name}" for value, name in secrets_here().items()}
    for text in texts:
        found = [what for value, what in known.items() if value in text]
        if KNOWN_TOKENS.search(text) or URL_USER.search(text):
            found.append("a token, key or password")
        found += [
            f"the value of {name}" for name, value in _ASSIGNMENT.findall(text) if is_secret(name, value)
        ]
        if found:
            raise _exposed(found[0])


def parse_environment(settings: Iterable[str]) -> dict[str, str]:
    environment = parse_pairs(settings, "--env")
    for name, value in environment.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in processes.VARIABLES:
            raise JaxfillError(f"--env cannot set {name!r}.")
        if is_secret(name, value):
            raise _exposed(f"the value of {name}")
    return environment


def parse_pairs(settings: Iterable[str], flag: str) -> dict[str, str]:
    parts = [setting.partition("=") for setting in settings]
    if not all(name and sign for name, sign, _ in parts):
        raise JaxfillError(f"{flag} takes NAME=VALUE.")
    return {name: value for name, _, value in parts}


def parse_time(text: str) -> int:
    """Seconds, from any of Slurm's spellings. A bare number is minutes."""
    if match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d\d?){0,2})", text, re.ASCII):
        days, parts = match[1], list(map(int, match[2].split(":")))
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        if seconds := int(days or 0) * 86400 + sum(map(int.__mul__, parts, units)):
            return seconds
    raise JaxfillError(f"--time takes a time such as 90 (minutes), 12:00:00 or 2-00:00:00, not {text!r}.")


def shell_word(text: str) -> str:
    """One line of bash. sbatch refuses a script that has a CRLF, and a terminal would act on an escape."""
    if visible(text) == text:
        return shlex.quote(text)
    plain = set(range(0x20, 0x7F)) - set(b"\\'")
    return (
        "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
    )


def submit(command: Sequence[str], text: str) -> str:
    """Gives `text` to a scheduler's client, and returns what that prints."""
    try:
        done = subprocess.run(command, input=text, stdout=subprocess.PIPE, encoding="utf-8")
    except FileNotFoundError:
        raise JaxfillError(
            f"There is no {command[0]} here. Launch where there is, or save the output of --dry_run."
        ) from None
    if done.returncode:
        raise JaxfillError(f"{command[0]} did not accept the job.")
    return done.stdout.strip()


def _exposed(what: str) -> JaxfillError:
    return JaxfillError(
        f"The job's flags hold {what}, which others could then read. Slurm and local jobs inherit your "
        "environment. Use --forward for ssh, and --secret for Kubernetes."
    )
