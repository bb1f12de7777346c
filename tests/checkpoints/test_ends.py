"""Opening only a model's unembedding and final norm."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxfill
from jaxfill import hub
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.checkpoints.ends import load_ends
from jaxfill.checkpoints.ends_families import LAYOUTS
from jaxfill.checkpoints.families import FAMILIES
from jaxfill.errors import JaxfillError
from jaxfill.lens.lens import Lens
from jaxfill.lens.provenance import Provenance
from tests import tiny
from tests.test_hub import REPOS, contents, go_offline, server  # noqa: F401

IDS = [7, 300, 2]
QWEN36 = {"model_type": "qwen3_5", "text_config": {"model_type": "qwen3_5_text", "num_hidden_layers": 4}}
TABLE, NORM = "model.language_model.embed_tokens.weight", "model.language_model.norm.weight"


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(ml_dtypes.bfloat16)


SHARDS = [
    {TABLE: random(0, tiny.VOCAB, 32)},
    {"model.language_model.layers.0.linear_attn.norm.weight": random(1, 32)},
    {"mtp.norm.weight": random(2, 32), "model.visual.merger.norm.weight": random(3, 32)},
    {NORM: random(4, 32)},
    {"lm_head.weight": random(5, tiny.VOCAB, 32)},
]


def write_sharded(folder, config=QWEN36, shards=SHARDS):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"part-{number}.safetensors")
    index = {name: f"part-{number}.safetensors" for number, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def checked(lens, ends):
    return lens.checked_against(ends, ends.layers, ends.embed, whole=ends.whole)


def lens_for(folder):
    made = Provenance(model="fitted", fingerprint=open_checkpoint(folder).fingerprint)
    return Lens({1: np.eye(32, dtype=np.float32)}, -1, made)


@pytest.mark.parametrize(("tied", "needed"), [(False, {3, 4}), (True, {0, 3})])
def test_only_the_shards_with_the_two_tensors_are_fetched(tied, needed, tmp_path, monkeypatch, request):
    folder = write_sharded(tmp_path / "source", QWEN36 | {"tie_word_embeddings": tied}, SHARDS[: 5 - tied])
    monkeypatch.setitem(REPOS, "acme/hybrid", contents(folder))
    requests = request.getfixturevalue("server").requests

    ends = load_ends("acme/hybrid@v1")

    fetched = {path.split("/resolve/")[1] for path in requests if path.endswith(".safetensors")}
    assert fetched == {f"{'b' * 40}/part-{number}.safetensors" for number in needed}
    head = SHARDS[0][TABLE] if tied else SHARDS[4]["lm_head.weight"]
    np.testing.assert_array_equal(ends.rows(IDS), head[IDS].astype(np.float32))
    np.testing.assert_array_equal(ends.gain(), 1 + SHARDS[3][NORM].astype(np.float32))
    assert (ends.layers, ends.embed, ends.centered) == (4, 32, False)
    request.getfixturevalue("go_offline")()
    assert load_ends("acme/hybrid@v1").digest == ends.digest
    with pytest.raises(JaxfillError, match="not cached"):  # The part is not taken for the whole model.
        hub.model_folder("acme/hybrid@v1")


def test_a_hub_model_in_one_file_is_fetched(tiny_folder, monkeypatch):
    monkeypatch.setitem(REPOS, "acme/small", contents(tiny_folder("llama")))
    assert load_ends("acme/small").digest == load_ends(tiny_folder("llama")).digest


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ends_are_those_that_the_decoder_loads(family, tiny_folder):
    ends, end = load_ends(tiny_folder(family)), open_checkpoint(tiny_folder(family)).host.unembedding
    np.testing.assert_array_equal(ends.rows(IDS), end.head.weight[IDS])
    np.testing.assert_array_equal(ends.gain(), end.norm.gain)
    assert ends.centered == end.norm.config.centered
    assert checked(lens_for(tiny_folder(family)), ends).target_layer == 3


def test_a_converted_checkpoint_has_its_sources_ends(tiny_folder, tmp_path):
    jaxfill.convert(tiny_folder("gemma2"), tmp_path / "converted")
    ends, source = load_ends(tmp_path / "converted"), load_ends(tiny_folder("gemma2"))
    np.testing.assert_array_equal(ends.rows(IDS), source.rows(IDS))
    np.testing.assert_array_equal(ends.gain(), source.gain())
    assert ends.digest == source.digest
    assert checked(lens_for(tiny_folder("gemma2")), ends).layers == [1]


@pytest.mark.parametrize(
    ("settings", "changed", "cause"),
    [
        ({}, "model.norm.weight", "differ in norm"),
        ({}, "model.embed_tokens.weight", "differ in lm_head"),
        ({"num_hidden_layers": 5}, None, "layers is 4 in one and 5"),
        ({"hidden_size": 16}, None, "width is 16"),
    ],
)
def test_another_models_lens_is_refused(settings, changed, cause, tiny_folder, tmp_path):
    def change(stored):
        if changed:
            stored[changed] *= 1.1

    other = tiny.write_checkpoint(tmp_path / "other", tiny.CONFIGS["llama"] | settings, change=change)
    with pytest.raises(JaxfillError, match=cause):
        checked(lens_for(tiny_folder("llama")), load_ends(other))


def test_an_unknown_family_has_rows_but_its_gain_is_not_guessed(tmp_path):
    ends = load_ends(write_sharded(tmp_path / "new", {"model_type": "novel", "n_layer": 4}))
    np.testing.assert_array_equal(ends.rows(IDS), SHARDS[4]["lm_head.weight"][IDS].astype(np.float32))
    with pytest.raises(JaxfillError, match="model_type 'novel'"):
        ends.gain()


@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        (SHARDS[:4], "does not set tie_word_embeddings"),
        (SHARDS[4:], "its final norm"),
        ([SHARDS[4], {NORM: random(0, 8)}], "8 entries instead of 32"),
        ([SHARDS[3], {"lm_head.weight": np.ones((tiny.VOCAB, 32), np.int8)}], "stored as I8"),
    ],
)
def test_missing_or_packed_ends_are_named(shards, cause, tmp_path):
    with pytest.raises(JaxfillError, match=cause):
        load_ends(write_sharded(tmp_path / "model", shards=shards))


def test_a_folder_needs_only_those_shards_and_a_cut_one_is_named(tmp_path):
    folder = write_sharded(tmp_path / "model")
    (folder / "part-1.safetensors").unlink()
    assert load_ends(folder).vocab == tiny.VOCAB
    (folder / "part-4.safetensors").write_bytes((folder / "part-4.safetensors").read_bytes()[:-9])
    with pytest.raises(JaxfillError, match="part-4.safetensors is damaged or incomplete"):
        load_ends(folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(LAYOUTS.keys() - FAMILIES.keys()))
def test_each_layout_gives_the_logits_of_transformers_own_modules(family, tmp_path):
    from tests.oracle import torch, transformers

    config = transformers.AutoConfig.for_model(family)
    config.vocab_size, config.pad_token_id = tiny.VOCAB, None
    if family == "ministral":  # Its default config cannot be built.
        config.head_dim = 128
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    (norm,) = (
        module
        for name, module in getattr(network, "model", network.base_model).named_children()
        if name in ("norm", "ln_f", "final_layernorm")
    )
    head, names = network.get_output_embeddings(), {module: name for name, module in network.named_modules()}
    holder = network.get_input_embeddings() if config.tie_word_embeddings else head
    stored = {}
    for seed, (module, name) in enumerate([(norm, names[norm]), (head, names[holder])]):
        stored[f"{name}.weight"] = random(seed, *module.weight.shape).astype(np.float32)
        module.weight = torch.nn.Parameter(torch.as_tensor(stored[f"{name}.weight"]))
        if getattr(module, "bias", None) is not None:
            module.bias = torch.nn.Parameter(torch.zeros(module.bias.shape))
    settings = {key: value for key, value in config.to_dict().items() if key != "tie_word_embeddings"}

    ends = load_ends(write_sharded(tmp_path / "model", settings, [stored]))

    residual = 1 + random(9, ends.embed).astype(np.float32)
    centred = residual - residual.mean() * ends.centered
    ours = ends.rows(IDS) @ (ends.gain() * centred / np.sqrt(np.mean(centred**2)))
    assert tiny.relative_error(ours, head(norm(torch.as_tensor(residual))).detach().numpy()[IDS]) < 1e-3
    assert ends.layers == config.num_hidden_layers
