"""Real processes on loopback, sharing an int4 model with latent attention and experts, against one process."""

import functools
import json

import pytest

import jaxfill
from jaxfill.cli.main import main
from jaxfill.experiments import catalogue, runs
from jaxfill.launching import local
from jaxfill.launching.job import Job
from tests.experiments.worded import write_worded_kimi
from tests.scale.workloads import assert_same_arrays
from tests.tiny import CONFIGS, write_checkpoint

FIT = ["--prompts=3", "--max_tokens=24"]  # Two replicas do not divide three prompts.
CAPTURE = ["--experiments=capture", "--items=3", "--option=capture.domains=capitals", "--protocol=published"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_worded_kimi(tmp_path_factory.mktemp("processes") / "kimi")


@pytest.fixture(scope="module")
def alone(folder, tmp_path_factory):
    @functools.cache
    def study(*flags):
        out = tmp_path_factory.mktemp("alone")
        with pytest.raises(SystemExit, match="0"):
            main(["study", f"--model={folder}", f"--out={out}", *flags])
        return out / folder.name

    return study


def launch(processes, devices, *arguments):
    environment = {"JAX_NUM_CPU_DEVICES": str(devices)}
    job = Job(["-m", "jaxfill", *map(str, arguments)], nodes=processes, environment=environment)
    assert local.run(job) == 0


def assert_close(ours, theirs, tolerance=1e-3):
    """Texts and counts are equal. Rounding moves other numbers, and ranks that are in the hundreds."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair, tolerance)
    else:
        exact = type(theirs) not in (int, float)
        assert ours == (theirs if exact else pytest.approx(theirs, abs=tolerance, rel=5 * tolerance))


def assert_same_study(ours, theirs, experiments):
    lenses = [jaxfill.Lens.load(each / "lens.safetensors") for each in (ours, theirs)]
    assert lenses[0].provenance.prompt_hashes == lenses[1].provenance.prompt_hashes
    assert_same_arrays(*((dict(lens.jacobians), dict(lens.contrasts)) for lens in lenses))
    for name in experiments:
        records = [runs.read_run(each / name).records for each in (ours, theirs)]
        assert len(records[1]) >= 3
        assert_close(*records)


@pytest.mark.parametrize(
    ("processes", "devices", "mesh"), [(2, 2, "expert=2,tensor=2"), (4, 1, "data=2,expert=2")]
)
def test_a_fit_and_capture_equal_those_of_one_process(
    folder, alone, tmp_path, capfd, processes, devices, mesh
):
    expected = alone(*FIT, *CAPTURE)
    capfd.readouterr()
    launch(
        processes,
        devices,
        "study",
        f"--model={folder}",
        f"--mesh={mesh}",
        f"--out={tmp_path}",
        *FIT,
        *CAPTURE,
    )
    assert_same_study(tmp_path / folder.name, expected, ["capture"])
    assert capfd.readouterr().out.count("report.html") == 1


def test_hosts_with_different_weights_are_refused(tmp_path, capfd):
    for index in range(2):
        write_checkpoint(tmp_path / str(index), CONFIGS["llama"], seed=index)
    program = f"import os, jaxfill; jaxfill.load({str(tmp_path)!r} + '/' + os.environ['JAXFILL_PROCESS'])"
    assert local.run(Job(["-c", program], nodes=2)) == 1
    assert "do not have the same model" in capfd.readouterr().err


@pytest.mark.slow
def test_every_experiment_equals_that_of_one_process(folder, alone, tmp_path):
    flags = [*FIT, "--items=3", "--option=typo.doses=0.5", "--option=language.doses=0.125"]
    flags += [f"--option={name}.families=typo" for name in ("audit", "lens_comparison")]
    flags += [f"--option={name}.domains=capitals" for name in ("capture", "self_report")]
    launch(2, 2, "study", f"--model={folder}", "--mesh=data=2,expert=2", f"--out={tmp_path}", *flags)
    # Training carries rounding a long way, so the two that train are only required to finish.
    exact = [name for name in catalogue.names() if name not in ("lens_comparison", "two_hop")]
    assert_same_study(tmp_path / folder.name, alone(*flags), exact)
    assert len(runs.finished_runs(tmp_path)) == len(catalogue.names())


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--mesh=expert=2", "--stream"]])
@pytest.mark.parametrize("command", [["read", "--track=Paris"], ["generate", "--swap=France:Japan"]])
def test_reading_and_generating_equal_those_of_one_process(folder, capfd, command, flags):
    arguments = [*command, f"--model={folder}", "--prompt=The capital of France is", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    expected = json.loads(capfd.readouterr().out)
    launch(2, 1, *arguments, *flags)
    assert_close(json.loads(capfd.readouterr().out), expected)
