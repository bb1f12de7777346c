"""Real `jaxfill study` processes, killed again and again on one output, against one that ran in peace."""

import collections
import random
import signal

import numpy as np
import pytest

from jaxfill.experiments import runs
from jaxfill.lens.lens import Lens
from tests import killing
from tests.experiments.stepped import contents

FIT, INSIDE, BETWEEN = "in the fit", "inside an experiment", "between experiments"


def command(model, out, experiments, *flags):
    return ["study", "--model", model, "--out", out, "--max_tokens=24", "--experiments", experiments, *flags]


def place(folder):
    """Where a killed study of one model was, going by what it left."""
    if not (folder / "lens.safetensors").exists():
        return FIT
    return INSIDE if runs.runs_in(folder)[1] else BETWEEN


def journal_files(folder):
    return set(folder.glob("**/journal/[!.]*"))


def assert_same_study(ours, theirs):
    found, expected = contents(ours), contents(theirs)
    assert found.keys() == expected.keys()
    for name in expected:
        if name.endswith("/lens.safetensors"):
            first, second = (Lens.load(out / name).jacobians for out in (ours, theirs))
            np.testing.assert_equal(first, second)
        elif name.endswith((runs.RECORDS, runs.SUMMARY, ".csv")):
            assert found[name] == expected[name], name


def test_a_stopped_and_killed_study_gives_the_uninterrupted_result(cli, tiny_folder, tmp_path):
    model, moments = tiny_folder("llama"), random.Random(0)
    killed, peaceful = (
        command(model, tmp_path / out, "poetry", "--prompts=6", "--items=4") for out in ("killed", "peaceful")
    )
    assert cli(*peaceful)[0] == 0
    folder = tmp_path / "killed" / model.name

    is_fitting = (folder / "lens.safetensors.partial").exists
    assert killing.kill(killed, watch=is_fitting, random=moments, within=0.02).returncode == -signal.SIGKILL
    stopped = killing.kill(
        killed, watch=lambda: journal_files(folder), random=moments, within=0.02, signal=signal.SIGTERM
    )
    assert stopped.returncode == 143 and "Traceback" not in stopped.stderr
    assert stopped.stderr.endswith(
        "jaxfill study: Stopped by SIGTERM. Run the same command again to go on.\n"
    )
    assert cli(*killed)[0] == 0
    assert_same_study(tmp_path / "killed", tmp_path / "peaceful")


@pytest.mark.slow
def test_twenty_kills_lose_and_double_nothing(tiny_folder, tmp_path):
    model, moments, places = tiny_folder("llama"), random.Random(0), collections.Counter()
    flags = ["--prompts=40", "--items=6", "--protocol=controlled,published", "--option=audit.families=typo"]
    flags += [
        "--option=typo.doses=0.25,0.5",
        "--option=language.doses=0.25",
    ]
    killed, peaceful = (
        command(model, tmp_path / out, "audit,language,typo,fact_swap,two_hop,poetry", *flags)
        for out in ("killed", "peaceful")
    )
    killing.finish(peaceful)
    folder, resumed = tmp_path / "killed" / model.name, 0

    def state_of_fit():
        return {path.stat().st_mtime_ns for path in folder.glob("lens.safetensors.partial")}

    # Starting and compiling take far longer than the work, so each delay runs from a sign of new work.
    signs = [state_of_fit] * 4
    signs += [*[lambda: journal_files(folder)] * 3, lambda: set(runs.runs_in(folder)[0])] * 4
    for sign in signs:
        before = sign()
        done = killing.kill(
            killed,
            watch=lambda sign=sign, before=before: sign() - before,
            random=moments,
            within=moments.choice([0.02, 0.05] if sign is state_of_fit else [0.01, 0.1]),
        )
        assert done.returncode == -signal.SIGKILL
        places[place(folder)] += 1
        resumed += "were done by an earlier attempt" in done.stderr
    killing.finish(killed)
    print(places, f"{resumed} attempts took trials from a journal.")
    assert min(places[each] for each in (FIT, INSIDE, BETWEEN)) >= 1 and resumed >= 4
    assert_same_study(tmp_path / "killed", tmp_path / "peaceful")
