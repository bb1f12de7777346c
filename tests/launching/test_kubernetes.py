"""The manifest. The slow test starts a control plane of its own, from etcd and the Kubernetes servers."""

import contextlib
import json
import re
import secrets
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.launching import support
from tests.launching.support import PROMPT, READ, ROOT, wait_until

EVERY_FLAG = [
    *(
        "--nodes=2",
        "--gpus=8",
        "--cpus=4",
        "--memory=200G",
        "--time=2:00:00",
        "--restarts=1",
        "--image=a/b:1",
    ),
    *("--namespace=default", "--volume=data:/data", "--volume=/mnt/ssd:/scratch", "--secret=keys"),
    *("--label=queue=n", "--resource=rdma/ib=1", f"--env=NOTE={PROMPT}", "--env=SIZE=1e3"),
    "--pod={nodeSelector: {pool: h200}, tolerations: [{key: spot, operator: Exists}]}",
]


@pytest.fixture
def render(cli):
    def run(*flags):
        status, printed, error = cli("launch", "kubernetes", "--name=job", *flags, "--dry_run", "--", *READ)
        assert status == 0, error
        return list(yaml.safe_load_all(printed))

    return run


def expanded(text):
    """By the kubelet's rule, with every variable defined."""
    return re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "VALUE", text)


def check_text(pod):
    (container,) = pod["containers"]
    assert list(map(expanded, container["args"])) == ["-m", "jaxfill", *READ]
    settings = {each["name"]: expanded(each["value"]) for each in container["env"] if "value" in each}
    assert (settings["NOTE"], settings["SIZE"], settings["JAXFILL_PROCESSES"]) == (PROMPT, "1e3", "2")
    return settings


@pytest.mark.parametrize("version", ["1.31", kubernetes_validate.utils.latest_version()])
def test_manifests_meet_the_strict_schema(render, version):
    example = yaml.safe_load_all((ROOT / "launch" / "kubernetes.yaml").read_text())
    for each in [*render("--restarts=0"), *render(*EVERY_FLAG), *example]:
        assert version.startswith(kubernetes_validate.validate(each, version, strict=True))
    with pytest.raises(kubernetes_validate.ValidationError, match="nodeSelecter"):
        kubernetes_validate.validate(render("--pod=nodeSelecter: {a: b}")[1], version, strict=True)


def test_pods_get_the_text_unchanged_and_can_find_the_first(render):
    service, job = render(*EVERY_FLAG)
    template = job["spec"]["template"]
    assert check_text(template["spec"])["JAXFILL_COORDINATOR"].startswith("job-0.job:")
    assert (job["metadata"]["name"], template["spec"]["subdomain"], service["metadata"]["name"]) == (
        "job",
    ) * 3
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert [each["key"] for each in template["spec"]["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert template["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]


def test_a_job_without_restarts_is_never_started_again(render):
    spec = render("--restarts=0")[1]["spec"]
    assert spec["backoffLimit"] == 0
    assert "Ignore" not in [rule["action"] for rule in spec["podFailurePolicy"]["rules"]]


def kubectl(*arguments):
    return subprocess.run(["kubectl", *arguments], capture_output=True, text=True).stdout


@pytest.fixture
def control_plane(tmp_path, monkeypatch):
    """It has no nodes, so its pods never run."""
    if not all(
        map(shutil.which, ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"])
    ):
        pytest.skip("needs etcd, kube-apiserver, kube-controller-manager, kubectl and openssl")
    store, peer, port = support.free_ports(3)
    token, config, key = secrets.token_hex(), tmp_path / "config", tmp_path / "signing.key"
    (tmp_path / "tokens").write_text(f"{token},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{tmp_path}/apiserver.crt"}
    entries = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "test", "user": "test"}}
    named = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
    config.write_text(json.dumps({**named, "current-context": "test"}))
    monkeypatch.setenv("KUBECONFIG", str(config))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    etcd = [f"--{kind}-client-urls=http://127.0.0.1:{store}" for kind in ("listen", "advertise")]
    server = (
        f"--etcd-servers=http://127.0.0.1:{store} --secure-port={port} --bind-address=127.0.0.1 --cert-dir=. "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
        "--token-auth-file=tokens --anonymous-auth=false --service-account-issuer=test "
        "--service-account-key-file=signing.key --service-account-signing-key-file=signing.key "
        "--disable-admission-plugins=ServiceAccount"
    )
    manager = ["--kubeconfig=config", "--controllers=job", "--leader-elect=false", "--secure-port=0"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            support.daemon(tmp_path, "etcd", *etcd, f"--listen-peer-urls=http://127.0.0.1:{peer}")
        )
        stack.enter_context(support.daemon(tmp_path, "kube-apiserver", *server.split()))
        wait_until(lambda: support.is_listening(port) and kubectl("get", "namespace/default"), 200)
        stack.enter_context(support.daemon(tmp_path, "kube-controller-manager", *manager))
        yield


@pytest.mark.slow
def test_a_real_job_controller_restarts_all_pods_after_a_stop_and_none_after_a_mistake(control_plane, cli):
    def waiting_pods():
        found = json.loads(kubectl("get", "pods", "--field-selector=status.phase=Pending", "-o=json"))[
            "items"
        ]
        return found if len(found) == 2 else None

    def end(pods, status):
        """As a kubelet would report it."""
        ended = {"name": "jaxfill", "state": {"terminated": {"exitCode": status}}}
        patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": [ended]}})
        for pod in pods:
            assert kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)

    launch = ["launch", "kubernetes", "--name=job", *EVERY_FLAG, "--", *READ]
    assert cli(*launch)[0] == 0
    assert "kubectl did not accept" in cli(*launch)[2]
    pods = wait_until(waiting_pods)
    for pod in pods:
        check_text(pod["spec"])
        index = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
        assert pod["spec"]["hostname"] == f"job-{index}"
    end(pods, 137)  # This uses up --restarts=1, which a stop does not need.
    end(wait_until(waiting_pods), 143)
    end(wait_until(waiting_pods), 1)
    failed = "-o=jsonpath={.status.conditions[?(@.type=='Failed')].reason}"
    assert wait_until(lambda: kubectl("get", "job/job", failed)) == "PodFailurePolicy"
