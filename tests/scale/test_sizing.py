"""The default mesh, and refusing a model that cannot fit."""

import json

import jax.numpy as jnp
import pytest

import jaxfill
from jaxfill import hub
from jaxfill.checkpoints import loading
from jaxfill.checkpoints.sizing import Devices, choose_setup
from jaxfill.errors import JaxfillError
from jaxfill.models.mesh import describe_mesh, parse_mesh
from jaxfill.models.placement import Placement
from jaxfill.planning.counting import shapes_from_config
from tests.tiny import CONFIGS

GB = 10**9


@pytest.fixture
def choose(reference_data):
    def run(name, count, gigabytes, *, dtype=jnp.bfloat16, mesh=None, stream=False, platform="gpu"):
        host = shapes_from_config(reference_data / "configs" / f"{name}.json")
        devices = Devices(count, gigabytes * GB, platform)
        return describe_mesh(choose_setup(name, host, dtype, mesh and parse_mesh(mesh), stream, devices).mesh)

    return run


@pytest.mark.parametrize(
    ("name", "count", "gigabytes", "mesh"),
    [
        ("Qwen3-8B", 8, 60, "data=8"),
        ("Qwen3-8B", 8, 20, "data=4,tensor=2"),  # Its 16 GB of weights fit on one, but a fit would not.
        ("Qwen3-8B", 1, 20, "data=1"),  # Loaded all the same, for reading.
        ("Qwen3-30B-A3B", 8, 60, "data=4,expert=2"),
        ("Kimi-K2-Thinking", 8, 105, "expert=8"),
        ("Kimi-K2-Thinking", 32, 60, "data=2,expert=16"),
        ("DeepSeek-V2", 64, 16, "expert=32,tensor=2"),  # 64 does not divide its 160 experts.
    ],
)
def test_the_default_mesh_is_the_least_split_with_room_for_a_fit(choose, name, count, gigabytes, mesh):
    assert choose(name, count, gigabytes) == mesh


def test_a_cpu_uses_one_device_and_its_devices_share_memory(choose):
    assert choose("Qwen3-8B", 8, 60, platform="cpu") == "data=1"
    with pytest.raises(JaxfillError, match=r"7\.5 GB is free"):
        choose("Qwen3-8B", 8, 60, platform="cpu", mesh="data=8")


@pytest.mark.parametrize(
    ("name", "count", "gigabytes", "options", "advice"),
    [
        ("Qwen3-8B", 1, 24, {"dtype": jnp.float32}, "fit with --dtype=bfloat16 or --dtype=float32 --stream"),
        ("Kimi-K2-Thinking", 8, 105, {"mesh": "expert=2"}, "fit with --mesh=expert=8 --dtype=bfloat16 or"),
        ("Kimi-K2-Thinking", 1, 60, {}, r"fit with --dtype=bfloat16 --stream\."),
        ("Kimi-K2-Thinking", 1, 16, {"stream": True}, "Even --stream needs more"),
    ],
)
def test_a_refusal_names_what_would_work(choose, name, count, gigabytes, options, advice):
    with pytest.raises(JaxfillError, match=f"{name} does not fit.*{advice}"):
        choose(name, count, gigabytes, **options)


def test_load_uses_and_logs_the_default_mesh_of_accelerators(folders, monkeypatch, caplog):
    monkeypatch.setattr(loading, "devices_present", lambda: Devices(2, GB, "gpu"))
    with caplog.at_level("INFO", "jaxfill"):
        model = jaxfill.load(folders["dense"], stream=True)
    assert describe_mesh(model.mesh.shape) == "data=2"
    assert "--mesh=data=2" in caplog.text


def test_load_refuses_before_reading_a_weight(folders, monkeypatch):
    monkeypatch.setattr(loading, "free_memory", lambda device: 100_000)
    monkeypatch.setattr(Placement, "shardings", lambda *_: pytest.fail("A weight was being placed."))
    with pytest.raises(JaxfillError, match="does not fit.*100 kB is free"):
        jaxfill.load(folders["kimi"])


def test_load_refuses_before_downloading_weights(tmp_path, monkeypatch):
    huge = CONFIGS["llama"] | {"hidden_size": 2**20, "intermediate_size": 2**22}
    (tmp_path / "config.json").write_text(json.dumps(huge))

    def model_folder(name, weights=True):
        assert not weights
        return tmp_path

    monkeypatch.setattr(hub, "model_folder", model_folder)
    with pytest.raises(JaxfillError, match="some/model does not fit"):
        jaxfill.load("some/model")
