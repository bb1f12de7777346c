"""The savings that only a single CPU device makes, against the one fused program that a mesh runs."""

import shutil

import numpy as np
import pytest

import jaxfill
from jaxfill import edits
from jaxfill.models import model as model_module
from jaxfill.models import stepwise
from tests.scale.workloads import assert_same_arrays
from tests.tiny import random_ids

FIRST, SECOND = random_ids(9, seed=1), random_ids(11, seed=2)
# One is a prefix of another, which padding could make look the same.
PROMPTS = [FIRST, SECOND, FIRST, FIRST, SECOND, np.append(FIRST, 0), SECOND, FIRST]
VECTORS = np.random.default_rng(0).standard_normal((1, len(PROMPTS), 32))
EDIT = edits.shift(VECTORS, layers=[2])


@pytest.fixture
def shapes(monkeypatch):
    """Makes every saving worth it on a tiny model, and lists the rows and positions that each layer is given."""
    monkeypatch.setattr(stepwise, "_WORTH_SHARING", 1)
    monkeypatch.setattr(model_module, "_WORTH_A_SHAPE", 1)
    seen, run = [], stepwise.run_stack_in_place

    def noting(stack, layer, state, the_pass):
        seen.append(state.hidden.shape[:2])
        return run(stack, layer, state, the_pass)

    monkeypatch.setattr(stepwise, "run_stack_in_place", noting)
    return seen


def test_rows_share_the_layers_before_their_edits(tiny_model, shapes):
    asked = {"edits": EDIT, "residuals": True, "positions": [[0, -1]] * 7 + [[3, -1]]}
    ours = tiny_model("llama").run(PROMPTS, **asked)
    assert shapes == [(4, 12), (4, 12), (8, 12), (8, 12)]
    assert_same_arrays(ours, tiny_model("llama", mesh="data=2").run(PROMPTS, **asked))


def test_rows_that_continue_a_cache_share_nothing(tiny_model, shapes):
    model = tiny_model("llama")
    logits = model.run([FIRST] * 8, cache=model.run(PROMPTS, edits=EDIT).cache, positions=-1).logits
    assert shapes[4:] == [(8, 12)] * 4
    assert len(np.unique(np.asarray(logits)[:, 0, 0])) == 8


@pytest.mark.parametrize("mesh", [None, "data=2"])
def test_the_same_tokens_are_generated_without_keeping_a_cache(tiny_model, mesh):
    model = tiny_model("llama", mesh=mesh)
    free = model.generate(PROMPTS, edits=EDIT, max_tokens=5, stop=()).tokens
    for options in (
        {"max_tokens": 1},
        {"max_tokens": 5},
        {"max_tokens": 5, "stop": [free[0][1], free[1][4]]},
    ):
        kept, dropped = (model.generate(PROMPTS, edits=EDIT, cache=on, **options) for on in (True, False))
        assert dropped.tokens == kept.tokens and dropped.cache is None
    assert len(kept.tokens[0]) <= 2 < max(map(len, kept.tokens))


def test_a_loaded_model_does_not_change_with_its_file(tiny_folder, tmp_path):
    """A CPU device takes memory as it is if that is aligned to 64 bytes, so the header is padded to that."""
    path = shutil.copytree(tiny_folder("llama"), tmp_path / "model") / "model.safetensors"
    stored = path.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    header = stored[8:end] + b" " * (-end % 64)
    path.write_bytes(len(header).to_bytes(8, "little") + header + stored[end:])
    model = jaxfill.load(path.parent)
    before = np.array(model.run(FIRST).logits)
    with path.open("r+b") as file:
        file.seek(8 + len(header))
        file.write(bytes(len(stored) - end))
    np.testing.assert_array_equal(model.run(FIRST).logits, before)
