"""Models and lenses in a bucket, on a real S3 server."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxfill
from jaxfill import JaxfillError, Lens, files
from jaxfill.checkpoints import ranges
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.checkpoints.ends import load_ends
from jaxfill.checkpoints.safetensors_files import TensorFile
from jaxfill.errors import StorageError
from jaxfill.lens.saved_fit import SavedFit
from tests import tiny
from tests.bucket import SECRET, upload
from tests.checkpoints.stored import arrays, assert_same_bits

SHORT = {"prompts": 4, "max_tokens": 24, "skip_first": 4}


def one_layer(family, folder, **options):
    depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    return tiny.write_checkpoint(folder, tiny.CONFIGS[family] | depth, **options)


def fuse_experts(stored):
    def take(name):
        found = [key for key in stored if key.endswith(f".{name}.weight") and ".experts." in key]
        return np.stack([stored.pop(key) for key in sorted(found, key=lambda key: int(key.split(".")[5]))])

    gate, up, down = map(take, ("gate_proj", "up_proj", "down_proj"))
    stored["model.layers.0.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
    stored["model.layers.0.mlp.experts.down_proj"] = down


@pytest.mark.parametrize(
    ("family", "change"),
    [("gpt2", None), ("gpt_neox", None), ("qwen3_moe", None), ("qwen3_moe", fuse_experts)],
)
def test_a_hugging_face_folder_reads_as_it_does_from_a_disk(family, change, bucket, tmp_path):
    folder = one_layer(family, tmp_path, **{"change": change} if change else {})
    assert_same_bits(arrays(upload(folder, f"{bucket}/my model@2")), arrays(folder))


@pytest.mark.parametrize("shape", [(1001,), (101, 13), (7, 21, 9)])
def test_a_slice_fetches_only_its_rows(shape, bucket, s3_server, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "REQUEST_BYTES", 700)
    array = np.random.default_rng(0).standard_normal(shape).astype(ml_dtypes.bfloat16)
    save_file({"first": np.ones(999, np.float32), "second": array}, tmp_path / "weights")
    remote = TensorFile(files.path(upload(tmp_path, bucket)) / "weights").array("second")
    for part in (slice(None), slice(2, 5), slice(-2, 5000)):
        index, before = (part,) * len(shape), s3_server.sent
        np.testing.assert_array_equal(remote[index], array[index])
        assert s3_server.sent - before == array[index[: max(len(shape) - 1, 1)]].nbytes


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(size, bucket, tiny_folder):
    weights = files.path(f"{bucket}/model.safetensors")
    weights.write_bytes((tiny_folder("llama") / weights.name).read_bytes()[:size])
    with pytest.raises(JaxfillError, match=f"{weights} is damaged or incomplete"):
        TensorFile(weights)


def test_a_conversion_from_bucket_to_bucket_is_read_by_range_and_repaired(bucket, s3_server, tmp_path, cli):
    folder = one_layer("llama", tmp_path)
    source, out = upload(folder, f"{bucket}/source"), f"{bucket}/out"
    s3_server.requests.clear()
    assert cli("convert", "--model", source, "--out", f"{out}/")[0] == 0
    files.remove(files.path(f"{out}/layer_000/layers.0.mlp.up_proj.weight/c.0.0"))
    with pytest.raises(JaxfillError, match="the file is missing"):
        open_checkpoint(out)
    assert jaxfill.convert(source, out).written == ("layer_000",)
    assert_same_bits(arrays(out), arrays(folder))
    fetched = [
        asked
        for method, path, asked in s3_server.requests
        if method == "GET" and path.endswith((".0", "tensors"))
    ]
    assert fetched and all(fetched)
    np.testing.assert_array_equal(load_ends(source).rows([7]), load_ends(folder).rows([7]))
    assert open_checkpoint(out).tokenizer.encode("A text") == open_checkpoint(folder).tokenizer.encode(
        "A text"
    )
    assert SECRET not in files.path(f"{out}/jaxfill.json").read_text()
    with pytest.raises(JaxfillError, match="holds other files"):
        jaxfill.convert(folder, bucket)


def test_a_fit_resumes_from_its_state_and_its_lens_is_exported(
    bucket, tiny_model, tiny_lens, monkeypatch, cli, caplog
):
    model, out = tiny_model("llama"), f"{bucket}/lens.safetensors"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SavedFit, "finish", lambda *_: 1 / 0)
        jaxfill.fit(model, out=out, **SHORT)
    caplog.set_level("INFO", "jaxfill")
    jaxfill.fit(model, out=out, **SHORT)
    assert "lens.safetensors.partial already holds" in caplog.text
    np.testing.assert_equal(Lens.load(out, model).jacobians, tiny_lens("llama").jacobians)
    assert cli("export", "--lens", out, "--out", f"{bucket}/lens.pt")[0] == 0
    assert Lens.load(f"{bucket}/lens.pt", model).layers == [0, 1, 2]
    assert sorted(files.path(bucket).sizes()) == ["lens.pt", "lens.safetensors"]
    with pytest.raises(JaxfillError, match="There is no lens file"):
        Lens.load(f"{bucket}/absent/lens")


def test_a_state_that_cannot_be_fetched_is_not_thrown_away_as_damaged(
    bucket, tiny_lens, s3_server, monkeypatch
):
    saved = SavedFit(f"{bucket}/lens")
    tiny_lens("llama").save(saved.state)
    monkeypatch.setattr(type(saved.state), "exists", lambda _: True)
    s3_server.refusing = True
    with pytest.raises(StorageError):
        saved.stored(lambda *_: None, overwrite=True)


@pytest.mark.parametrize(
    "command",
    [
        "convert --model MODEL --out URL",
        "convert --model URL --out out",
        "fit --model MODEL --out URL",
        "tune --model MODEL --out URL",
        "merge a b --out URL",
        "export --lens a --out URL",
        "read --model MODEL --prompt a --html URL",
        "read --model MODEL --prompt a --lens URL",
        "read --model URL --prompt a",
    ],
)
def test_no_flag_makes_a_folder_of_a_url_or_shows_its_password(
    command, cli, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    meanings = {"MODEL": tiny_folder("llama"), "URL": "s3://me:hunter2/x@bucket/lens.pt"}
    status, _, errors = cli(*(meanings.get(word, word) for word in command.split()))
    assert (status, "cannot hold credentials" in errors, "hunter2" in errors) == (1, True, False)
    assert not list(tmp_path.iterdir())
