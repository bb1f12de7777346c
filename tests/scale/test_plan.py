"""`jaxfill plan`, against transformers, published totals and real files."""

import json

import jax
import numpy as np
import pytest
from safetensors import safe_open

from jaxfill.errors import JaxfillError
from jaxfill.planning import counting
from jaxfill.planning.hardware import GPUS, parse_hardware, speeds_of
from jaxfill.planning.plan import plan
from tests.scale import workloads
from tests.tiny import CONFIGS


def _parameters(path):
    return counting.parameters(counting.all_weights(counting.shapes_from_config(path)))


def test_every_real_config_has_the_parameters_of_transformers_class(reference_data):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    paths = sorted((reference_data / "configs").glob("*.json"))
    assert len(paths) >= 17
    for path in paths:
        settings = json.loads(path.read_text())
        settings = settings.get("text_config", settings)
        kind = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
        for key in ("auto_map", "quantization_config"):
            settings.pop(key, None)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(kind, **settings)
            )
        # The router's bias is learned and stored, but transformers holds it as a buffer.
        biases = [buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
        assert _parameters(path) == sum(each.numel() for each in [*model.parameters(), *biases]), path.name


@pytest.mark.parametrize(
    ("name", "billions", "active_billions"),
    [
        ("DeepSeek-V3", 671, 37),
        ("DeepSeek-V2", 236, 21),
        ("Qwen3-30B-A3B", 30.5, 3.3),
        ("Qwen3-8B", 8.2, 8.2),
        ("Llama-3.2-1B", 1.23, 1.23),
    ],
)
def test_totals_are_the_published_ones(reference_data, name, billions, active_billions):
    made = plan(reference_data / "configs" / f"{name}.json", "8xH200")
    assert made.parameters == pytest.approx(billions * 1e9, rel=0.005)
    assert made.active_parameters == pytest.approx(active_billions * 1e9, rel=0.02)


def test_disk_figures_are_those_of_real_files(folders, loaded, tmp_path):
    def tensor_bytes(path):
        with safe_open(path, "flax") as file:
            return sum(file.get_tensor(name).nbytes for name in file.keys() if not name.endswith("_shape"))  # noqa: SIM118

    disk = plan(folders["kimi"], "cpu").disk
    assert disk.download == pytest.approx(tensor_bytes(folders["kimi"] / "model.safetensors"), rel=0.002)
    workloads.lens(loaded("kimi")).save(tmp_path / "lens.safetensors")
    assert disk.lens == tensor_bytes(tmp_path / "lens.safetensors")


@pytest.mark.parametrize("name", ["kimi", "dense"])
def test_the_cache_figure_is_that_of_a_real_cache(folders, loaded, name):
    cache = workloads.outputs(loaded(name)).cache
    real = sum(stored.nbytes for stored in jax.tree.leaves(cache.entries)) // (3 * cache.capacity)
    assert plan(folders[name], "cpu").memory.cache_per_token == real


def test_kimi_is_resident_on_eight_h200s_and_streams_on_one_h100(reference_data):
    path = reference_data / "configs" / "Kimi-K2-Thinking.json"
    pod, card, laptop = (plan(path, devices) for devices in ("8xH200", "H100", "RTX4090"))
    assert (pod.mesh, pod.stream, pod.can_fit) == ("expert=8", False, True)
    assert (card.mesh, card.stream, card.can_fit) == ("data=1", True, True)
    assert (laptop.can_run, laptop.estimated_seconds_per_token) == (False, None)
    # 60 layers of 384 experts, each 3 matrices at 4.5 bits, and 11.7 billion weights in bfloat16.
    assert pod.disk.download == pytest.approx(60 * 384 * 3 * 2048 * 7168 * 4.5 / 8 + 2 * 11.7e9, rel=0.002)
    # A streamed token reads 8 experts a layer and the blocks' 9.4 billion other weights, at 3 GB/s.
    read = 60 * 8 * 3 * 2048 * 7168 * 4.5 / 8 + 2 * 9.4e9
    assert card.estimated_seconds_per_token == pytest.approx(read / 3e9, rel=0.01)


def test_the_fit_estimate_follows_the_operation_count(reference_data):
    one, eight = (plan(reference_data / "configs" / "Qwen3-8B.json", each) for each in ("H200", "8xH200"))
    embed, width, attention = 4096, 12288, 2 * 4096 * (4096 + 1024)
    operations = 35 * 111 * 2 * embed * (embed * (width + embed) + attention)
    assert one.estimated_fit_seconds_per_prompt == pytest.approx(operations / (989e12 / 2), rel=0.03)
    assert eight.estimated_fit_seconds_per_prompt == pytest.approx(one.estimated_fit_seconds_per_prompt / 8)


@pytest.mark.parametrize(
    ("spec", "name"),
    [("8xH100", "8xH100"), (" 8 X h100 ", "8xH100"), ("2×a100_80", "2xA100-80GB"), ("rtx 4090", "1xRTX4090")],
)
def test_devices_are_read_however_they_are_written(spec, name):
    assert parse_hardware(spec).name == name


@pytest.mark.parametrize("spec", ["", "8x", "A100", "0xH100", "99999xH100", "2xcpu", "8xTPU"])
def test_unknown_devices_are_refused_with_the_choices(spec):
    with pytest.raises(JaxfillError, match="A100-40GB, A100-80GB"):
        parse_hardware(spec)


def test_cards_are_known_by_their_drivers_names():
    assert speeds_of("NVIDIA A100-SXM4-80GB") == GPUS["A100-80GB"][1]
    assert speeds_of("NVIDIA GeForce RTX 4090") == GPUS["RTX4090"][1]
    assert speeds_of("TPU v5e") is None


def test_the_command_needs_only_a_config(cli, tmp_path, folders):
    (tmp_path / "only.json").write_text(json.dumps(CONFIGS["gemma2"]))
    with safe_open(folders["dense"] / "model.safetensors", "numpy") as file:
        count = sum(np.size(file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    status, printed, _ = cli("plan", "--model", tmp_path / "only.json", "--devices", "2xH100")
    assert status == 0
    for expected in (
        f"{count:,} parameters",
        "--mesh=data=2",
        "decoded token",
        "estimates, not measurements",
    ):
        assert expected in printed
    status, printed, _ = cli("plan", "--model", tmp_path / "only.json", "--json")
    assert (status, json.loads(printed)["parameters"], json.loads(printed)["mesh"]) == (0, count, "data=1")


def test_the_command_names_a_missing_config(cli, tmp_path):
    status, _, complaint = cli("plan", "--model", tmp_path / "absent.json")
    assert status == 1
    assert "Cannot read" in complaint and "absent.json" in complaint
