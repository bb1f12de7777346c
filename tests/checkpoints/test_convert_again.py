"""Conversions that are killed, repeated, damaged or pointed at the wrong folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from jaxfill.checkpoints import zarr_arrays
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.checkpoints.convert import convert
from jaxfill.errors import JaxfillError
from tests.checkpoints.stored import arrays, assert_same_bits
from tests.killing import room_for
from tests.tiny import CONFIGS, write_checkpoint

ROOT = Path(__file__).parents[2]
CONFIG = CONFIGS["kimi_k2"] | {"num_hidden_layers": 2}
SLAB = "layer_001/layers.1.mlp.experts.up_proj.weight/c.0.0.0"

KILLED_IN_LAYER_1 = """
import os, runpy, signal
from jaxfill.checkpoints import zarr_arrays

def write_then_die(folder, *arguments, write=zarr_arrays.write_slab):
    written = write(folder, *arguments)
    if folder.name.startswith("layers.1.mlp.experts"):
        os.kill(os.getpid(), signal.SIGKILL)
    return written

zarr_arrays.write_slab = write_then_die
runpy.run_path("conversion/convert_hf.py", run_name="__main__")
"""


def python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".jaxfill.lock")
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), CONFIG)


@pytest.fixture(scope="module")
def pristine(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("pristine")).folder


@pytest.fixture
def out(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "out")


def test_a_killed_conversion_never_opens_and_resumes_to_the_same_files(source, tmp_path):
    killed = python(KILLED_IN_LAYER_1, "--model", source, "--out", tmp_path / "out", "--quantize", "int4")
    assert killed.returncode == -signal.SIGKILL
    assert "absl" not in killed.stderr
    with pytest.raises(JaxfillError, match="has not finished"):
        open_checkpoint(tmp_path / "out")
    resumed, whole = (convert(source, tmp_path / name, quantize="int4") for name in ("out", "whole"))
    assert resumed.written == ("layer_001",)
    assert resumed.errors == whole.errors
    ours, theirs = snapshot(resumed.folder), snapshot(whole.folder)
    assert ours.keys() == theirs.keys()
    differing = {path.name for path in ours if ours[path][0] != theirs[path][0]}
    assert differing <= {"_CHECKPOINT_METADATA", "commit_success.txt"}  # Orbax notes the time and path there.


def test_opening_imports_neither_orbax_nor_a_buckets_libraries(pristine):
    program = (
        "import sys, jaxfill; jaxfill.load(sys.argv[1], stream=True); "
        "print([name for name in ('orbax.checkpoint', 'tensorstore', 'upath') if name in sys.modules])"
    )
    assert python(program, pristine).stdout.strip() == "[]"


def test_repeating_a_finished_conversion_changes_nothing_even_from_a_copy(source, out, tmp_path, cli):
    before = snapshot(out)
    assert convert(source, out).written == ()
    status, printed, _ = cli("convert", "--model", shutil.copytree(source, tmp_path / "copy"), "--out", out)
    assert (status, "is complete" in printed) == (0, True)
    assert snapshot(out) == before


def edit_one_neuron(stored):
    stored["model.layers.1.mlp.experts.9.up_proj.weight"][17] = 0


@pytest.mark.parametrize(
    ("config", "options", "quantize", "message"),
    [
        (CONFIG, {"seed": 1}, None, "conversion of .*source.*weights differ"),
        (CONFIG, {"change": edit_one_neuron}, None, r"differ in layers\.1\.mlp\.experts\.up_proj"),
        (CONFIG | {"rope_theta": 5.0}, {}, None, "theta"),
        (CONFIG | {"eos_token_id": 7}, {}, None, "differ in config.json"),
        (CONFIG, {}, "int4", "without --quantize"),
    ],
)
def test_another_source_or_setting_is_refused(config, options, quantize, message, out, tmp_path):
    before = snapshot(out)
    with pytest.raises(JaxfillError, match=message):
        convert(write_checkpoint(tmp_path / "other", config, **options), out, quantize=quantize)
    assert snapshot(out) == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "noticed_by"),
    [
        (Path.unlink, open_checkpoint),
        (lambda path: os.truncate(path, 100), open_checkpoint),
        (lambda path: shutil.rmtree(path.parents[1]), open_checkpoint),
        (flip_a_bit, arrays),
    ],
)
def test_damage_is_named_and_converting_again_repairs_it(harm, noticed_by, source, out):
    harm(out / SLAB)
    with pytest.raises(JaxfillError, match=r"layer_001.* is damaged"):
        noticed_by(out)
    assert convert(source, out).written == ("layer_001",)
    assert_same_bits(arrays(out), arrays(source))


def test_a_write_that_went_wrong_is_caught_by_reading_it_back(source, tmp_path, monkeypatch):
    def write_other_numbers(folder, layout, number, values, write=zarr_arrays.write_slab):
        return write(folder, layout, number, values[::-1])

    monkeypatch.setattr(zarr_arrays, "write_slab", write_other_numbers)
    with pytest.raises(JaxfillError, match="checksum differs"):
        convert(source, tmp_path)
    assert not (tmp_path / "jaxfill.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values.update(version=2, parts=[]), "version 2.*Upgrade jaxfill"),
        (lambda values: values.update(format="other"), "not the manifest"),
        (lambda values: values.pop("source"), "damaged at source"),
        (lambda values: values.update(quantize="int4"), "does not match its checksum"),
        (
            lambda values: (values.pop("checksum"), values["parts"].pop("layer_001")),
            r"layers\.1\.\S+ is missing",
        ),
        (lambda values: values["parts"].update({"..": values["parts"]["ends"]}), r"damaged at parts\.\.\."),
        (lambda values: values["parts"]["ends"]["tensors"].update({"/etc": {}}), "damaged at .*/etc"),
        (
            lambda values: values["parts"]["ends"]["tensors"]["norm.weight"]["files"].update(
                {"a/../../b": 1}
            ),
            "at .*a/",
        ),
        (lambda values: values["source"]["small_files"].update({"../config.json": 1}), "damaged at source"),
    ],
)
def test_a_manifest_that_cannot_be_used_gets_a_clear_message(change, message, out):
    values = json.loads((out / "jaxfill.json").read_bytes())
    change(values)
    (out / "jaxfill.json").write_text(json.dumps(values))
    with pytest.raises(JaxfillError, match=message):
        open_checkpoint(out)


def test_a_manifest_of_the_first_release_opens_and_counts_as_complete(source, out):
    values = json.loads((out / "jaxfill.json").read_bytes())
    del values["checksum"]
    for part in values["parts"].values():
        for tensor in part["tensors"].values():
            del tensor["chunk_crc32c"]
    (out / "jaxfill.json").write_text(json.dumps(values))
    assert_same_bits(arrays(out), arrays(source))
    assert convert(source, out).written == ()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_changed_small_file_is_named_and_converting_again_repairs_it(name, source, out):
    (out / name).write_bytes((out / name).read_bytes().replace(b"1", b"3", 1))
    with pytest.raises(JaxfillError, match=f"{name} is damaged"):
        open_checkpoint(out)
    assert convert(source, out).written == ()
    assert open_checkpoint(out).host.config == open_checkpoint(source).host.config


def test_running_out_of_room_keeps_the_finished_parts(source, out):
    shutil.rmtree(out / "layer_001")
    with (
        room_for((out / "jaxfill.json").stat().st_size),
        pytest.raises(JaxfillError, match="layer_001.*Make room"),
    ):
        convert(source, out)
    assert convert(source, out).written == ("layer_001",)
    assert_same_bits(arrays(out), arrays(source))


def test_a_copy_without_its_manifest_does_not_open(out):
    (out / "jaxfill.json").unlink()
    with pytest.raises(JaxfillError, match="no jaxfill.json"):
        open_checkpoint(out)


def test_a_foreign_folder_a_file_and_the_source_are_never_touched(source, out, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*")), snapshot(tmp_path)
    for model, target, message in (
        (source, tmp_path, "holds other files"),
        (source, tmp_path / "notes.txt", "is a file"),
        (source, "", "name is empty"),
        (out, out, "the source itself"),
    ):
        with pytest.raises(JaxfillError, match=message):
            convert(model, target)
    assert (sorted(tmp_path.rglob("*")), snapshot(tmp_path)) == before


def test_two_converters_cannot_share_a_folder(source, tmp_path):
    with (
        filelock.FileLock(tmp_path / ".jaxfill.lock"),
        pytest.raises(JaxfillError, match="Another conversion"),
    ):
        convert(source, tmp_path)


def test_too_small_a_disk_is_refused_before_any_weight_is_written(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(
        free=sum(array.nbytes for array in arrays(source).values()) - 1
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(JaxfillError, match="GB free"):
        convert(source, tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
    assert convert(source, tmp_path, quantize="int4").size < usage.free


def test_a_wrong_source_gives_one_message_and_no_folder(tmp_path, cli):
    source = write_checkpoint(
        tmp_path / "source", CONFIG, change=lambda stored: stored.pop("model.norm.weight")
    )
    status, _, errors = cli("convert", "--model", source, "--out", tmp_path / "out")
    assert (status, errors.count("\n")) == (1, 1)
    assert "model.norm.weight is missing" in errors
    assert not (tmp_path / "out").exists()
