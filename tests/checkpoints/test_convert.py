"""What a conversion writes."""

import json
import re
import shutil
import zlib

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxfill
from jaxfill import quant
from jaxfill.checkpoints import zarr_arrays
from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.checkpoint import describe, open_checkpoint
from jaxfill.checkpoints.convert import convert
from jaxfill.checkpoints.tensors import Tensors
from jaxfill.errors import JaxfillError
from jaxfill.models.placement import shapes_of
from tests import packing
from tests.checkpoints.stored import arrays, assert_same_bits
from tests.tiny import CONFIGS, random_ids, relative_error, write_checkpoint

KIMI = CONFIGS["kimi_k2"] | {"num_hidden_layers": 2}
DENSE = CONFIGS["qwen2"] | {"num_hidden_layers": 1, "intermediate_size": 64}


def to_bfloat16(stored):
    stored |= {name: array.astype(ml_dtypes.bfloat16) for name, array in stored.items()}


def widened(weight):
    """A stored weight in float64, by NumPy alone."""
    weight = jax.tree.map(lambda leaf: leaf[()], weight)
    if isinstance(weight, quant.Int4):
        nibbles = weight.packed[..., None] >> np.arange(0, 32, 4) & 15
        return (nibbles.reshape(quant.shape_of(weight)) - 8) * weight.scales.astype(float).repeat(32, -1)
    if isinstance(weight, quant.Fp8):
        *_, rows, columns = weight.values.shape
        scales = weight.scales.repeat(weight.block[0], -2).repeat(weight.block[1], -1)
        return weight.values.astype(float) * scales[..., :rows, :columns]
    return weight.astype(float)


@pytest.fixture(scope="module")
def int4_pair(tmp_path_factory):
    """Cut into many chunks and files, as a large model is."""
    source = packing.write_int4_checkpoint(tmp_path_factory.mktemp("source"), KIMI)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zarr_arrays, "CHUNK_BYTES", 600)
        patch.setattr(zarr_arrays, "SLAB_BYTES", 5500)
        return source, convert(source, tmp_path_factory.mktemp("converted")).folder


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "qwen3_moe", "deepseek_v2_lite"])
def test_every_layout_is_kept_bit_for_bit(family, tiny_folder, tmp_path):
    convert(tiny_folder(family), tmp_path)
    assert_same_bits(arrays(tmp_path), arrays(tiny_folder(family)))
    assert open_checkpoint(tmp_path).host.config == open_checkpoint(tiny_folder(family)).host.config


def test_the_result_is_self_contained_and_can_be_moved(tmp_path):
    source = packing.write_fp8_checkpoint(tmp_path / "source", KIMI)
    before, tokens = arrays(source), open_checkpoint(source).tokenizer.encode("Some text")
    moved = convert(source, tmp_path / "first").folder.rename(tmp_path / "déjà vu [2] 100%")
    shutil.rmtree(source)
    assert_same_bits(arrays(moved), before)
    assert open_checkpoint(moved).tokenizer.encode("Some text") == tokens


def test_a_head_that_differs_from_its_tied_embedding_is_kept(tmp_path):
    def change(stored):
        stored["lm_head.weight"] = 2 * stored["model.embed_tokens.weight"]

    source = write_checkpoint(tmp_path / "source", DENSE | {"tie_word_embeddings": True}, change=change)
    assert_same_bits(arrays(convert(source, tmp_path / "out").folder), arrays(source))


def test_it_runs_on_a_mesh_and_streamed(int4_pair):
    (source, converted), ids = int4_pair, random_ids(2, 1)  # So few tokens that experts are streamed singly.
    expected = jaxfill.load(source).run(ids).logits
    for options in ({"mesh": "expert=4,tensor=2"}, {"stream": True}):
        assert relative_error(jaxfill.load(converted, **options).run(ids).logits, expected) < 1e-5


def test_plain_orbax_restores_every_part_also_onto_a_mesh(int4_pair):
    (source, converted), restored = int4_pair, {}
    expected = arrays(source)
    with ocp.PyTreeCheckpointer() as checkpointer:
        for part in ("ends", "layer_000", "layer_001"):
            restored |= checkpointer.restore(converted / part)
    assert_same_bits(restored, expected)

    sharding = NamedSharding(Mesh(jax.devices()[:4], "all"), PartitionSpec("all"))
    layer = {name: array for name, array in expected.items() if name.startswith("layers.1.")}
    wanted = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), layer)
    with ocp.StandardCheckpointer() as checkpointer:
        sharded = checkpointer.restore(converted / "layer_001", wanted)
    assert {array.sharding for array in sharded.values()} == {sharding}
    assert_same_bits(jax.device_get(sharded), layer)


def test_the_manifest_records_the_source_and_checksums(int4_pair):
    source, converted = int4_pair
    manifest = json.loads((converted / "jaxfill.json").read_text(encoding="utf-8"))
    assert (manifest["format"], manifest["version"]) == ("jaxfill-checkpoint", 1)
    assert manifest["source"]["name"] == str(source)
    recorded = {
        name: each["crc32"] for part in manifest["parts"].values() for name, each in part["tensors"].items()
    }
    assert recorded == {name: zlib.crc32(array.tobytes()) for name, array in arrays(source).items()}


@pytest.mark.parametrize(
    ("write", "config", "options", "packed"),
    [
        (write_checkpoint, KIMI, {"change": to_bfloat16}, r"\.experts\."),
        (packing.write_fp8_checkpoint, KIMI, {}, r"\.experts\."),
        (write_checkpoint, DENSE, {}, r"_proj$"),
        (write_checkpoint, DENSE | {"intermediate_size": 48}, {}, r"(?<!down)_proj$"),
    ],
)
def test_int4_packs_the_right_weights_and_reports_its_error(write, config, options, packed, tmp_path):
    source = open_checkpoint(write(tmp_path / "source", config, **options))
    done = convert(source.folder, tmp_path / "out", quantize="int4")
    result, pairs = open_checkpoint(done.folder), {}
    for name, weight in source.weights.items():
        before, after = widened(weight), widened(result.weights[name])
        if not re.search(packed, name):
            assert type(result.weights[name]) is quant.Fp8 or not isinstance(weight, quant.Fp8)
            np.testing.assert_array_equal(after, before)
            continue
        assert isinstance(result.weights[name], quant.Int4)
        steps = np.abs(before).reshape(-1, 32).max(-1, keepdims=True) / 7.5
        assert (np.abs(after - before).reshape(-1, 32) < 0.55 * steps).all()
        assert done.errors[name] == pytest.approx(relative_error(after, before), rel=1e-4)
        pairs[name] = np.stack([after.ravel(), before.ravel()])
    assert done.errors.keys() == pairs.keys()
    assert done.error == pytest.approx(relative_error(*np.hstack(list(pairs.values()))), rel=1e-4)

    # Sizing goes by the small files alone, and must see the same packing.
    config, _, quantization = describe(done.folder / "config.json")
    guessed = assemble(config, Tensors(quantization)).blocks
    assert jax.tree.structure(shapes_of(guessed)) == jax.tree.structure(shapes_of(result.host.blocks))


def test_an_int4_source_keeps_its_integers(int4_pair, tmp_path):
    for number, source in enumerate(int4_pair):
        done = convert(source, tmp_path / str(number), quantize="int4")
        assert done.error is None
        assert_same_bits(arrays(done.folder), arrays(int4_pair[0]))


def test_a_quantized_dense_model_runs_and_takes_its_sources_lens(tmp_path, cli):
    config = CONFIGS["llama"] | {"num_hidden_layers": 2, "intermediate_size": 64}
    source, out, ids = write_checkpoint(tmp_path / "source", config), tmp_path / "out", random_ids(1, 8)
    status, printed, _ = cli("convert", "--model", source, "--out", out, "--quantize", "int4")
    assert status == 0
    assert re.search(r"14 weights by a relative error of 9\.\d\d%", printed)

    def same_numbers(stored):
        stored |= {
            f"model.{name}.weight": widened(weight).astype(np.float32) for name, weight in weights.items()
        }

    weights, model = open_checkpoint(out).weights, jaxfill.load(out)
    twin = jaxfill.load(write_checkpoint(tmp_path / "twin", config, change=same_numbers))
    assert relative_error(model.run(ids).logits, twin.run(ids).logits) < 1e-5

    lens = jaxfill.fit(jaxfill.load(source), list(ids), skip_first=2)
    lens.bound_to(model)
    (out / "config.json").write_text(json.dumps(config | {"rope_theta": 5.0}))
    with pytest.raises(JaxfillError, match="config.json is damaged"):
        jaxfill.load(out)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_cannot_be_quantized(value, tmp_path):
    def change(stored):
        stored["model.layers.1.mlp.experts.11.up_proj.weight"][3, 4] = value
        to_bfloat16(stored)

    source = write_checkpoint(tmp_path / "source", KIMI, change=change)
    with pytest.raises(JaxfillError, match=r"expert 11 of layers\.1\.mlp\.experts\.up_proj"):
        convert(source, tmp_path / "out", quantize="int4")
    with pytest.raises(JaxfillError, match="has not finished"):
        open_checkpoint(tmp_path / "out")


def test_a_nan_in_the_fingerprint_is_named(tmp_path):
    source = write_checkpoint(
        tmp_path / "source", DENSE, change=lambda stored: stored["lm_head.weight"].fill(np.nan)
    )
    with pytest.raises(JaxfillError, match="lm_head holds a NaN"):
        convert(source, tmp_path / "out")
