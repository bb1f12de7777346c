"""Downloads, against a small imitation of the hub on a loopback port."""

import hashlib
import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from jaxfill import hub
from jaxfill.errors import JaxfillError

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }", "chat_template.jinja": b"hi"}
CLUTTER = dict.fromkeys(["pytorch_model.bin", "modeling.py", "onnx/config.json", "extra.safetensors"], b"x")
SHARDS = {"part-1.safetensors": b"one", "part-2.safetensors": b"two"}


def index_of(*names):
    return {"model.safetensors.index.json": json.dumps({"weight_map": {n: n for n in names}}).encode()}


REPOS = {
    "acme/single": SMALL | CLUTTER | {"model.safetensors": b"weights"},
    "acme/gated": SMALL | {"model.safetensors": b"weights"},
    "acme/sharded": SMALL | CLUTTER | SHARDS | index_of(*SHARDS),
    "acme/torn": SMALL | index_of("lost.safetensors"),
    "acme/stray": SMALL | CLUTTER | index_of("modeling.py"),
    "acme/pickled": SMALL | CLUTTER,
    "acme/rows": {"train/0.parquet": b"rows", "README.md": b"about"},
}


class FakeHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        status, headers, body = self.answer(unquote(urlsplit(self.path).path).strip("/").split("/"))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def answer(self, parts):
        if parts[0] == "plain":
            return {"set.json": (200, {}, b"pinned"), "moved": (302, {"Location": "set.json"}, b"")}.get(
                parts[1], (404, {}, b"")
            )
        parts = [part for part in parts if part not in ("api", "models", "datasets")]
        repo, (action, revision, *path) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        commit = COMMITS.get(revision, revision)
        if repo == "acme/busy":
            return 503, {}, b""
        if repo not in REPOS:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if commit not in COMMITS.values():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = REPOS[repo]
        if action == "revision":
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if repo == "acme/gated":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (data := files.get("/".join(path))) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeHub)
    server.requests = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_local_folder_is_used_as_it_is_even_if_the_hub_has_its_name(server):
    Path("acme/single").mkdir(parents=True)
    assert hub.model_folder("acme/single") == Path("acme/single")
    assert not server.requests


def test_only_what_is_needed_is_downloaded():
    assert contents(hub.model_folder("acme/single", weights=False)) == SMALL
    assert contents(hub.model_folder("acme/single")) == SMALL | {"model.safetensors": b"weights"}
    assert contents(hub.model_folder("acme/sharded")) == SMALL | SHARDS | index_of(*SHARDS)


def test_a_revision_selects_its_commit():
    assert hub.model_folder("acme/single@v1").name == COMMITS["v1"]
    assert hub.model_folder("acme/single").name == COMMITS["main"]
    assert hub.model_folder(f"acme/single@{COMMITS['v1']}").name == COMMITS["v1"]


def test_a_second_call_makes_no_request(server):
    first = hub.model_folder("acme/sharded"), hub.download("acme/rows", "train/0.parquet", "dataset")
    server.requests.clear()
    assert (
        hub.model_folder("acme/sharded"),
        hub.download("acme/rows", "train/0.parquet", "dataset"),
    ) == first
    assert first[1].read_bytes() == b"rows"
    assert not server.requests


@pytest.mark.parametrize("lost", ["part-2.safetensors", "chat_template.jinja"])
def test_an_incomplete_cache_is_completed(lost):
    (hub.model_folder("acme/sharded") / lost).unlink()
    assert lost in contents(hub.model_folder("acme/sharded"))


def test_a_cache_that_another_tool_left_serves_offline_and_is_completed_online(go_offline, monkeypatch):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("acme/single", name)
    go_offline()
    assert "chat_template.jinja" not in contents(hub.model_folder("acme/single"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert "chat_template.jinja" in contents(hub.model_folder("acme/single"))


@pytest.mark.parametrize(
    "name, message",
    [
        ("acme/gated", "is gated.*hf auth login"),
        ("acme/nope", "not a folder here or on the Hugging Face hub. Check the spelling"),
        ("acme/single@v9", "no such branch"),
        ("acme/busy", "503.*later"),
        ("acme/pickled", "no model.safetensors.*save_pretrained"),
        ("acme/rows", "no config.json"),
        ("acme/torn", "lacks 'lost.safetensors'"),
        ("acme/stray", "'modeling.py', which is not a safetensors file"),
    ],
)
def test_a_hub_failure_says_what_to_do(name, message):
    with pytest.raises(JaxfillError, match=message):
        hub.model_folder(name)


@pytest.mark.parametrize("name", ["./nope", "../nope", "~/nope", "runs/old/nope", "", Path("acme/single")])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, server):
    with pytest.raises(JaxfillError, match="There is no folder"):
        hub.model_folder(name)
    assert not server.requests


def test_a_file_in_place_of_a_folder_is_named():
    Path("config.json").touch()
    with pytest.raises(JaxfillError, match="is a file"):
        hub.model_folder("config.json")


def test_offline_mode_names_itself(server, go_offline):
    hub.model_folder("acme/single", weights=False)
    go_offline()
    for fetch in (
        lambda: hub.model_folder("acme/single"),
        lambda: hub.list_files("acme/rows"),
        lambda: hub.download("acme/rows", "README.md"),
        lambda: hub.download_pinned(f"{server.url}/plain/set.json", "0" * 64),
    ):
        with pytest.raises(JaxfillError, match="HF_HUB_OFFLINE"):
            fetch()


def test_a_dead_connection_is_explained(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(JaxfillError, match="Check the connection"):
        hub.model_folder("acme/single")


def test_files_are_listed_from_the_hub_or_offline_from_the_cache(go_offline):
    assert hub.list_files("acme/rows") == ["README.md", "train/0.parquet"]
    with pytest.raises(JaxfillError, match="no such file"):
        hub.download("acme/rows", "train/1.parquet")
    hub.download("acme/rows", "train/0.parquet")
    go_offline()
    assert hub.list_files("acme/rows") == ["train/0.parquet"]


PINNED = hashlib.sha256(b"pinned").hexdigest()


def test_a_pinned_file_is_cached_and_checked_on_every_use(server):
    url = f"{server.url}/plain/moved"
    path = hub.download_pinned(url, PINNED)
    server.requests.clear()
    assert hub.download_pinned(url, PINNED) == path and not server.requests
    path.write_bytes(b"damaged")
    assert hub.download_pinned(url, PINNED).read_bytes() == b"pinned"


@pytest.mark.parametrize(
    "name, sha256, limit, message",
    [
        ("set.json", "0" * 64, 9, "not the expected file"),
        ("gone", PINNED, 9, "404"),
        ("set.json", PINNED, 5, "limit"),
    ],
)
def test_a_bad_pinned_download_leaves_nothing(name, sha256, limit, message, server, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "MAX_PINNED_BYTES", limit)
    with pytest.raises(JaxfillError, match=message):
        hub.download_pinned(f"{server.url}/plain/{name}", sha256)
    assert not contents(tmp_path / "assets")


def test_importing_loads_no_heavy_library():
    program = "import sys, jaxfill.hub, jaxfill.text.corpus, jaxfill.text.words; print(*sys.modules)"
    root = Path(hub.__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True).split()
    assert not {"jax", "huggingface_hub", "tokenizers", "tiktoken", "jinja2", "pyarrow"} & set(loaded)
