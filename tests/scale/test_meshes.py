"""Eight simulated devices against one."""

import jax
import numpy as np
import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.lens.chunks import Chunks
from jaxfill.models import edits
from jaxfill.models.mesh import parse_mesh, take_rows
from tests.scale import workloads
from tests.scale.workloads import PROMPTS, assert_same_arrays
from tests.tiny import relative_error

ALL_AXES = "expert=2,tensor=2,data=2"
# These pad both the 32 rows and the 19 positions. By default, each is one chunk.
UNEVEN_CHUNKS = Chunks(row_chunks=3, rows=12, position_chunks=4, positions=5)
CASES = [
    ("kimi", "expert=8"),
    ("lopsided", "expert=8"),
    ("kimi", ALL_AXES),
    ("lopsided", ALL_AXES),
    ("dense", "tensor=4,data=2"),
]


@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_edited_outputs_equal_those_of_one_device(loaded, name, mesh):
    assert_same_arrays(workloads.outputs(loaded(name, mesh=mesh)), workloads.outputs(loaded(name)))


@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_generations_equal_those_of_one_device(loaded, name, mesh):
    workloads.assert_same_generation(loaded(name, mesh=mesh), loaded(name))


@pytest.mark.parametrize(("name", "mesh"), [case for case in CASES if ALL_AXES not in case])
def test_jacobians_equal_those_of_one_device(loaded, name, mesh):
    workloads.assert_same_lens(loaded(name, mesh=mesh), loaded(name))


def test_the_lopsided_model_sends_every_token_to_the_same_experts(loaded):
    chosen = workloads.outputs(loaded("lopsided", mesh="expert=8")).experts
    assert set(np.unique(chosen)) == {-1, 0, 1, 2}


def test_gradients_through_a_run_equal_those_of_one_device(loaded):
    def gradient(model):
        def energy(vector):
            out = model.run(PROMPTS, edits=edits.shift(vector, layers=[0]), positions=-1, cache=False)
            return (out.logits**2).sum()

        return jax.grad(energy)(np.linspace(-1, 1, 32, dtype=np.float32))

    assert_same_arrays(gradient(loaded("kimi", mesh=ALL_AXES)), gradient(loaded("kimi")))


def test_readings_of_one_prompt_equal_those_of_one_device(loaded):
    def reading(model):
        return jaxfill.read(model, "The river runs.", workloads.lens(model), track="the").to_json()

    assert reading(loaded("dense", mesh="tensor=4,data=2")) == reading(loaded("dense"))


def test_the_cache_is_split_by_batch_and_head(loaded):
    generated = loaded("dense", mesh=ALL_AXES).generate(PROMPTS[:2], max_tokens=2, stop=())
    for stored in generated.cache.entries.values():
        layers, _, capacity, _, dim = stored.shape
        assert stored.addressable_shards[0].data.shape == (layers, 1, capacity, 1, dim)


def test_a_lone_token_is_looked_up_in_a_split_table(loaded):
    model = loaded("dense", mesh=ALL_AXES)
    table = model.decoder.embedding.tokens.weight
    row = jax.jit(take_rows, static_argnums=2)(table, np.array([[300]]), model.mesh)
    np.testing.assert_array_equal(row, np.asarray(table)[None, None, 300])


@pytest.mark.parametrize("name", ["kimi", "lopsided"])
def test_jacobians_depend_on_neither_the_mesh_nor_the_chunks(loaded, monkeypatch, name):
    expected = workloads.lens(loaded(name))
    monkeypatch.setattr("jaxfill.lens.fit.choose_chunks", lambda *_: UNEVEN_CHUNKS)
    chunked = jaxfill.fit(loaded(name, mesh=ALL_AXES), PROMPTS, skip_first=4)
    assert_same_arrays(dict(chunked.jacobians), dict(expected.jacobians))


def test_a_chunked_bfloat16_fit_is_within_rounding_of_float32(loaded, monkeypatch):
    expected = workloads.lens(loaded("dense"))
    monkeypatch.setattr("jaxfill.lens.fit.choose_chunks", lambda *_: UNEVEN_CHUNKS)
    rounded = jaxfill.fit(loaded("dense", dtype="bfloat16"), PROMPTS, skip_first=4)
    for layer in expected.layers:
        assert 1e-4 < relative_error(rounded.jacobians[layer], expected.jacobians[layer]) < 0.05


def test_a_mesh_is_read_whatever_its_case_and_spacing():
    assert parse_mesh(" Tensor = 2, EXPERT=4") == {"data": 1, "expert": 4, "tensor": 2}


@pytest.mark.parametrize(
    ("mesh", "complaint"),
    [
        ("model=2", "Cannot read the mesh"),
        ("data=2,data=2", "Cannot read the mesh"),
        ("expert=0", "Cannot read the mesh"),
        ("8", "Cannot read the mesh"),
        ("expert=16", "needs 16 devices, but JAX finds 8"),
        ("expert=3", "does not divide 16 experts"),
    ],
)
def test_a_wrong_mesh_is_refused(folders, mesh, complaint):
    with pytest.raises(JaxfillError, match=complaint):
        jaxfill.load(folders["kimi"], mesh=mesh)
