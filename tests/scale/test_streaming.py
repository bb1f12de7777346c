"""Streamed weights against resident ones, and what streaming reads and holds."""

import threading

import jax
import numpy as np
import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.models import edits
from jaxfill.models.placement import Placement
from tests.scale import workloads
from tests.scale.recording import recorded_model
from tests.scale.workloads import PROMPTS, assert_same_arrays

MESHES = [None, "expert=2,tensor=2,data=2"]


@pytest.mark.parametrize("mesh", MESHES)
def test_streamed_outputs_equal_resident_ones(loaded, mesh):
    streamed = loaded("kimi", mesh=mesh, stream=True)
    assert_same_arrays(workloads.outputs(streamed), workloads.outputs(loaded("kimi")))


@pytest.mark.parametrize(("name", "mesh"), list(zip(("kimi", "lopsided"), MESHES, strict=True)))
def test_streamed_generations_equal_resident_ones(loaded, name, mesh):
    workloads.assert_same_generation(loaded(name, mesh=mesh, stream=True), loaded(name))


@pytest.mark.parametrize("mesh", MESHES)
def test_streamed_jacobians_equal_resident_ones(loaded, mesh):
    workloads.assert_same_lens(loaded("kimi", mesh=mesh, stream=True), loaded("kimi"))


def test_a_decoded_token_reads_only_the_experts_it_chose(folders, loaded):
    model, reads = recorded_model(folders["kimi"], stream=True)
    options = {"edits": workloads.EDIT, "stop": (), "temperature": 0.7}
    tokens = model.generate(PROMPTS, max_tokens=1, **options).tokens
    texts = [np.append(prompt, new) for prompt, new in zip(PROMPTS, tokens, strict=True)]
    chosen = loaded("kimi").run(texts, edits=workloads.EDIT, positions=-1, experts=True, logits=False).experts
    for layer in model.config.moe.layers:
        prefill, *decoding = reads[f"[{layer}].mlp.experts.down.packed"]
        assert len(prefill[0]) == 16
        assert sorted(row for index in decoding for row in index[0]) == np.unique(chosen[layer]).tolist()


def test_no_more_than_two_layers_are_ever_alive(loaded, monkeypatch):
    model, put_layer, layers, alive = loaded("kimi", stream=True), Placement.put_layer, [], []

    def counting(placement, part):
        assert threading.current_thread() is not threading.main_thread()
        layers.append(put_layer(placement, part))  # This reference also stands for any that a caller keeps.
        alive.append(sum(not jax.tree.leaves(layer)[0].is_deleted() for layer in layers))
        return layers[-1]

    monkeypatch.setattr(Placement, "put_layer", counting)
    workloads.outputs.__wrapped__(model)
    workloads.lens.__wrapped__(model)
    assert len(alive) == 4 + 4 + 3  # The run, and one pass each way for all the fit's prompts.
    assert max(alive) <= 2
    assert all(array.is_deleted() for array in jax.tree.leaves(layers))


def test_differentiating_a_streamed_model_is_refused(loaded):
    def energy(vector):
        return loaded("kimi", stream=True).run(PROMPTS, edits=edits.shift(vector, layers=[0])).logits.sum()

    with pytest.raises(JaxfillError, match="stream=False"):
        jax.grad(energy)(np.ones(32, np.float32))


def test_a_streamed_bfloat16_model_holds_the_weights_of_a_resident_one(folders):
    resident, streamed = (
        jaxfill.load(folders["dense"], dtype="bfloat16", mesh="data=2", stream=on) for on in (False, True)
    )
    (whole,) = resident.decoder.layers.stacks
    for layer, stack, _ in streamed.decoder.layers.walk(range(4)):
        for ours, theirs in zip(jax.tree.leaves(stack), jax.tree.leaves(whole), strict=True):
            np.testing.assert_array_equal(np.asarray(ours)[0], np.asarray(theirs)[layer], strict=True)
