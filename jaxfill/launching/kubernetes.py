"""A job as an indexed Kubernetes Job, with the headless Service through which its pods find the first."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from jaxfill import processes
from jaxfill.errors import JaxfillError
from jaxfill.launching.job import MISTAKES, PORTS, Job, Request, submit

Json = dict[str, Any]

_GPU = "nvidia.com/gpu"
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_GRACE_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Cluster:
    image: str
    namespace: str | None = None
    volumes: Sequence[str] = ()  # CLAIM:/mount or /host/path:/mount. The first is the working folder.
    secrets: Sequence[str] = ()  # Names of Secrets, whose keys become environment variables.
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    resources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pod: Sequence[str] = ()  # YAML mappings of further fields of the pod's spec.


def manifest(job: Job, request: Request, cluster: Cluster) -> str:
    return _yaml(*_objects(job, request, cluster))


def start(job: Job, request: Request, cluster: Cluster) -> None:
    service, indexed_job = map(_yaml, _objects(job, request, cluster))
    submit(["kubectl", "apply", "-f", "-"], service)
    # `apply` would call a Job that has already run unchanged, and start nothing.
    submit(["kubectl", "create", "-f", "-"], indexed_job)


def is_kept(out: str, cluster: Cluster) -> bool:
    """Whether a path outlasts the pod, by being on a volume or in a bucket."""
    mounts = [mount["mountPath"] for _, mount in _volumes(cluster)]
    path = PurePosixPath(posixpath.normpath(posixpath.join(*mounts[:1], out)))
    return "://" in out or (not out.startswith("~") and any(map(path.is_relative_to, mounts)))


def _objects(job: Job, request: Request, cluster: Cluster) -> tuple[Json, Json]:
    selector = {"app.kubernetes.io/name": "jaxfill", "app.kubernetes.io/instance": request.name}
    labels = {**cluster.labels, **selector}
    metadata = _given(name=request.name, namespace=cluster.namespace, labels=labels)
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    spec = _given(
        completionMode="Indexed",
        completions=job.nodes,
        parallelism=job.nodes,
        activeDeadlineSeconds=request.seconds,
        backoffLimit=job.restarts * job.nodes,  # When one pod fails, all do.
        podFailurePolicy={"rules": _failure_rules(job)},
        template={"metadata": {"labels": labels}, "spec": _pod(job, request, cluster)},
    )
    return (
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec},
    )


def _failure_rules(job: Job) -> list[Json]:
    """The first that matches decides. Pre-emption does not count against the limit, and a crash does."""
    disruption = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    stop = {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [int(processes.STOPPED)]}}
    mistake = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": list(MISTAKES)}}
    return [disruption, stop, mistake] if job.restarts else [mistake]


def _pod(job: Job, request: Request, cluster: Cluster) -> Json:
    if not all(re.fullmatch(_OBJECT_NAME, name) for name in cluster.secrets):
        raise JaxfillError("--secret takes the name of a Kubernetes Secret, not its content.")
    kept = _volumes(cluster)
    home = kept[0][1]["mountPath"] if kept else None
    # NCCL needs more shared memory than a container has by default.
    shared = {"name": "shm", "emptyDir": {"medium": "Memory"}}, {"name": "shm", "mountPath": "/dev/shm"}
    volumes, mounts = map(list, zip(*kept, shared, strict=True))
    container = _given(
        name="jaxfill",
        image=cluster.image,
        command=["python"],
        args=list(map(_literal, job.arguments)),
        workingDir=home,
        env=_environment(job, request, home),
        envFrom=[{"secretRef": {"name": name}} for name in cluster.secrets],
        resources=_given(
            requests=_given(cpu=request.cpus, memory=request.memory),
            limits=_given(**{_GPU: job.gpus, **cluster.resources}),
        ),
        volumeMounts=mounts,
    )
    pod = _given(
        restartPolicy="Never",
        subdomain=request.name,
        terminationGracePeriodSeconds=_GRACE_SECONDS,
        tolerations=job.gpus and [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}],
        containers=[container],
        volumes=volumes,
    )
    for fields in map(_pod_fields, cluster.pod):
        for name, value in fields.items():
            is_list = isinstance(value, list) and isinstance(pod.get(name), list)
            pod[name] = pod[name] + value if is_list else value
    return pod


def _environment(job: Job, request: Request, home: str | None) -> list[Json]:
    # On the volume, a restart finds the downloads, the compiled programs and the judge's answers.
    cache = {"XDG_CACHE_HOME": posixpath.join(home, ".cache")} if home else {}
    settings = {
        **cache,
        **job.environment,
        processes.COORDINATOR: f"{request.name}-0.{request.name}:{PORTS.start}",
        processes.COUNT: str(job.nodes),
    }
    index = {"name": processes.INDEX, "valueFrom": {"fieldRef": {"fieldPath": _INDEX_FIELD}}}
    return [*({"name": name, "value": _literal(value)} for name, value in settings.items()), index]


def _volumes(cluster: Cluster) -> list[tuple[Json, Json]]:
    """Each volume, with its mount."""
    volumes = []
    for number, text in enumerate(cluster.volumes):
        if not (parts := re.fullmatch(rf"(?P<source>{_OBJECT_NAME}|/[^:]*):(?P<mount>/[^:]*)", text)):
            raise JaxfillError(f"--volume takes CLAIM:/mount or /host/path:/mount, not {text!r}.")
        name, source = f"volume-{number}", parts["source"]
        kind = (
            {"hostPath": {"path": source, "type": "Directory"}}
            if source.startswith("/")
            else {"persistentVolumeClaim": {"claimName": source}}
        )
        volumes.append(({"name": name, **kind}, {"name": name, "mountPath": parts["mount"]}))
    return volumes


def _pod_fields(text: str) -> Json:
    import yaml

    try:
        fields = yaml.safe_load(text)
    except yaml.YAMLError:
        fields = None
    if not isinstance(fields, dict):
        raise JaxfillError(f"--pod takes a YAML mapping such as 'priorityClassName: high', not {text!r}.")
    return fields


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)`, and halves `$$`."""
    if re.search("[\ud800-\udfff]", text):
        raise JaxfillError(f"Kubernetes takes only UTF-8 text, which {text!r} is not.")
    return text.replace("$", "$$")


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _yaml(*objects: Json) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def text(dumper: Dumper, value: str) -> yaml.Node:
        # Kubernetes takes more bare words for numbers and booleans than PyYAML does, such as 1e3 and n.
        bare = re.fullmatch(r"(--)?[A-Za-z][\w./=-]+", value, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style=None if bare else '"')

    Dumper.add_representer(str, text)
    return yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=2**30)
