"""Finding the tensors in a Hugging Face folder."""

import hashlib
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxfill
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.errors import JaxfillError
from tests.checkpoints.stored import arrays, assert_same_bits
from tests.packing import write_fp8_checkpoint, write_int4_checkpoint
from tests.tiny import CONFIGS, write_checkpoint

KIMI = CONFIGS["kimi_k2"]
EXPERT = "model.layers.2.mlp.experts.11.up_proj"


def nest_as_kimi_k25(folder):
    text = json.loads((folder / "config.json").read_text()) | {"top_k": 50}
    outer = {"model_type": "kimi_k25", "text_config": text, "vision_config": {"patch_size": 14}}
    (folder / "config.json").write_text(json.dumps(outer))
    return folder


def add_vision(stored):
    for name in list(stored):
        stored[f"language_model.{name}"] = stored.pop(name)
    stored["vision_tower.encoder.blocks.0.wqkv.weight"] = np.ones((6, 2), np.float32)
    stored["mm_projector.proj.0.weight"] = np.ones((2, 2), np.float32)


def test_kimi_k25_gives_its_text_model(tmp_path):
    nested = nest_as_kimi_k25(write_int4_checkpoint(tmp_path / "nested", KIMI, change=add_vision))
    plain = write_int4_checkpoint(tmp_path / "plain", KIMI)
    assert open_checkpoint(nested).host.config == open_checkpoint(plain).host.config
    assert_same_bits(arrays(nested), arrays(plain))


def test_missing_tensors_are_named_with_the_checkpoints_own_prefix(tmp_path):
    def change(stored):
        del stored["lm_head.weight"], stored["model.norm.weight"]
        add_vision(stored)

    with pytest.raises(JaxfillError) as refusal:
        open_checkpoint(nest_as_kimi_k25(write_checkpoint(tmp_path, KIMI, change=change)))
    assert " language_model.lm_head.weight is missing" in str(refusal.value)
    assert " language_model.model.norm.weight is missing" in str(refusal.value)


def test_the_prediction_layer_and_stale_buffers_are_dropped(tmp_path, tiny_folder, caplog):
    def change(stored):
        for name in ("eh_proj.weight", "embed_tokens.weight", "mlp.experts.0.up_proj.weight"):
            stored[f"model.layers.4.{name}"] = np.ones((2, 2), np.float32)
        stored["model.layers.1.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)

    folder = write_checkpoint(tmp_path, KIMI | {"num_nextn_predict_layers": 1}, change=change)
    assert_same_bits(arrays(folder), arrays(tiny_folder("kimi_k2")))
    assert not caplog.records


def test_a_config_with_too_few_layers_is_not_taken_silently(tmp_path, caplog):
    for family in ("kimi_k2", "llama"):
        write_checkpoint(tmp_path / family, CONFIGS[family])
        (tmp_path / family / "config.json").write_text(json.dumps(CONFIGS[family] | {"num_hidden_layers": 2}))
    open_checkpoint(tmp_path / "kimi_k2")
    assert "2 more layers" in caplog.text
    with pytest.raises(JaxfillError, match=r"layers\.2\.\S+ is unexpected.*and \d+ more"):
        open_checkpoint(tmp_path / "llama")


@pytest.mark.parametrize("family", ["kimi_k2", "qwen3_moe"])
def test_fused_experts_are_split(family, tiny_folder, tmp_path):
    from tests import oracle

    oracle.load(tiny_folder(family)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.2.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_same_bits(arrays(tmp_path), arrays(tiny_folder(family)))


@pytest.mark.parametrize("stored_dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_router_bias_is_held_in_float32_by_a_bfloat16_model(stored_dtype, tmp_path):
    bias = np.linspace(2.02, 2.03, 16).astype(stored_dtype)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    folder = write_checkpoint(tmp_path, KIMI, change=lambda stored: stored.update({name: bias}))
    _, stack, index = next(jaxfill.load(folder, dtype="bfloat16", stream=True).decoder.layers.walk([1]))
    assert_same_bits({name: np.asarray(stack.mlp.router.bias)[index]}, {name: bias.astype(np.float32)})


@pytest.mark.parametrize("keep", [dict.get, dict.pop])
def test_a_tied_checkpoint_may_store_its_head_as_well_or_instead(keep, tmp_path, tiny_folder):
    def change(stored):
        stored["lm_head.weight"] = keep(stored, "model.embed_tokens.weight").copy()

    folder = write_checkpoint(tmp_path, CONFIGS["llama"], change=change)
    assert open_checkpoint(folder).host.config.tied
    assert_same_bits(arrays(folder), arrays(tiny_folder("llama")))


def test_a_stored_head_that_differs_is_used_although_the_config_ties_it(tmp_path, caplog):
    def change(stored):
        stored["lm_head.weight"] = 2 * stored["model.embed_tokens.weight"]

    host = open_checkpoint(write_checkpoint(tmp_path, CONFIGS["llama"], change=change)).host
    np.testing.assert_array_equal(host.unembedding.head.weight, 2 * host.embedding.tokens.weight)
    assert "differs" in caplog.text


def test_every_wrong_tensor_is_named_at_once(tmp_path):
    def change(stored):
        del stored[f"{EXPERT}.weight"], stored["lm_head.weight"]
        stored["model.layers.0.mlp.up_proj.bias"] = np.ones(64, np.float32)
        stored["model.layers.0.self_attn.o_proj.weight"] = np.ones((64, 32), np.float32)
        stored["model.norm.weight"] = np.ones(32, np.int32)
        stored["model.layers.1.mlp.experts.3.up_proj.weight"] = np.ones((64, 32), np.float16)

    with pytest.raises(JaxfillError) as refusal:
        open_checkpoint(write_checkpoint(tmp_path, KIMI, change=change))
    for problem in (
        f"{EXPERT}.weight is missing",
        " lm_head.weight is missing",
        "model.layers.0.mlp.up_proj.bias is unexpected",
        "model.layers.0.self_attn.o_proj.weight has shape [64, 32] instead of [32, 64]",
        "model.norm.weight is int32 instead of float32",
        "model.layers.1.mlp.experts.3.up_proj.weight is float16 instead of float32",
    ):
        assert problem in str(refusal.value)


@pytest.mark.parametrize("suffix", ["weight_g_idx", "weight_zero_point"])
def test_reordered_columns_and_zero_points_are_refused(suffix, tmp_path):
    extra = {f"{EXPERT}.{suffix}": np.zeros(32, np.int32)}
    with pytest.raises(JaxfillError, match=f"{EXPERT}.{suffix} is unexpected"):
        open_checkpoint(write_int4_checkpoint(tmp_path, KIMI, change=lambda stored: stored.update(extra)))


def test_fp8_numbers_are_never_used_without_their_scales(tmp_path):
    name = "model.layers.0.self_attn.o_proj.weight"
    with pytest.raises(JaxfillError, match=f"{name} is float8_e4m3fn"):
        open_checkpoint(
            write_fp8_checkpoint(tmp_path, KIMI, change=lambda stored: stored.pop(f"{name}_scale_inv"))
        )


def write_index(path, shard):
    path.with_suffix(".safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "pytorch_model.bin.*save_pretrained"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged or incomplete"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "damaged or incomplete",
        ),
        (
            lambda path: (path.unlink(), write_index(path, "2-of-2.safetensors")),
            "2-of-2.safetensors is missing",
        ),
        (lambda path: write_index(path, "old.safetensors"), "both model.safetensors and an index"),
    ],
)
def test_unusable_weight_files_get_a_clear_message(harm, message, tmp_path):
    harm(write_checkpoint(tmp_path, CONFIGS["llama"]) / "model.safetensors")
    with pytest.raises(JaxfillError, match=message):
        open_checkpoint(tmp_path)


def test_weights_in_the_hubs_cache_are_hashed_once_and_again_after_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_, **__: tmp_path)
    weights = write_checkpoint(tmp_path / "snapshots" / "commit", CONFIGS["llama"]) / "model.safetensors"
    content = weights.read_bytes()
    (tmp_path / "blobs").mkdir()
    blob = weights.rename(tmp_path / "blobs" / hashlib.sha256(content).hexdigest())
    weights.symlink_to(f"../../blobs/{blob.name}")
    hashed, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: hashed.append(1) or digest(*arguments))
    for _ in range(2):
        open_checkpoint(weights.parent)
    assert len(hashed) == 1
    blob.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(JaxfillError, match=f"SHA-256 is not the hub's. Delete .*{blob.name}"):
        open_checkpoint(weights.parent)
