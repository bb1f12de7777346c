import dataclasses
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxfill
from jaxfill import JaxfillError, Lens, hub
from jaxfill.lens.torch_files import write_torch_lens
from tests.tiny import CONFIGS, random_ids, relative_error, write_checkpoint

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def lens(tiny_lens):
    return tiny_lens("llama")


@pytest.fixture
def saved(lens, tmp_path):
    lens.save(tmp_path / "lens.safetensors")
    return tmp_path / "lens.safetensors"


def test_a_saved_lens_comes_back_whole(lens, saved):
    loaded = Lens.load(saved)
    np.testing.assert_equal(loaded.jacobians, lens.jacobians)
    assert (loaded.provenance, loaded.target_layer) == (lens.provenance, 3)
    assert loaded.split_half_errors() == pytest.approx(lens.split_half_errors(), rel=2e-3)


def test_a_lens_of_format_1_opens_and_still_recognises_its_model(tiny_model):
    lens = jaxfill.fit(tiny_model("llama"), random_ids(2, 24), max_tokens=24, skip_first=4)
    stored = Lens.load(STORED / "format-1.safetensors", tiny_model("llama"))
    assert stored.provenance.prompt_hashes == lens.provenance.prompt_hashes
    # A renamed config field would silently stop being compared.
    assert stored.provenance.fingerprint.config.keys() <= lens.provenance.fingerprint.config.keys()
    assert relative_error(stored.jacobians[1], lens.jacobians[1]) < 1e-5


@pytest.mark.parametrize("name", ["lens.safetensors", "lens.pt"])
def test_large_entries_survive_and_non_finite_ones_are_refused(lens, tmp_path, name):
    dataclasses.replace(lens, jacobians={0: np.full((32, 32), 1e5, np.float32)}, contrasts={}).save(
        tmp_path / name
    )
    assert (Lens.load(tmp_path / name).jacobians[0] == 1e5).all()
    with pytest.raises(JaxfillError, match="not finite"):
        dataclasses.replace(lens, jacobians={0: np.full((32, 32), np.nan)}).save(tmp_path / name)
    assert (Lens.load(tmp_path / name).jacobians[0] == 1e5).all()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-8192] + bytes(4096) + data[-4096:],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[:-100],
        lambda data: data.replace(b'target_layer\\":3', b'target_layer\\":2'),
        lambda data: data.replace(b'"jacobians.1":', b'"jacobians.7":'),
        lambda data: b"",
    ],
)
def test_damage_is_caught(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(JaxfillError, match="damaged|not a readable lens"):
        Lens.load(saved)


def test_foreign_newer_and_missing_files_are_named(saved, tiny_folder, tmp_path):
    with safe_open(saved, "numpy") as file:
        save_file(load_file(saved), tmp_path / "newer", file.metadata() | {"version": "2"})
    for path, message in [
        (tmp_path / "newer", "format 2"),
        (tiny_folder("llama") / "model.safetensors", "not a jaxfill lens"),
        (tmp_path, "is a folder"),
        (str(tmp_path / "absent" / "lens"), "no lens file"),
    ]:
        with pytest.raises(JaxfillError, match=message):
            Lens.load(path)


def round_to(*dtypes):
    def change(tensors):
        for dtype in dtypes:
            tensors.update({name: tensor.astype(dtype) for name, tensor in tensors.items()})

    return change


def nudge_one_matrix(tensors):
    tensors["model.layers.2.self_attn.q_proj.weight"] += 1e-3


@pytest.mark.parametrize(
    "change", [round_to(np.float16), round_to(ml_dtypes.bfloat16), round_to(np.float16, ml_dtypes.bfloat16)]
)
def test_the_same_model_in_another_dtype_is_accepted(saved, tmp_path, change):
    model = jaxfill.load(write_checkpoint(tmp_path / "copy", CONFIGS["llama"], change=change), stream=True)
    assert Lens.load(saved, model).layers == [0, 1, 2]


@pytest.mark.parametrize("name", ["lens.safetensors", "exported.pt"])
@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"seed": 1}, "weights differ"),
        ({}, {"change": nudge_one_matrix}, "weights differ in layers.2.self_attn.q_proj"),
        ({"rope_theta": 500.0}, {}, "attention.rope.theta is 1000.0 in one and 500.0"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {}, "attention.rope.scaling"),
        ({"num_hidden_layers": 5}, {}, "layers is 4 in one and 5"),
    ],
)
def test_another_model_of_the_same_width_is_refused(lens, tmp_path, name, config, options, message):
    lens.save(tmp_path / name)
    model = jaxfill.load(
        write_checkpoint(tmp_path / "other", CONFIGS["llama"] | config, **options), stream=True
    )
    with pytest.raises(JaxfillError, match=message):
        Lens.load(tmp_path / name, model)
    with pytest.raises(JaxfillError, match=message):
        jaxfill.read(model, "The river", lens)


def test_a_published_lens_loads_and_is_checked_by_shape(reference_data, tiny_model):
    lens = Lens.load(reference_data / "lenses" / "lens_100.pt")
    assert (lens.provenance.prompts, lens.jacobians[0].shape, lens.split_half_errors()) == (
        100,
        (288, 288),
        {},
    )
    with pytest.raises(JaxfillError, match="288 by 288"):
        lens.bound_to(tiny_model("llama"))


def test_a_hub_repository_gives_the_lens_that_is_named_for_the_model(
    lens, tiny_folder, tmp_path, monkeypatch
):
    name = "tiny/jlens/Salesforce-wikitext/Tiny-1B_jacobian_lens.pt"
    write_torch_lens(tmp_path / name, lens.jacobians, n_prompts=4, metadata={})
    monkeypatch.setattr(hub, "list_files", lambda repo: [name, name.replace("1B", "1B-Base")])
    monkeypatch.setattr(hub, "download", lambda repo, filename: tmp_path / filename)
    monkeypatch.setattr(hub, "model_folder", lambda name, **_: tiny_folder("llama"))
    loaded = Lens.load("neuronpedia/jacobian-lens", jaxfill.load("maker/Tiny-1B"))
    assert loaded.target_layer == 3
    assert relative_error(loaded.jacobians[0], lens.jacobians[0]) < 1e-3
    for other in ("maker/Tiny-1B-Base", "maker/Tiny-1B@step1000"):
        with pytest.raises(JaxfillError, match="names differ"):
            Lens.load(tmp_path / name, jaxfill.load(other))


def test_a_published_lens_may_store_the_identity_but_not_a_deeper_models_layer(lens, tiny_model):
    assert Lens(lens.jacobians | {3: np.eye(32)}, -1).bound_to(tiny_model("llama")).layers == [0, 1, 2]
    with pytest.raises(JaxfillError, match="the model has 4 layers"):
        Lens(lens.jacobians | {3: lens.jacobians[2]}, -1).bound_to(tiny_model("llama"))


def test_a_tilde_means_the_home_folder(lens, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lens.save("~/lens")
    assert (tmp_path / "lens").is_file()
