import itertools

import ml_dtypes
import numpy as np
import pytest

from jaxfill.experiments import journal


def found(folder, *stages):
    """What each stage, given as its arguments, finds in a new attempt."""
    with journal.kept_in(folder):
        return [journal.stage(*arguments).done for arguments in stages]


def write(folder, *stages):
    with journal.kept_in(folder):
        for label, count, results in stages:
            journal.stage(label, count).add(results)


def test_results_come_back_with_their_types_and_bits(tmp_path):
    results = [
        {"tuple": (1, [2.5, None]), 3: True, (4, "é"): "\ud800", "dict": {}},
        [float("inf"), -0.0, float("nan"), 2**70, 0.1 + 0.2],
        np.arange(6, dtype=np.float32).reshape(2, 3).T / 7,
        [
            np.float64(0.1),
            np.int32(-3),
            np.bool_(True),
            np.array(2.0),
            np.zeros((0, 2), int),
            np.array(["ab"]),
        ],
        np.array([1.5, -3], ml_dtypes.bfloat16),
    ]
    write(tmp_path, ("a", 9, dict(enumerate(results))))
    with np.printoptions(floatmode="unique"):
        assert repr(found(tmp_path, ("a", 9))) == repr([dict(enumerate(results))])


def test_an_object_that_would_need_a_pickle_is_refused(tmp_path):
    for result in ({1}, np.array([None])):
        with pytest.raises(TypeError, match="journal keeps JSON values"):
            write(tmp_path, ("a", 1, {0: result}))


def test_results_belong_to_their_stage_and_trials(tmp_path):
    write(tmp_path, ("a", 1, {0: "first"}), ("a", 1, {0: "second"}))
    assert found(tmp_path, ("a", 1), ("a", 1)) == [{0: "first"}, {0: "second"}]
    for other in (("b", 1), ("a", 2), ("a", 1, [[5, 6]])):
        assert found(tmp_path, other, ("a", 1)) == [{}, {}]
    assert found(None, ("a", 1)) == [{}] and journal.stage("a", 1).done == {}


@pytest.mark.parametrize("damage", [lambda text: text[:-3], lambda text: text.replace(b"old", b"olf")])
def test_a_damaged_file_costs_its_trials_and_those_that_may_rest_on_them(tmp_path, damage):
    write(tmp_path, ("a", 2, {0: "kept"}))
    write(tmp_path, ("a", 2, {1: "old"}), ("b", 1, {0: "later"}))
    (path,) = (path for path in tmp_path.iterdir() if b"old" in path.read_bytes())
    path.write_bytes(damage(path.read_bytes()))
    assert found(tmp_path, ("a", 2)) == [{0: "kept"}]
    write(tmp_path, ("a", 2, {0: "doubled", 1: "new"}))
    assert found(tmp_path, ("a", 2), ("b", 1)) == [{0: "kept", 1: "new"}, {}]


def test_each_result_is_written_once_and_slow_writes_are_spaced_out(tmp_path, monkeypatch):
    # Each look at this clock takes a second, so a write takes as long as a batch.
    monkeypatch.setattr(journal, "time", type("Clock", (), {"monotonic": itertools.count().__next__}))
    with journal.kept_in(tmp_path):
        stage = journal.stage("a", 500)
        for index in range(500):
            stage.add({index: "result"})
        written = [path.read_text() for path in tmp_path.iterdir()]
    assert "".join(written).count("result") == 500 and 5 < len(written) < 15
