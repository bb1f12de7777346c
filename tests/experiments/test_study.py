import dataclasses
import functools
import shutil

import pytest

import jaxfill
from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.experiments import audit, runs
from jaxfill.lens.tuned import tune
from jaxfill.stopping import Stopped
from tests.experiments import toy
from tests.experiments.stepped import BATCHES, Stepped

FIT = ["--prompts=2", "--max_tokens=24"]


def test_a_study_fits_runs_reports_and_resumes(cli, tiny_folder, tmp_path, monkeypatch):
    def failing(context, items):
        if context.model.name.endswith("first"):
            raise JaxfillError("It has no such word.")
        return toy.measure(context, items)

    models = [shutil.copytree(tiny_folder("llama"), tmp_path / name) for name in ("first", "second")]
    command = ["study", "--model", f"{models[0]},{models[1]}", "--out", tmp_path / "out", *FIT, "--items=3"]
    command += ["--seeds=2", "--option=audit.families=typo", "--option=toy.loud=true"]
    toy.register(monkeypatch, dataclasses.replace(toy.EXPERIMENT, measure=failing), audit.EXPERIMENT)
    status, _, error = cli(*command)
    assert status == 1 and f"toy on {models[0]}: It has no such word." in error
    found = [path.relative_to(tmp_path / "out").as_posix() for path in runs.finished_runs(tmp_path / "out")]
    assert found == ["first/audit", "second/audit", "second/toy"]
    assert "second" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    summary = runs.read_summary(tmp_path / "out/second/toy")
    assert (
        summary["settings"]["seeds"] == 2
        and summary["settings"]["loud"]
        and "2 prompts" in summary["lens"]["label"]
    )

    monkeypatch.setattr("jaxfill.lens.fit.sweep", None)
    toy.register(monkeypatch, toy.EXPERIMENT, dataclasses.replace(audit.EXPERIMENT, measure=None))
    assert cli(*command)[0] == 0 and len(runs.finished_runs(tmp_path / "out")) == 4
    assert cli(*command, "--lens", ",".join([str(tmp_path / "out/first/lens.safetensors")] * 2))[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=a/same,b/Same"], "would share a folder"),
        (["--model=a,"], "empty name"),
        (["--lens=x,y,z"], "one lens for each of the 2 models"),
        (["--experiments=audit,puns"], "no experiment 'puns'"),
        (["--option=audit.dose=1"], "the flags of audit are: families"),
        (["--protocol=controlled,loose"], "no protocol 'loose'"),
        (["--option=dose"], "not EXPERIMENT.FLAG=VALUE"),
        (["--sets=nowhere"], "no folder 'nowhere'"),
    ],
)
def test_mistakes_are_reported_before_any_model_is_loaded(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("jaxfill.checkpoints.loading.load", None)
    status, _, error = cli("study", "--model=a,b", "--out", tmp_path / "out", *flags)
    assert status == 1 and message in error and not (tmp_path / "out").exists()


@pytest.fixture
def three(monkeypatch):
    """Three experiments that need no lens, in a study whose model is only a name."""
    works = [Stepped(name) for name in "abc"]
    toy.register(monkeypatch, *(work.experiment for work in works))
    monkeypatch.setattr("jaxfill.checkpoints.loading.load", lambda name, **_: name)
    return works


def test_a_restarted_overwrite_goes_on_where_it_stopped(cli, three, tmp_path):
    command = ["study", "--model=m", "--out", tmp_path, "--overwrite"]
    assert cli(*command)[0] == 0
    three[1].failing(2, Stopped())
    assert cli(*command)[0] == 143 and len(runs.finished_runs(tmp_path)) == 3
    assert [len(work.batches) for work in three] == [2 * BATCHES, BATCHES + 2, BATCHES]
    assert cli(*command, "--stream")[0] == 0
    assert [len(work.batches) for work in three] == [2 * BATCHES] * 3
    assert not list(tmp_path.rglob("*.partial*"))


def test_running_out_of_memory_costs_a_study_one_experiment_until_it_is_run_again(cli, three, tmp_path):
    command = ["study", "--model=m", "--out", tmp_path]
    three[0].failing(2, RuntimeError("RESOURCE_EXHAUSTED: allocating 9 GB"))
    status, _, error = cli(*command)
    assert status == 1 and "a on m: Out of memory" in error and "--stream" in error
    assert [folder.name for folder in runs.finished_runs(tmp_path)] == ["b", "c"]
    with files.exclusive(tmp_path / "m", "study", folder=True):
        assert "Another study is writing" in cli(*command)[2]
    assert cli(*command)[0] == 0 and [len(work.batches) for work in three] == [BATCHES] * 3


def test_a_restarted_refit_fits_once(cli, three, tmp_path, monkeypatch):
    replacing = []
    monkeypatch.setattr("jaxfill.lens.fit.fit", lambda *_, overwrite, **__: replacing.append(overwrite))
    toy.register(monkeypatch, *(dataclasses.replace(work.experiment, lens="optional") for work in three))
    command = ["study", "--model=m", "--out", tmp_path, "--refit"]
    three[1].failing(2, Stopped())
    assert [cli(*command)[0] for _ in range(2)] == [143, 0] and replacing == [True, False]
    assert "Add --overwrite" in cli(*command)[2]


def test_both_protocols_share_one_lens_one_tuned_lens_and_one_report(cli, tiny_folder, tmp_path, monkeypatch):
    def on_little_text(model, **options):
        return tune(model, prompts=4, max_tokens=16, **options)

    def stop(*_):
        raise Stopped

    model = tiny_folder("llama")
    command = ["study", "--model", model, "--out", tmp_path, *FIT, "--items=3"]
    command += ["--experiments=lens_comparison", "--option=lens_comparison.families=typo"]
    monkeypatch.setattr("jaxfill.lens.tuned.tune", on_little_text)
    with monkeypatch.context() as patch:
        patch.setattr("jaxfill.experiments.audit.measuring.measure", stop)
        assert cli(*command)[0] == 143
    for costly in ("fit.sweep", "tuned.train"):
        monkeypatch.setattr(f"jaxfill.lens.{costly}", None)
    assert cli(*command, "--protocol=controlled,published")[0] == 0
    folders = [tmp_path / model.name / place / "lens_comparison" for place in ("", "published")]
    assert runs.finished_runs(tmp_path) == folders
    first, second = map(runs.read_summary, folders)
    assert [each["settings"]["protocol"] for each in (first, second)] == ["controlled", "published"]
    assert first["settings"]["lens_digest"] == second["settings"]["lens_digest"]
    assert first["details"]["tuned_lens"] == second["details"]["tuned_lens"]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{model.name}, controlled" in page and f"{model.name}, published" in page


def test_a_damaged_tuned_lens_in_an_unfinished_run_is_trained_again(
    tiny_model, tiny_lens, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxfill.lens.tuned.tune", functools.partial(tune, prompts=4, max_tokens=16))
    run = functools.partial(
        jaxfill.run, "lens_comparison", tiny_model("llama"), tiny_lens("llama"), items=3, families="typo"
    )
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("jaxfill.experiments.audit.measuring.measure", None)
        run(out=tmp_path)
    (kept,) = tmp_path.rglob("tuned.safetensors")
    kept.write_bytes(kept.read_bytes()[:-100])
    assert run(out=tmp_path) == run()


@pytest.mark.slow
def test_a_study_in_a_bucket_resumes_and_reports(cli, tiny_folder, bucket, monkeypatch):
    work = Stepped()
    toy.register(monkeypatch, dataclasses.replace(work.failing(2, Stopped()), lens="optional"))
    command = ["study", "--model", tiny_folder("llama"), "--out", f"{bucket}/out", *FIT, "--overwrite"]
    assert [cli(*command)[0] for _ in range(2)] == [143, 0] and len(work.batches) == BATCHES
    written = {name.rpartition("/")[2] for name in files.path(f"{bucket}/out").sizes()}
    assert written >= {"lens.safetensors", runs.SUMMARY, runs.RECORDS, "report.html"}
    assert not written & {runs.STARTED, "study.partial.json"}
