import os
import pickle
import zipfile

import numpy as np
import pytest

from jaxfill import hub
from jaxfill.errors import JaxfillError
from jaxfill.lens.torch_files import find_published_lens, read_torch_lens, write_torch_lens

WIDTH = 64


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jacobians():
    rng = np.random.default_rng(0)
    return {layer: rng.normal(size=(WIDTH, WIDTH)).astype(np.float32) for layer in (300, 0, 2)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lens.pt"


@pytest.mark.parametrize(
    "name, key, count", [("lens_100.pt", "J", 100), ("ckpt_1000.pt", "jacobian_sum", 1000)]
)
def test_real_files_read_as_torch_reads_them(name, key, count, reference_data, torch):
    path = reference_data / "lenses" / name
    lens, stored = read_torch_lens(path), torch.load(path, weights_only=True)
    assert (lens.n_prompts, lens.target_layer) == (count, stored.get("target_layer"))
    assert lens.skip_first == stored.get("skip_first")
    assert list(lens.jacobians) == stored["source_layers"]
    for layer, matrix in stored[key].items():
        np.testing.assert_allclose(lens.jacobians[layer], matrix.float() / stored.get("n_done", 1), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_precision_and_stride_is_read_exactly(dtype, jacobians, path, torch):
    stack = torch.tensor(np.stack(list(jacobians.values()))).to(getattr(torch, dtype))
    views = {0: stack[0], 1: stack[1].T, 2: torch.nn.Parameter(stack[2])}
    torch.save({"J": views, "n_prompts": 7, "source_layers": [0, 1, 2], "d_model": WIDTH}, path)
    for layer, matrix in read_torch_lens(path).jacobians.items():
        np.testing.assert_array_equal(matrix, views[layer].detach().float().numpy(), strict=True)


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"n_prompts": 5, "metadata": {"model": "m", "target_layer": 3}}, (5, 3, None, {"model": "m"})),
        ({"provenance": {"n_prompts": 9, "skip_first": 4, "rules": ["r"]}}, (9, None, 4, {"rules": ["r"]})),
        ({"n_prompts": 0, "d_model": 4, "d_source": 4}, (None, None, None, {})),
    ],
)
def test_each_writer_s_notes_are_found(fields, expected, path, torch):
    torch.save({"J": {0: torch.eye(4)}} | fields, path)
    lens = read_torch_lens(path)
    assert (lens.n_prompts, lens.target_layer, lens.skip_first, lens.metadata) == expected


def test_a_wider_source_keeps_its_shape(path, torch):
    torch.save({"J": {0: torch.ones(4, 8)}, "d_model": 4, "d_source": 8}, path)
    assert read_torch_lens(path).jacobians[0].shape == (4, 8)


def test_a_file_that_is_no_sound_lens_is_refused(path, torch):
    eye = torch.eye(4)
    for stored, message in [
        (eye, "not a Jacobian lens"),
        ({"weight": eye}, "not a Jacobian lens"),
        ({"J": {}}, "layer numbers"),
        ({"J": {"first": eye}}, "layer numbers"),
        ({"J": {0: eye.long()}}, "floating-point"),
        ({"J": {0: eye[0]}}, "not a matrix"),
        ({"J": {0: torch.ones(1).expand(10**6, 10**6)}}, "does not fill its shape"),
        ({"J": {0: eye, 1: (eye * 1e5).half()}}, "layer 1 has entries that are not finite"),
        ({"J": {0: eye * torch.nan}}, "not finite"),
        ({"J": {0: eye, 1: torch.eye(5)}}, "layer 1 has the shape"),
        ({"J": {0: eye}, "d_model": 5}, "has the shape"),
        ({"J": {0: eye}, "source_layers": [1]}, "disagrees"),
        ({"J": {0: eye}, "n_prompts": "many"}, "whole number"),
        ({"J": {0: eye}, "provenance": {"capture_point": "mlp_out"}}, "fitted on 'mlp_out'"),
        ({"jacobian_sum": {0: eye}, "n_done": 0}, "not finished any prompt"),
    ]:
        torch.save(stored, path)
        with pytest.raises(JaxfillError, match=message):
            read_torch_lens(path)


def test_any_zeroed_block_or_lost_tail_is_caught(jacobians, path):
    write_torch_lens(path, jacobians, n_prompts=1, metadata={})
    whole = path.read_bytes()
    for start in range(0, len(whole), 4096):
        block = whole[start : start + 4096]
        for damaged in (whole[:start] + bytes(len(block)) + whole[start + 4096 :], whole[:start]):
            path.write_bytes(damaged)
            with pytest.raises(JaxfillError, match="damaged"):
                read_torch_lens(path)


def test_a_zeroed_block_in_a_real_file_is_caught(reference_data, path):
    data = bytearray((reference_data / "lenses" / "lens_100.pt").read_bytes())
    data[409_600 : 409_600 + 4096] = bytes(4096)
    path.write_bytes(data)
    with pytest.raises(JaxfillError, match="CRC"):
        read_torch_lens(path)


def test_a_pickle_cannot_call_anything(path, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload = pickle.dumps({"J": MakesFolder()}, protocol=2)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("lens/data.pkl", payload)
        archive.writestr("lens/constants.pkl", payload)
    with pytest.raises(JaxfillError, match="safe to read.*mkdir"):
        read_torch_lens(path)
    path.write_bytes(payload)
    with pytest.raises(JaxfillError, match="not a torch file"):
        read_torch_lens(path)
    assert not (tmp_path / "ran").exists()


def test_a_missing_or_compressed_file_is_explained(path):
    with pytest.raises(JaxfillError, match="Cannot read"):
        read_torch_lens(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("lens.pt", b"data")
    with pytest.raises(JaxfillError, match="unpack it"):
        read_torch_lens(path)


@pytest.mark.parametrize("peak, dtype", [(65504, np.float16), (-1e5, np.float32)])
def test_written_files_read_back(peak, dtype, jacobians, path):
    jacobians[2][3, 5] = peak
    write_torch_lens(path, jacobians, n_prompts=12, metadata={"model": "café", "skip_first": np.int64(16)})
    lens = read_torch_lens(path)
    assert (lens.n_prompts, lens.skip_first, lens.metadata) == (12, 16, {"model": "café"})
    assert list(lens.jacobians) == [0, 2, 300]
    for layer, matrix in jacobians.items():
        np.testing.assert_array_equal(lens.jacobians[layer], matrix.astype(dtype))


@pytest.mark.parametrize("peak, dtype", [(65504, np.float16), (-1e5, np.float32)])
def test_torch_reads_written_files_in_its_safe_mode(peak, dtype, jacobians, path, torch):
    jacobians[2][3, 5] = peak
    jacobians[0] = jacobians[0].T
    metadata = {"model": "café", "seed": 2**40}
    write_torch_lens(path, jacobians, n_prompts=12, metadata=metadata)
    stored = torch.load(path, weights_only=True)
    tensors = stored.pop("J")
    assert stored == {"n_prompts": 12, "source_layers": [0, 2, 300], "d_model": WIDTH, "metadata": metadata}
    for layer, matrix in jacobians.items():
        np.testing.assert_array_equal(tensors[layer].numpy(), matrix.astype(dtype), strict=True)


@pytest.mark.parametrize("bad", [np.full((WIDTH, WIDTH), np.nan), np.full((WIDTH, WIDTH), np.inf), np.eye(3)])
def test_a_refused_write_leaves_the_old_file(bad, jacobians, path):
    path.write_bytes(b"old")
    with pytest.raises(JaxfillError, match="not finite|one size"):
        write_torch_lens(path, jacobians | {5: bad}, n_prompts=1, metadata={})
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.fixture
def published(monkeypatch):
    files = [
        "README.md",
        "qwen3-1.7b/jlens/wiki/Qwen3-1.7B_jacobian_lens.pt",
        "qwen3-1.7b/jlens/wiki/Qwen3-1.7B_jacobian_lens_n1000.pt",
        "qwen3-4b-base/jlens/wiki/Qwen3-4B-Base_jacobian_lens.pt",
        "gpt2-small/jlens/wiki/gpt2_jacobian_lens.pt",
        "gpt2-small/jlens/pile/gpt2_jacobian_lens.pt",
    ]
    monkeypatch.setattr(hub, "list_files", {"acme/lenses": files, "acme/empty": []}.get)
    monkeypatch.setattr(hub, "download", lambda repo, filename: (repo, filename))
    return files


@pytest.mark.parametrize(
    "model",
    [
        "Qwen/Qwen3-1.7B",
        "Qwen/Qwen3-1.7B@v1",
        "./models/qwen3-1.7b/",
        "hub/models--Qwen--Qwen3-1.7B/snapshots/ab",
    ],
)
def test_a_published_lens_is_found_by_the_model_s_name(model, published):
    assert find_published_lens("acme/lenses", model) == ("acme/lenses", published[1])


def test_a_full_path_is_taken_as_given(published):
    assert find_published_lens(f"acme/lenses/{published[5]}", "other") == ("acme/lenses", published[5])


@pytest.mark.parametrize(
    "spec, model, message",
    [
        ("acme/lenses", "Qwen/Qwen3-1.7B-Base", "no lens for Qwen3-1.7B-Base"),
        ("acme/lenses", "Qwen/Qwen3-4B", "no lens for Qwen3-4B(.*\n)+  acme/lenses/qwen3-4b-base/"),
        ("acme/lenses", "distilgpt2", "no lens for"),
        ("acme/lenses", "openai-community/gpt2", "several.*\n.*/wiki/.*\n.*/pile/"),
        ("acme/empty", "gpt2", "no .pt lens"),
        ("lens.pt", "gpt2", "There is no lens"),
        ("./out/lens.pt", "gpt2", "There is no lens"),
        ("/out/lens.pt", "gpt2", "There is no lens"),
        ("out/lens.pt", "gpt2", "There is no lens"),
    ],
)
def test_a_near_match_is_offered_but_never_taken(spec, model, message, published):
    with pytest.raises(JaxfillError, match=message):
        find_published_lens(spec, model)
