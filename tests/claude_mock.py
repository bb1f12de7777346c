"""A loopback stand-in for the Claude API. pyproject.toml loads it into every test run, in place of the real one."""

import http.server
import json
import os
import threading
import time

import pytest

KEY = "mock-key-of-the-test-suite"


def message(text, stop_reason="end_turn"):
    """A status and a body."""
    content = [] if text is None else [{"type": "text", "text": text}]
    usage = {"input_tokens": 1, "output_tokens": 1}
    head = {"id": "msg_mock", "type": "message", "role": "assistant", "model": "mock", "usage": usage}
    return 200, head | {"content": content, "stop_reason": stop_reason}


def answer(yes):
    return message(json.dumps({"answer": "yes" if yes else "no"}))


def error(status):
    return status, {"type": "error", "error": {"type": "api_error", "message": f"Rejected {KEY}"}}


class Claude(http.server.ThreadingHTTPServer):
    """Set `reply` to a function of the question and text. `requests` keeps every body, and `most` the peak load."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock = threading.Lock()
        self.reset()

    def reset(self):
        self.reply, self.requests, self.active, self.most = lambda question, text: error(400), [], 0, 0


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.active += 1
            server.most = max(server.most, server.active)
        allowed = KEY in self.headers.get("Authorization", "") + self.headers.get("X-Api-Key", "")
        time.sleep(0.01)  # So that requests overlap.
        with server.lock:
            asked = json.loads(request["messages"][0]["content"])
            status, body = server.reply(**asked) if allowed else error(401)
            server.active -= 1
        if status is None:  # The connection drops.
            return
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


def isolate(patch, server, config):
    """Hides the user's keys, profiles and address from the SDK, and keeps any proxy away from the mock."""
    for name in [name for name in os.environ if name.upper().startswith("ANTHROPIC_")]:
        patch.delenv(name)
    patch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    patch.setenv("ANTHROPIC_API_KEY", KEY)
    patch.setenv("ANTHROPIC_CONFIG_DIR", str(config))
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    for name in ("no_proxy", "NO_PROXY"):
        patch.setenv(name, direct)


@pytest.fixture(scope="session", autouse=True)
def _claude_server(tmp_path_factory):
    with Claude() as server, pytest.MonkeyPatch.context() as patch:
        isolate(patch, server, tmp_path_factory.mktemp("anthropic"))
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def claude(_claude_server, tmp_path, monkeypatch):
    """The mock, with no requests so far and an empty cache of answers."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    _claude_server.reset()
    return _claude_server
