"""A real S3 server on loopback, as a pytest plugin. Tests ask for `bucket`."""

import logging
import os
import threading
import uuid

import pytest

SECRET = "dummy-secret-0f3a"


class Server:
    """moto, with a record of each request's method, path and range, and of the bytes sent back."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self.requests, self.sent, self.refusing = [], 0, False
        self._app = DomainDispatcherApplication(create_backend_app)
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self.http.server_port}"

    def _answer(self, request, respond):
        self.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"], request.get("HTTP_RANGE")))
        if self.refusing:
            respond("403 Forbidden", [("Content-Length", "0")])
            return []
        body = b"".join(self._app(request, respond))
        self.sent += len(body)
        return [body]


@pytest.fixture(scope="session")
def s3_server():
    """Points this process and its children at the server, with dummy credentials and no other source of them."""
    pytest.importorskip("moto")
    s3fs = pytest.importorskip("s3fs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    threading.Thread(target=server.http.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),  # noqa: SIM112
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
    server.http.shutdown()


@pytest.fixture
def bucket(s3_server):
    """The URL of a new, empty bucket."""
    from jaxfill import files

    name = f"test-{uuid.uuid4().hex[:12]}"
    s3_server.refusing = False
    files.path(f"s3://{name}").fs.mkdir(name)
    return f"s3://{name}"


def upload(folder, url):
    from jaxfill import files

    for file in folder.rglob("*"):
        if file.is_file():
            files.path(f"{url}/{file.relative_to(folder)}").write_bytes(file.read_bytes())
    return url
