"""Runs that are interrupted, restarted, replaced and fought over."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal

import pytest

import jaxfill
from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.experiments import runs
from jaxfill.stopping import Stopped
from tests.claude_mock import answer
from tests.experiments import toy
from tests.experiments.stepped import BATCHES, NOTE, Stepped, contents

FINISHED = {runs.SUMMARY, runs.RECORDS, runs.HISTORY, NOTE}


@pytest.fixture
def work(monkeypatch):
    work = Stepped()
    toy.register(monkeypatch, work.experiment)
    return work


def run(out, **choices):
    return jaxfill.run("stepped", "model", out=out, **choices)


def interrupt(work, at, out, **choices):
    work.failing(at, Stopped())
    with pytest.raises(Stopped):
        run(out, **choices)


def uninterrupted(**choices):
    result = jaxfill.run(Stepped().experiment, "model", **choices)
    return runs.Run(result.summary, result.records)


@contextlib.contextmanager
def every_state(folder, copies, monkeypatch):
    """Lists a copy of `folder` from before each file is renamed or removed: all that a SIGKILL could leave."""
    states = []

    def copying_first(change):
        def changed(*arguments, **options):
            states.append(shutil.copytree(folder, copies / str(len(states))))
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        yield states


@pytest.mark.parametrize("at", range(BATCHES))
def test_a_run_resumes_with_no_trial_lost_or_repeated(work, tmp_path, at):
    interrupt(work, at, tmp_path)
    run(tmp_path)
    assert runs.read_run(tmp_path / "stepped") == uninterrupted()
    assert len(work.batches) == len(set(work.batches)) == BATCHES
    assert contents(tmp_path / "stepped").keys() == FINISHED


def test_the_folder_says_from_the_start_how_the_run_is_made(cli, work, tmp_path):
    command = ["run", "stepped", "--model=model", "--out", tmp_path, "--seed=5"]
    work.before_batch = lambda _: os.kill(os.getpid(), signal.SIGTERM)
    status, out, error = cli(*command)
    assert (status, out) == (143, "") and error.count("\n") == 1 and "SIGTERM" in error
    started = json.loads((tmp_path / "stepped/run.partial/started.json").read_text())
    assert started["settings"] == uninterrupted(seed=5).summary["settings"]
    (first,) = started["attempts"]
    assert first["flags"]["seed"] == 5 and first["versions"]["jaxfill"] == jaxfill.__version__
    assert first["hardware"]["devices"] == {"cpu": 1} and first["hardware"]["processes"] == 1

    work.before_batch = lambda _: None
    assert cli(*command)[0] == 0
    attempts = json.loads((tmp_path / "stepped/run.json").read_text())["attempts"]
    assert len(attempts) == 2 and attempts[0] == first


def test_an_unfinished_run_is_never_continued_by_other_settings_or_code(work, tmp_path, monkeypatch):
    interrupt(work, 2, tmp_path)
    with pytest.raises(JaxfillError, match="unfinished run with other settings: its seed is 0, not 1"):
        run(tmp_path, seed=1)
    with pytest.raises(JaxfillError, match='its model is "model", not "other"'):
        jaxfill.run("stepped", "other", out=tmp_path)
    with pytest.raises(JaxfillError, match="stepped is unfinished"):
        jaxfill.regrade(tmp_path)
    interrupt(work, 2, tmp_path, seed=1, overwrite=True)
    monkeypatch.setattr("jaxfill.experiments.identity._PACKAGE_DIGEST", "edited")
    run(tmp_path, seed=1)
    assert len(work.batches) == 2 + 2 + BATCHES
    assert runs.read_run(tmp_path / "stepped") == uninterrupted(seed=1)


def test_a_failure_that_measured_nothing_does_not_reserve_the_folder(work, tmp_path):
    with pytest.raises(JaxfillError, match="No such word"):
        jaxfill.run(work.failing(0, JaxfillError("No such word.")), "model", out=tmp_path)
    assert run(tmp_path, seed=1).summary["settings"]["seed"] == 1


def test_an_interrupted_overwrite_keeps_the_old_run_and_then_goes_on(work, tmp_path):
    run(tmp_path)
    interrupt(work, 4, tmp_path, seed=1, overwrite=True)
    assert run(tmp_path).records == uninterrupted().records
    jaxfill.regrade(tmp_path, grading="published")
    assert run(tmp_path, seed=1, overwrite=True).records == uninterrupted(seed=1).records
    assert len(work.batches) == 2 * BATCHES
    run(tmp_path, seed=1, overwrite=True)  # That job has ended, so this is a new request.
    assert len(work.batches) == 3 * BATCHES


def test_an_overwrite_stopped_at_the_judge_is_not_measured_again(work, claude, tmp_path, monkeypatch):
    claude.reply = lambda question, text: answer(True)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("jaxfill.experiments.running.judged", lambda *_: (_ for _ in ()).throw(Stopped))
        run(tmp_path, overwrite=True, judge="claude-mock")
    assert "judge" in run(tmp_path, overwrite=True, judge="claude-mock").summary
    assert len(work.batches) == BATCHES and contents(tmp_path / "stepped").keys() == FINISHED


@pytest.mark.parametrize("change", ["overwrite", "regrade"])
def test_a_kill_at_any_step_leaves_the_old_run_or_the_new(work, tmp_path, monkeypatch, change):
    def replace(out):
        return (
            run(out, seed=1, overwrite=True)
            if change == "overwrite"
            else jaxfill.regrade(out, grading="published")
        )

    def whole(out):
        (folder,) = runs.finished_runs(out)
        return runs.read_run(folder), runs.current(folder, NOTE).read_text()

    run(out := tmp_path / "out")
    old = whole(out)
    with every_state(out, tmp_path / "states", monkeypatch) as states:
        replace(out)
    new = whole(out)
    assert [state for state, _ in itertools.groupby(map(whole, states))] == [old, new]
    for state in states:
        if (state / "stepped" / runs.SUMMARY).exists():  # All that another program would look at.
            plain = shutil.copytree(state, f"{state}-plain", ignore=shutil.ignore_patterns("*.partial"))
            assert whole(files.path(plain)) in (old, new)
        replace(state)
        assert whole(state) == new and contents(state / "stepped").keys() == FINISHED


def test_two_jobs_cannot_write_one_folder(work, tmp_path):
    def intrude(number):
        for other in (lambda: run(tmp_path, overwrite=True), lambda: jaxfill.regrade(tmp_path)):
            with pytest.raises(JaxfillError, match="Another run is writing"):
                other()

    run(tmp_path)
    work.before_batch = intrude
    assert run(tmp_path, seed=1, overwrite=True).records == uninterrupted(seed=1).records


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: allocating 9 GB")])
def test_running_out_of_memory_keeps_the_trials_and_says_what_to_change(work, tmp_path, error):
    with pytest.raises(JaxfillError, match="Out of memory. The trials so far are kept: add --stream"):
        jaxfill.run(work.failing(4, error), "model", out=tmp_path)
    assert run(tmp_path).records == uninterrupted().records and len(work.batches) == BATCHES


def test_a_disk_that_fills_at_any_write_keeps_the_old_run_and_says_so(work, tmp_path, monkeypatch):
    def fsync(descriptor):
        if next(writes) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old, new = uninterrupted(), uninterrupted(seed=1)
    for room in itertools.count():
        run(out := tmp_path / str(room))
        writes = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                run(out, seed=1, overwrite=True)
                break
            except JaxfillError as error:
                assert "the disk is full" in str(error) and "Make room" in str(error)
        assert runs.read_run(out / "stepped") == old
        run(out, seed=1, overwrite=True)
        assert runs.read_run(out / "stepped") == new
    assert room > 5


def test_no_token_or_key_is_recorded_or_printed(cli, work, tmp_path, monkeypatch):
    secrets = ["a-value-from-the-environment", "hf_" + "Ab1" * 12, "pa55word", "5ignature"]
    monkeypatch.setenv("HF_TOKEN", secrets[0])
    name = "{}/{}/https://me:{}@models.invalid/m?sig={}".format(*secrets)
    work.failing(2, JaxfillError(f"Cannot reach {name}"))
    for status in (1, 0, 0):
        found, *printed = cli("run", "stepped", "--model", name, "--out", tmp_path)
        text = "".join(printed) + repr(contents(tmp_path))
        assert found == status and "models.invalid" in "".join(printed)
        assert not [secret for secret in secrets if secret in text]


def test_a_run_in_a_bucket_resumes_and_is_regraded_and_reported(cli, work, bucket):
    out = f"{bucket}/study/model"
    interrupt(work, 4, out)
    with pytest.raises(JaxfillError, match="unfinished run with other settings"):
        run(out, seed=1)
    run(out)
    assert runs.read_run(f"{out}/stepped") == uninterrupted() and len(work.batches) == BATCHES
    assert files.path(f"{out}/stepped").sizes().keys() == FINISHED
    assert cli("regrade", f"{bucket}/study", "--grading=published")[0] == 0
    assert cli("report", f"{bucket}/study")[1] == f"Wrote {bucket}/study/report.html\n"
    assert b"regraded by the published" in files.path(f"{bucket}/study/report.html").read_bytes()
    assert "claims.csv" in files.path(f"{bucket}/study/report-files").sizes()
