import contextlib
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxfill import files, leases
from jaxfill.errors import JaxfillError, StorageError
from tests.killing import room_for

HOLDER = """
import sys
from jaxfill import files, leases
leases.LEASE_SECONDS = 5
with files.exclusive(sys.argv[1], "fit"), files.replacing(sys.argv[1]) as scratch:
    scratch.write_text("half")
    print(scratch, flush=True)
    sys.stdin.readline()
"""


@pytest.fixture(params=["disk", "bucket"])
def place(request, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 5)
    return str(request.getfixturevalue("tmp_path" if request.param == "disk" else "bucket"))


@contextlib.contextmanager
def holder(target):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, target], text=True, **pipes) as process:
        try:
            yield process, Path(process.stdout.readline().strip())
        finally:
            process.kill()


def test_a_file_is_replaced_whole_or_not_at_all(place):
    target = f"{place}/new folder/é.json"
    files.write_json(target, {"a": "ü"})
    with pytest.raises(ZeroDivisionError), files.replacing(target) as scratch:
        scratch.write_text("half")
        raise ZeroDivisionError
    assert files.read_json(target) == {"a": "ü"}
    folder = files.path(target).parent
    assert (
        [entry.name for entry in folder.iterdir()]
        == [entry.name for entry in folder.glob("*.json")]
        == ["é.json"]
    )
    assert folder.is_dir() and not folder.is_file() and not scratch.parent.exists()
    files.write_text(f"{place}/new folder 2/kept", "")
    files.remove(folder)
    assert not folder.exists() and files.path(f"{place}/new folder 2/kept").is_file()
    with pytest.raises(JaxfillError, match="é.json: No such file"):
        files.read_json(target)


def test_a_second_writer_is_refused_until_the_first_is_killed_and_then_clears_its_scratch(place):
    target = f"{place}/lens"
    with holder(target) as (process, scratch):
        with pytest.raises(JaxfillError, match="Another fit is writing"), files.exclusive(target, "fit"):
            pass
        with files.exclusive(f"{target}.2", "fit"):
            assert scratch.read_text() == "half"
        process.kill()
        process.wait()
    with files.exclusive(target, "fit"):
        assert not scratch.parent.exists() and not files.path(target).exists()


def test_a_writer_that_was_frozen_past_its_lease_cannot_overwrite_its_successor(bucket, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 5)
    target = f"{bucket}/lens"
    with holder(target) as (process, scratch):
        process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(files, "remove_scratch", lambda *_: None)  # As if it were on another host.
            with files.exclusive(target, "fit"):
                files.write_text(target, "successor")
        process.send_signal(signal.SIGCONT)
        assert "Another job took" in process.communicate("\n")[1]
    assert files.path(target).read_text() == "successor"


def test_of_writers_that_start_together_exactly_one_gets_the_lease(bucket, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 6)
    start, finished = threading.Barrier(3), []

    def contend(_):
        start.wait()
        try:
            with files.exclusive(bucket, "run", folder=True):
                finished.append("held")
                while len(finished) < 3:
                    time.sleep(0.05)
        except JaxfillError:
            finished.append("refused")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(contend, range(3)))
    assert finished == ["held", "refused", "refused"]
    assert not list(files.path(bucket).iterdir())


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/lens",
        "s3://key:hunter2/more@bucket/lens",
        "gs://hunter2@bucket/lens",
        "s3://bucket/lens?X-Amz-Signature=hunter2",
        "https://me:hunter2@example.invalid/lens",
        "az://hunter2/lens",
        " S3://hunter2/lens",
        Path("gs://hunter2/lens"),
    ],
)
def test_other_urls_are_refused_without_being_repeated(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(JaxfillError, match="://") as refusal:
        files.write_text(url, "")
    assert "hunter2" not in str(refusal.value) and not list(tmp_path.iterdir())


def test_a_failing_bucket_is_not_taken_for_a_missing_file(bucket, s3_server):
    s3_server.refusing = True
    for ask in ("exists", "is_file", "is_dir", "read_bytes"):
        with pytest.raises(StorageError, match="Cannot reach .*credentials"):
            getattr(files.path(f"{bucket}/lens"), ask)()


def test_a_misspelt_bucket_is_not_created(bucket):
    folder = files.path(f"{bucket}x/runs")
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.raises(StorageError, match="no such bucket"), files.exclusive(folder, "run", folder=True):
        pass


def test_a_missing_driver_is_named(monkeypatch):
    from jaxfill import buckets

    buckets._require_driver.cache_clear()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(JaxfillError, match=r"pip install 'jaxfill\[s3\]'"):
        files.path("s3://bucket/lens")


def test_running_out_of_room_keeps_the_old_file(tmp_path):
    files.write_text(tmp_path / "state", "old")
    with (
        room_for(1000),
        pytest.raises(StorageError, match="state: the file is over the size limit.*Make room"),
    ):
        files.write_text(tmp_path / "state", "new" * 1000)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("state", "old")]
