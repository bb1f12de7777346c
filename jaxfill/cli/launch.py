"""`jaxfill launch`: its flags, and the checks that a job passes before it costs anything."""

import functools
import hashlib
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Callable
from types import ModuleType

from absl import flags

from jaxfill import app
from jaxfill.cli.main import find_command
from jaxfill.errors import JaxfillError
from jaxfill.launching import kubernetes, local, slurm
from jaxfill.launching.job import Job, Request, parse_environment, parse_pairs, parse_time, refuse_secrets
from jaxfill.text.arguments import with_flag_files

logger = logging.getLogger(__name__)

TARGETS = {
    "slurm": "Submit a command to Slurm.",
    "kubernetes": "Submit a command to Kubernetes, as an indexed Job.",
    "local": "Run a command as several processes, here or through ssh, and wait for it.",
}
_RESTARTS = 10
_MAX_NODES = 1024


def command(target: str) -> ModuleType:
    """In the form that `app.run` takes."""
    define, main = {
        "slurm": (_define_slurm, _slurm),
        "kubernetes": (_define_kubernetes, _kubernetes),
        "local": (_define_local, _local),
    }[target]
    module = ModuleType(target, f"{TARGETS[target]} COMMAND is what would follow `jaxfill`.")
    vars(module).update(ARGUMENTS="-- COMMAND...", define=define, main=functools.partial(_checked, main))
    return module


def _define_job(values: app.Flags, restarts: int) -> None:
    flags.DEFINE_integer("nodes", 1, "How many nodes, each with one process.", 1, _MAX_NODES, values)
    flags.DEFINE_integer("gpus", None, "GPUs for each node.", 1, None, values)
    about = "How often to start again after a stop or a crash. A mistake is never retried."
    flags.DEFINE_integer("restarts", restarts, about, 0, 1000, values)
    flags.DEFINE_multi_string("env", [], "NAME=VALUE, for the job's environment. Not for tokens.", values)
    flags.DEFINE_bool("dry_run", False, "Print what would be started.", values)


def _define_request(values: app.Flags) -> None:
    _define_job(values, _RESTARTS)
    flags.DEFINE_string("name", None, "The job's name. By default, one made from the command.", values)
    about = "must be up to 50 small letters, digits and dashes, from a letter to a letter or digit"
    flags.register_validator("name", _matching("[a-z]([a-z0-9-]{0,48}[a-z0-9])?"), about, values)
    flags.DEFINE_integer("cpus", None, "CPU cores for each node.", 1, None, values)
    flags.DEFINE_string("memory", None, "Host memory for each node, such as 200G.", values)
    flags.register_validator("memory", _matching("[1-9][0-9]*[MGT]"), "must be like 500M, 200G or 1T", values)
    flags.DEFINE_string("time", None, "A time limit, such as 12:00:00 or 2-00:00:00.", values)


def _define_python(values: app.Flags) -> None:
    flags.DEFINE_string("python", None, "The nodes' Python. By default, the path of this one.", values)


def _define_slurm(values: app.Flags) -> None:
    _define_request(values)
    flags.DEFINE_string("partition", None, "The partition to run in.", values)
    flags.DEFINE_string("account", None, "The account to charge.", values)
    flags.DEFINE_multi_string("sbatch", [], "An option for sbatch, as in --sbatch=--qos=high.", values)
    flags.DEFINE_multi_string("srun", [], "An argument for srun, as in --srun=--label.", values)
    flags.DEFINE_multi_string("setup", [], "A line of bash to run first, such as 'module load cuda'.", values)
    _define_python(values)


def _define_kubernetes(values: app.Flags) -> None:
    _define_request(values)
    flags.DEFINE_string("image", None, "An image built from launch/Dockerfile.", values)
    flags.DEFINE_string("namespace", None, "By default, kubectl's current one.", values)
    about = "CLAIM:/mount or /host/path:/mount. The first is the working folder, and holds the caches."
    flags.DEFINE_multi_string("volume", [], about, values)
    about = "The name of a Secret whose keys, such as HF_TOKEN, become environment variables."
    flags.DEFINE_multi_string("secret", [], about, values)
    flags.DEFINE_multi_string("label", [], "NAME=VALUE, such as a queue's label.", values)
    flags.DEFINE_multi_string("resource", [], "NAME=AMOUNT, a further limit such as rdma/ib=1.", values)
    about = "Fields for the pod's spec, in YAML, such as 'nodeSelector: {pool: h200}'."
    flags.DEFINE_multi_string("pod", [], about, values)


def _define_local(values: app.Flags) -> None:
    _define_job(values, 0)
    flags.DEFINE_list("hosts", [], "Start one process on each of these, through ssh.", values)
    flags.register_validator("hosts", all, "has an empty name", values)
    flags.DEFINE_string("ssh", "ssh", "The ssh command, such as 'ssh -p 2222'.", values)
    flags.register_validator("ssh", lambda text: bool(text.strip()), "is empty", values)
    about = "HOST:PORT, by which the others reach the first host. By default, its name and a random port."
    flags.DEFINE_string("coordinator", None, about, values)
    flags.DEFINE_list("forward", [], "Variables to copy to the hosts unseen, such as HF_TOKEN.", values)
    _define_python(values)


def _matching(pattern: str) -> Callable[[str | None], bool]:
    return lambda text: text is None or bool(re.fullmatch(pattern, text))


def _checked(start: Callable[[app.Flags, Job, app.Flags], None], values: app.Flags, words: list[str]) -> None:
    """Flag files are read now, so that they need not reach the nodes and a restart gets the same flags."""
    words = words[1:] if words[0] == "jaxfill" else words
    if words[:1] == ["launch"]:
        raise JaxfillError("A job cannot be another launch.")
    words = with_flag_files(words)
    own = [values[name].value for name in values]
    refuse_secrets(
        [*words, *(str(each) for value in own for each in (value if isinstance(value, list) else [value]))]
    )
    name, module, arguments = find_command(words)
    theirs = _parsed(name, module, arguments)

    nodes = len(values.hosts) if "hosts" in values and not values["nodes"].present else values.nodes
    if nodes > 1 and "mesh" not in theirs:
        logger.info("`%s` uses no mesh, so it gets one node.", name)
        nodes = 1
    job = Job(
        ["-m", "jaxfill", *words], nodes or 1, values.gpus, values.restarts, parse_environment(values.env)
    )
    _check_job(job, theirs)
    start(values, job, theirs)


def _parsed(name: str, module: ModuleType, arguments: list[str]) -> app.Flags:
    """Runs the command as far as its `main`, so a mistake gets the message and status that the job would give."""
    parsed = []
    stand_in = ModuleType(name)
    vars(stand_in).update(vars(module), main=lambda values, *_: parsed.append(values))
    try:
        app.run(name, stand_in, arguments)
    except SystemExit:
        if not parsed:
            raise
    return parsed[0]


def _check_job(job: Job, theirs: app.Flags) -> None:
    # A study remembers what it has replaced.
    if job.restarts and "overwrite" in theirs and theirs.overwrite and job.arguments[2] != "study":
        raise JaxfillError(
            "With --overwrite, a restart could throw away finished work. "
            "Remove the old results, use another --out, or launch with --restarts=0."
        )
    if "mesh" in theirs and theirs.mesh:
        from jaxfill.models.mesh import parse_mesh

        needed = math.prod(parse_mesh(theirs.mesh).values())
        if needed % job.nodes:
            raise JaxfillError(f"{job.nodes} nodes cannot share the {needed} devices of --mesh equally.")
        if job.gpus and needed > job.nodes * job.gpus:
            raise JaxfillError(f"--mesh needs {needed} GPUs, but the job has {job.nodes * job.gpus}.")


def _request(values: app.Flags, job: Job) -> Request:
    """The same command gets the same name, so Kubernetes will not run it twice at once."""
    digest = hashlib.sha256(os.fsencode("\0".join(job.arguments))).hexdigest()[:6]
    name = values.name or f"jaxfill-{job.arguments[2]}-{digest}"
    return Request(name, values.cpus, values.memory, None if values.time is None else parse_time(values.time))


def _slurm(values: app.Flags, job: Job, _: app.Flags) -> None:
    options = app.options(values, "partition", "account", "sbatch", "srun", "setup")
    request, cluster = _request(values, job), slurm.Cluster(**options, python=values.python or sys.executable)
    if values.dry_run:
        return print(slurm.script(job, request, cluster), end="")
    return print(f"Submitted {request.name} as job {slurm.start(job, request, cluster)}")


def _kubernetes(values: app.Flags, job: Job, theirs: app.Flags) -> None:
    if not (values.image or values.dry_run):
        raise JaxfillError("Give --image, such as one built from launch/Dockerfile.")
    image = values.image or "IMAGE"
    labels, resources = parse_pairs(values.label, "--label"), parse_pairs(values.resource, "--resource")
    request = _request(values, job)
    cluster = kubernetes.Cluster(
        image, values.namespace, values.volume, values.secret, labels, resources, values.pod
    )
    manifest = kubernetes.manifest(job, request, cluster)
    for path in (theirs[name].value for name in ("out", "html") if name in theirs):
        if path and not kubernetes.is_kept(path, cluster):
            complaint = f"{path} would be lost with the pod. Write to a --volume or a bucket."
            if not values.dry_run:
                raise JaxfillError(complaint)
            logger.warning("%s", complaint)  # A printed manifest may yet be given a volume.
    if values.dry_run:
        return print(manifest, end="")
    kubernetes.start(job, request, cluster)
    kubectl = f"kubectl -n {values.namespace}" if values.namespace else "kubectl"
    return print(
        f"Submitted {request.name}\n"
        f"To follow it: {kubectl} logs -f --prefix -l job-name={request.name}\n"
        f"To remove it: {kubectl} delete job,service {request.name}"
    )


def _local(values: app.Flags, job: Job, theirs: app.Flags) -> None:
    hosts = None
    if values.hosts:
        try:
            ssh = shlex.split(values.ssh)
        except ValueError as error:
            raise JaxfillError(f"Cannot read --ssh: {error}.") from error
        names = values.hosts if "mesh" in theirs else values.hosts[:1]
        hosts = local.Hosts(names, ssh, values.python or sys.executable, values.coordinator, values.forward)
    elif unused := [name for name in ("ssh", "coordinator", "forward", "python") if values[name].present]:
        raise JaxfillError(f"--{unused[0]} needs --hosts.")
    if values.dry_run:
        return print(local.describe(job, hosts), end="")
    sys.exit(local.run(job, hosts))
