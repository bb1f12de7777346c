"""A job as a Slurm batch script."""

import dataclasses
import math
import sys
from collections.abc import Sequence

from jaxfill import processes
from jaxfill.errors import JaxfillError
from jaxfill.launching.job import MISTAKES, PORTS, Job, Request, shell_word, submit

_WARNING_SECONDS = 90  # Before the time limit, at which Slurm would end the job for good.
_SAVING_SECONDS = 60
_LONGEST_COMMAND = 120_000  # It travels as one argument, of which Linux allows 128 KiB.


@dataclasses.dataclass(frozen=True)
class Cluster:
    partition: str | None = None
    account: str | None = None
    sbatch: Sequence[str] = ()  # Each as it would follow #SBATCH. They override the other settings.
    srun: Sequence[str] = ()
    setup: Sequence[str] = ()  # Lines of bash.
    python: str = sys.executable


def script(job: Job, request: Request, cluster: Cluster) -> str:
    import jinja2

    command = " ".join(map(shell_word, [cluster.python, *job.arguments]))
    if len(command.encode()) > _LONGEST_COMMAND:
        raise JaxfillError(f"The command is longer than the limit of {_LONGEST_COMMAND:,} bytes.")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["word"] = shell_word
    return templates.get_template("slurm.sbatch").render(
        options=_options(job, request, cluster),
        setup=cluster.setup,
        environment=job.environment,
        command=command,
        srun=cluster.srun,
        nodes=job.nodes,
        restarts=job.restarts,
        saving_seconds=_SAVING_SECONDS,
        mistakes=MISTAKES,
        ports=PORTS,
        processes=processes,
    )


def start(job: Job, request: Request, cluster: Cluster) -> str:
    """Submits the job, and returns its id."""
    return submit(["sbatch", "--parsable"], script(job, request, cluster)).partition(";")[0]


def _options(job: Job, request: Request, cluster: Cluster) -> list[str]:
    settings = {
        "job-name": request.name,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": job.gpus,
        "cpus-per-task": request.cpus,
        "mem": request.memory,
        "time": request.seconds and math.ceil(request.seconds / 60),
        "partition": cluster.partition,
        "account": cluster.account,
        "output": "%x-%j.log",
        "open-mode": "append",
        "signal": f"TERM@{_WARNING_SECONDS}" if job.restarts else None,
    }
    options = [f"--{name}={shell_word(str(value))}" for name, value in settings.items() if value]
    options += ["--requeue" if job.restarts else "--no-requeue", *cluster.sbatch]
    for option in options:
        if not option.startswith("-") or not option.isprintable() or "=$'" in option:
            raise JaxfillError(f"{option!r} is not one line of sbatch options, such as --qos=high.")
    return options
