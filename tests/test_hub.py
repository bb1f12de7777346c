"""Downloads, against a small imitation of the hub on a loopback port."""

import errno
import hashlib
import http.server
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
import traceback
import types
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
        usual = self.answer(unquote(urlsplit(self.path).path).strip("/").split("/"))
        status, headers, body = self.server.fault(self, *usual) or usual
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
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
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": repo, "sha": commit, "siblings": siblings}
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
    server.fault = lambda request, status, headers, body: None  # It may give another answer.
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


@pytest.fixture
def no_waiting(monkeypatch):
    """The client pauses between its retries."""
    clock = types.SimpleNamespace(sleep=lambda seconds: None, time=time.time)
    for module in ("file_download", "utils._http"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", clock)


def failing(name, method, answer):
    """A fault in the requests for one file."""
    return lambda request, *usual: (
        request.path.endswith(name) and request.command == method and answer(*usual)
    )


def cut_off(status, headers, body):
    return status, headers | {"Content-Length": len(body)}, b""


WHOLE = SMALL | SHARDS | index_of(*SHARDS)


@pytest.mark.parametrize(
    "method, answer, message",
    [
        ("GET", cut_off, "Check the connection. Finished files are kept"),
        ("GET", lambda status, headers, body: (status, headers, b"t"), "Check the connection"),
        ("GET", lambda *_: (429, {}, b""), "limiting downloads.*again later.*hf auth login"),
        ("HEAD", lambda *_: (429, {}, b""), "limiting downloads"),
        ("HEAD", lambda *_: (502, {}, b""), "answered 502.*again later"),
        ("HEAD", lambda *_: (403, {}, b""), "HTTP 403.*hf auth login"),
    ],
    ids=["cut off", "too short", "rate limit", "rate limit at once", "down", "forbidden"],
)
def test_a_failed_download_says_why_and_the_next_fetches_only_the_rest(
    method, answer, message, server, no_waiting
):
    server.fault = failing("part-2.safetensors", method, answer)
    with pytest.raises(JaxfillError, match=message):
        hub.model_folder("acme/sharded")
    server.fault, server.requests = lambda *_: None, []
    assert contents(hub.model_folder("acme/sharded")) == WHOLE
    assert {path.rsplit("/")[-1] for path in server.requests if "/resolve/" in path} == {"part-2.safetensors"}


def test_half_of_a_tokenizer_is_never_taken_for_all_of_it(server, no_waiting, go_offline):
    server.fault = failing("chat_template.jinja", "GET", cut_off)
    for _ in range(2):
        with pytest.raises(JaxfillError, match="Check the connection"):
            hub.model_folder("acme/single", weights=False)
    assert huggingface_hub.try_to_load_from_cache("acme/single", "config.json")
    go_offline()
    with pytest.raises(JaxfillError, match="HF_HUB_OFFLINE"):
        hub.model_folder("acme/single", weights=False)


def test_a_sign_in_page_in_place_of_the_hub_is_explained(server):
    server.fault = lambda *_: (200, {}, b"<html>Welcome to the hotel</html>")
    with pytest.raises(JaxfillError, match="proxy or sign-in page"):
        hub.model_folder("acme/single")


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError(f"I/O error: {os.strerror(errno.EDQUOT)}"),
    ],
)
def test_a_disk_that_fills_up_keeps_the_rest(error, monkeypatch):
    folder = hub.model_folder("acme/sharded", weights=False)

    def write_part(url, file, **_):
        file.write(b"o")
        raise error

    with monkeypatch.context() as patch, pytest.raises(JaxfillError, match="Cannot store.*HF_HOME"):
        patch.setattr("huggingface_hub.file_download.http_get", write_part)
        hub.model_folder("acme/sharded")
    assert contents(folder) == SMALL | index_of(*SHARDS)
    assert contents(hub.model_folder("acme/sharded")) == WHOLE


def test_a_model_that_will_not_fit_is_refused_before_its_weights_are_fetched(server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=5))
    with pytest.raises(JaxfillError, match="needs 6e-09 GB more.*HF_HOME"):
        hub.model_folder("acme/sharded")
    assert not [path for path in server.requests if path.endswith(".safetensors")]


def test_what_a_killed_download_left_is_removed_but_not_what_another_is_writing():
    blobs = hub.model_folder("acme/single", weights=False).parents[1] / "blobs"
    for name in ("a.0123abcd.incomplete", "a.4567abcd.incomplete"):
        (blobs / name).write_bytes(b"wei")
    os.utime(blobs / "a.0123abcd.incomplete", (0, 0))
    hub.model_folder("acme/single")
    assert [part.name for part in blobs.glob("*.incomplete")] == ["a.4567abcd.incomplete"]


TOKEN, SIGNATURE = "dummy-token-5d1c", "dummy-signature-77e0"


def signed(server):
    """Like the hub, it sends a download on to another host's signed URL. That one then cuts it off."""

    def fault(request, status, headers, body):
        if SIGNATURE in request.path:
            return cut_off(status, headers, body)
        moved = {"Location": f"http://localhost:{server.server_port}{request.path}?Signature={SIGNATURE}"}
        return request.path.endswith(".safetensors") and (302, headers | moved | {"X-Linked-Size": 7}, b"")

    return fault


def echoing(server):
    return lambda request, *_: (400, {"X-Error-Message": f"Bad {request.headers['Authorization']}"}, b"")


@pytest.mark.parametrize(
    "name, token, fault, message",
    [
        ("acme/gated", TOKEN, None, "is gated.*your token is current"),
        ("acme/single", f"{TOKEN}\x0bx", None, "character that no token has"),
        ("acme/single", f"“{TOKEN}”", None, "character that no token has"),
        ("acme/single", TOKEN, echoing, "HTTP 400"),
        ("acme/single", TOKEN, signed, "Check the connection"),
    ],
)
def test_no_secret_reaches_a_message_or_a_log(
    name, token, fault, message, server, monkeypatch, no_waiting, caplog
):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    server.fault = fault(server) if fault else server.fault
    with pytest.raises(JaxfillError, match=message) as caught:
        hub.model_folder(name)
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert TOKEN not in shown and SIGNATURE not in shown
    assert fault is not signed or "model.safetensors?***" in caplog.text


def test_processes_that_download_at_once_fetch_each_file_once_and_draw_no_bar(server, tmp_path):
    together, fetched = threading.Barrier(3), []

    def in_step(request, *_):
        if "blobs=" in request.path:  # Each process's first request.
            together.wait(120)
        if request.command == "GET" and "/resolve/" in request.path:
            fetched.append(request.path.rsplit("/")[-1])

    server.fault = in_step
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
    }
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    program = (
        "from jaxfill import hub; print(*sorted(p.name for p in hub.model_folder('acme/sharded').iterdir()))"
    )
    options = {"env": environment, "cwd": Path(hub.__file__).parents[1], "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program], **options, **pipes) for _ in range(3)]
    assert [each.communicate() for each in processes] == [(" ".join(sorted(WHOLE)) + "\n", "")] * 3
    assert sorted(fetched) == sorted(WHOLE)
    assert contents(hub.model_folder("acme/sharded")) == WHOLE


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
