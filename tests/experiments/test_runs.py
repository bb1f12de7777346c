import contextlib
import json
import shutil
from pathlib import Path

import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.experiments import audit, runs
from jaxfill.experiments.plan import make_plan
from jaxfill.experiments.protocol import as_protocol
from jaxfill.report.page import report_folders
from tests.experiments import stepped, toy
from tests.experiments.reference import write_sets

FIRST_RELEASE = (
    Path(__file__).parent / "first_release"
)  # Written by jaxfill 0.1.0, before runs had checksums.


def run(seed, records):
    return runs.Run({"format_version": runs.FORMAT_VERSION, "settings": {"seed": seed}}, records)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    toy.register(monkeypatch, stepped.Stepped().experiment)
    jaxfill.run("stepped", "model", out=tmp_path / "out")
    return tmp_path / "out/stepped"


def test_records_come_back_as_they_were_written_whatever_the_line_ends(tmp_path):
    written = run(0, [{"text": "é\n\u2028\r\x85"}, {"text": None}])
    runs.write_run(tmp_path, written)
    assert runs.read_run(tmp_path) == written
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert runs.read_run(tmp_path) == written


def test_a_failed_write_leaves_the_old_run(tmp_path):
    runs.write_run(tmp_path, run(0, [{"rank": 0}]))
    with pytest.raises(ValueError, match="Out of range"):
        runs.write_run(tmp_path, run(1, [{"rank": float("nan")}]))
    assert runs.read_run(tmp_path) == run(0, [{"rank": 0}])


def replace(old, new):
    return lambda contents: contents.replace(old, new, 1)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (runs.RECORDS, lambda text: text[: text.index(b"\n") + 1], "cut short.*1 rows, not 24"),
        (runs.RECORDS, lambda text: text[:-9], "does not match its checksum"),
        (runs.RECORDS, replace(b"four", b"fous"), "does not match its checksum"),
        (runs.RECORDS, None, "has no records.jsonl"),
        (runs.SUMMARY, lambda text: text[:-9], "not valid JSON"),
        (runs.SUMMARY, replace(b'"count": 9', b'"count": 8'), "does not match its checksum"),
        (runs.SUMMARY, replace(b'"sha256"', b'"sha257"'), "does not match its checksum"),
        (runs.SUMMARY, lambda _: b'{"accuracy": 0.5}', "not the summary of a jaxfill run"),
        (runs.SUMMARY, lambda _: b'{"format_version": 9, "settings": {}}', "version 9"),
        (runs.SUMMARY, None, "has no summary.json"),
        (runs.HISTORY, replace(b'"seed": 0', b'"seed": 1'), "does not match its checksum"),
    ],
)
def test_every_reader_refuses_a_damaged_run_and_changes_nothing(folder, name, damage, message):
    sound, path = runs.read_run(folder), folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = stepped.contents(folder.parent)
    for read in (jaxfill.regrade, lambda out: report_folders([out])):
        with pytest.raises(JaxfillError, match=message):
            read(folder.parent)
    with pytest.raises(JaxfillError, match=f"{message}.*--overwrite"):
        jaxfill.run("stepped", "model", out=folder.parent)
    assert stepped.contents(folder.parent) == before
    jaxfill.run("stepped", "model", out=folder.parent, overwrite=True)
    assert runs.read_run(folder) == sound


def test_no_flipped_bit_changes_a_run_unnoticed(tmp_path):
    written = run(7, [{"rank": 10, "text": "é"}, {"rank": 0.25}])
    runs.write_run(tmp_path, written)
    for path in (tmp_path / runs.SUMMARY, tmp_path / runs.RECORDS):
        sound = path.read_bytes()
        for place, byte in enumerate(sound):
            path.write_bytes(sound[:place] + bytes([byte ^ 1 << place % 8]) + sound[place + 1 :])
            with contextlib.suppress(JaxfillError):
                assert runs.read_run(tmp_path) == written
        path.write_bytes(sound)


def test_a_run_of_the_first_release_is_read_reused_and_regraded(tiny_folder, tmp_path, monkeypatch):
    out = shutil.copytree(FIRST_RELEASE, tmp_path / "out")
    summary = json.loads((out / "audit/summary.json").read_text(encoding="utf-8"))
    records = list(map(json.loads, (out / "audit/records.jsonl").read_bytes().splitlines()))
    assert runs.read_run(out / "audit") == runs.Run(summary, records)

    shutil.copytree(tiny_folder("llama"), tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxfill.experiments.audit.measuring.measure", None)
    assert jaxfill.run("audit", jaxfill.load("tiny"), sets=out / "sets", out=out).records == records

    (regraded,) = jaxfill.regrade(out).values()
    assert runs.read_summary(out / "audit") == regraded.summary
    assert regraded.records == records and regraded.summary["settings"] == summary["settings"]


def test_the_sets_digest_follows_the_items_and_not_the_folder(tmp_path):
    def settings(folder, word):
        sets = write_sets(tmp_path / folder, mine=[{"prompt": "a", "intermediates": [word]}])
        return make_plan(audit.EXPERIMENT, sets=sets).settings

    assert settings("one", "b") == settings("two", "b") != settings("two", "c")


def test_a_bad_seed_or_protocol_is_refused():
    with pytest.raises(JaxfillError, match="seed must be a whole number"):
        make_plan(audit.EXPERIMENT, seed=-1)
    with pytest.raises(JaxfillError, match="Choose from controlled, published"):
        as_protocol("loose")
