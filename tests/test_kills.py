"""`convert` and `fit`, stopped at seeded random moments or by a full disk, and run again."""

import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxfill
from jaxfill import JaxfillError, Lens, processes
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.lens import saved_fit
from tests import killing, tiny
from tests.checkpoints.stored import arrays, assert_same_bits

SIGNALS = pytest.mark.parametrize(
    "signals",
    [
        pytest.param([signal.SIGKILL, signal.SIGTERM], id="few"),
        pytest.param([signal.SIGKILL] * 20 + [signal.SIGTERM] * 2, id="many", marks=pytest.mark.slow),
    ],
)
SHORT = {"max_tokens": 24, "skip_first": 4}


def stopped_states(arguments, folder, signals, within):
    """Copies of `folder` after each run. A run goes on from the last, or anew if that one finished first."""
    moments, copies = random.Random(len(signals)), (folder.with_name(f"copy-{n}") for n in itertools.count())
    for sent in signals:
        for _ in range(10):
            done = killing.kill(arguments, watch=folder, random=moments, within=within, signal=sent)
            yield shutil.copytree(folder, next(copies)) if folder.exists() else next(copies)
            if done.returncode:
                break
            shutil.rmtree(folder)
        else:
            pytest.fail("The command always finished before the signal.")
        assert "Traceback" not in done.stderr


def contents(folder):
    """Orbax notes the time and path in two of its files."""
    varying = ("_CHECKPOINT_METADATA", "commit_success.txt")
    return {
        path.relative_to(folder): path.is_file() and path.name not in varying and path.read_bytes()
        for path in folder.rglob("*")
    }


@SIGNALS
def test_a_conversion_gives_the_uninterrupted_files(signals, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", tiny.CONFIGS["llama"] | {"num_hidden_layers": 8})
    expected, out = contents(jaxfill.convert(source, tmp_path / "whole").folder), tmp_path / "out"
    for state in stopped_states(["convert", "--model", source, "--out", out], out, signals, within=0.12):
        if (state / "jaxfill.json").exists():
            assert_same_bits(arrays(state), arrays(source))
        else:
            with pytest.raises(JaxfillError):
                open_checkpoint(state)
        print("Left to write:", jaxfill.convert(source, state).written)
        assert contents(state) == expected


@SIGNALS
def test_a_fit_gives_the_uninterrupted_lens(signals, tiny_folder, tiny_model, tmp_path):
    def fit(folder):
        jaxfill.fit(tiny_model("llama"), prompts=40, out=folder / "lens", **SHORT)
        lens = Lens.load(folder / "lens")
        made = lens.provenance.model_dump(exclude={"check_error"})  # Each run checks its own first prompt.
        return lens.jacobians, lens.contrasts, made, sorted(path.name for path in folder.iterdir())

    expected, out = fit(tmp_path / "whole"), tmp_path / "out"
    flags = [f"--{name}={value}" for name, value in (SHORT | {"prompts": 40, "out": out / "lens"}).items()]
    for state in stopped_states(["fit", "--model", tiny_folder("llama"), *flags], out, signals, within=0.2):
        print("Left behind:", sorted(path.name for path in state.glob("*")))
        np.testing.assert_equal(fit(state), expected)


def test_a_fit_that_runs_out_of_room_keeps_its_last_state(tiny_model, tiny_lens, tmp_path, monkeypatch):
    def fit():
        return jaxfill.fit(tiny_model("llama"), prompts=4, out=tmp_path / "lens", **SHORT)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(saved_fit.SavedFit, "finish", lambda *_: 1 / 0)
        fit()
    before = contents(tmp_path)
    with killing.room_for(10_000), pytest.raises(JaxfillError, match="size limit.*is kept. Make room"):
        fit()
    assert contents(tmp_path) == before
    np.testing.assert_equal(fit().jacobians, tiny_lens("llama").jacobians)


ON_TWO_HOSTS = """
import sys
import numpy as np
import jaxfill
from jaxfill import JaxfillError, Lens, processes
from jaxfill.lens.saved_fit import SavedFit

processes.join()
matrix = np.array([[-0.0, 1e-42], [3, 4]], np.float32)
state = Lens({0: matrix}, 1, jaxfill.lens.provenance.Provenance(finished=False, changes=(0.1,)), {0: -matrix})
saved, asked = SavedFit("lens"), []
with saved.exclusive():
    assert saved.stored(lambda *_: None, False) is None
    saved._next_save = 0 if processes.is_writer() else 1e18  # Their clocks disagree.
    saved.save_state(lambda: asked.append(1) or state)
    saved._next_save = 1e18 if processes.is_writer() else 0
    saved.save_state(lambda: asked.append(2) or state)
    saved.save_state(lambda: asked.append(3) or state, now=True)
    found = saved.stored(lambda *_: None, False)
    assert (found.jacobians[0].tobytes(), found.contrasts[0].tobytes()) == (matrix.tobytes(), (-matrix).tobytes())
    assert (asked, found.provenance, found.target_layer) == ([1, 3], state.provenance, 1)
    try:
        saved.stored(lambda *_: "it differs", False)
    except JaxfillError as error:
        print(error)
print(jaxfill.convert(sys.argv[1], "converted").written)
"""


@pytest.mark.slow
def test_processes_that_share_no_folder_agree_and_only_the_first_writes(tiny_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        job = {processes.COORDINATOR: f"127.0.0.1:{unused.getsockname()[1]}", processes.COUNT: "2"}
    job |= {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": os.path.dirname(jaxfill.__path__[0])}  # noqa: PTH120
    started = []
    for index in "01":
        (tmp_path / index).mkdir()
        started.append(
            subprocess.Popen(
                [sys.executable, "-c", ON_TWO_HOSTS, tiny_folder("llama")],
                cwd=tmp_path / index,
                env=os.environ | job | {processes.INDEX: index},
                stdout=subprocess.PIPE,
                text=True,
            )
        )
    try:
        printed = [process.communicate(timeout=200)[0] for process in started]
    finally:
        for process in started:
            process.kill()
    assert [process.returncode for process in started] == [0, 0]
    assert all("it differs" in each and "layer_003" in each for each in printed)
    assert_same_bits(arrays(tmp_path / "0" / "converted"), arrays(tiny_folder("llama")))
    assert not list((tmp_path / "1").iterdir())
