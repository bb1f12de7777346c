"""int4 and FP8 checkpoints against transformers holding each stored number times its scale in float32."""

import functools

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import jaxfill
from jaxfill import quant
from tests import oracle, packing
from tests.checkpoints.stored import arrays, assert_same_bits
from tests.tiny import CONFIGS, random_ids, relative_error

KIMI = CONFIGS["kimi_k2"]
PACKINGS = ["int4", "fp8"]


def pack_with_compressed_tensors(weight):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationConfig.model_validate(packing.int4_config()).config_groups["group_0"]
    weight = oracle.torch.from_numpy(weight).bfloat16()
    groups = weight.unflatten(-1, (-1, 32))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    stored = PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    exact = quantize(weight, scales, zeros, scheme.weights).float() * scales.float().repeat_interleave(32, -1)
    parts = {
        "_packed": stored["weight_packed"].contiguous().numpy(),
        "_scale": stored["weight_scale"].float().numpy().astype(ml_dtypes.bfloat16),
        "_shape": stored["weight_shape"].numpy(),
    }
    return parts, exact.numpy()


WRITERS = {
    "int4": functools.partial(
        packing.write_packed_checkpoint,
        quantization=packing.int4_config(),
        packed=packing.ROUTED_EXPERTS,
        pack=pack_with_compressed_tensors,
    ),
    # These divide no matrix of the model, so each has short blocks along both edges.
    "fp8": functools.partial(packing.write_fp8_checkpoint, block=(24, 20)),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def make(kind):
        packed = WRITERS[kind](tmp_path_factory.mktemp(kind), KIMI)
        twin = WRITERS[kind](tmp_path_factory.mktemp(kind), KIMI, unpacked=True)
        return jaxfill.load(packed), oracle.load(twin)

    return make


@pytest.mark.parametrize("kind", PACKINGS)
def test_logits_residuals_and_chosen_experts(kind, pair):
    (model, reference), ids, routed = pair(kind), random_ids(2, 23), []
    hooks = [
        block.mlp.experts.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1]))
        for block in oracle.blocks(reference)[1:]
    ]
    expected, residuals = oracle.run(reference, ids)
    for hook in hooks:
        hook.remove()
    out = model.run(ids, residuals=True, experts=True)
    assert relative_error(out.logits, expected.logits) < 1e-4
    for layer, residual in enumerate(residuals):
        assert relative_error(out.residuals[layer], residual) < 1e-4
    np.testing.assert_array_equal(np.sort(out.experts[1:]), np.sort(np.stack(routed)).reshape(3, 2, 23, 3))


@pytest.mark.parametrize("kind", PACKINGS)
def test_cached_decoding(kind, pair):
    (model, reference), ids = pair(kind), random_ids(2, 23)
    generation = model.generate(ids, max_tokens=6, stop=())
    expected, _ = oracle.run(reference, np.hstack([ids, generation.tokens]))
    assert generation.tokens == expected.logits[:, 22:-1].argmax(-1).tolist()
    assert relative_error(model.unembed(generation.cache.last_residual), expected.logits[:, -1]) < 1e-4


@pytest.mark.parametrize("kind", PACKINGS)
def test_the_lens_matches_autograd(kind, pair):
    (model, reference), ids = pair(kind), random_ids(24, seed=1)
    lens = jaxfill.fit(model, [ids], skip_first=4)
    for layer, expected in enumerate(oracle.jacobians(reference, ids, skip_first=4)):
        assert relative_error(lens.jacobians[layer], expected) < 1e-3


def test_int4_words_and_scales_reach_the_device_unchanged(pair):
    model, _ = pair("int4")
    with safe_open(model.origin.folder / "model.safetensors", "numpy") as file:
        for layer, stack, index in model.decoder.layers.walk([1, 2, 3]):
            for projection in ("gate", "up", "down"):
                held = getattr(stack.mlp.experts, projection)
                for suffix, array in {"packed": held.packed, "scale": held.scales}.items():
                    name = f"model.layers.{layer}.mlp.experts.{{}}.{projection}_proj.weight_{suffix}"
                    stored = np.stack([file.get_tensor(name.format(expert)) for expert in range(16)])
                    assert_same_bits({name: np.asarray(array)[index]}, {name: stored})


def test_fp8_stays_packed_on_the_device(pair):
    (_, dense, _), (_, routed, _) = pair("fp8")[0].decoder.layers.walk([0, 1])
    weights = (
        dense.attention.latent_down.weight,
        dense.mlp.inputs[0].weight,
        routed.mlp.shared.inputs[0].weight,
    )
    for weight in (*weights, routed.mlp.experts.down):
        assert isinstance(weight, quant.Fp8)
        assert weight.values.dtype == ml_dtypes.float8_e4m3fn


def test_weight_shape_may_be_the_librarys_int64_or_kimis_int32(pair, tmp_path):
    def narrow(stored):
        shapes = {name: array for name, array in stored.items() if name.endswith("weight_shape")}
        assert {array.dtype.name for array in shapes.values()} == {"int64"}
        stored |= {name: array.astype(np.int32) for name, array in shapes.items()}

    kimis = WRITERS["int4"](tmp_path, KIMI, change=narrow)
    assert_same_bits(arrays(kimis), arrays(pair("int4")[0].origin.folder))
