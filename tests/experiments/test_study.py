import dataclasses
import shutil

import pytest

from jaxfill.errors import JaxfillError
from jaxfill.experiments import audit, runs
from tests.experiments import toy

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
        (["--option=dose"], "not EXPERIMENT.FLAG=VALUE"),
        (["--sets=nowhere"], "no folder 'nowhere'"),
    ],
)
def test_mistakes_are_reported_before_any_model_is_loaded(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("jaxfill.checkpoints.loading.load", None)
    status, _, error = cli("study", "--model=a,b", "--out", tmp_path / "out", *flags)
    assert status == 1 and message in error and not (tmp_path / "out").exists()
