import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxfill import quant
from jaxfill.errors import JaxfillError
from tests.quant.reference import FORMATS, normal, random_fp8, random_int4, random_weight

dequantize = jax.jit(quant.dequantize, static_argnums=1)
quantize = jax.jit(quant.quantize_int4, static_argnums=1)


def awkward_floats(dtype):
    """Rows of all magnitudes, a group of zeros, and rows full of exact ties."""
    floats = normal(96, 256) * np.logspace(-6, 3, 96, dtype=np.float32)[:, None]
    floats[0, :128] = 0
    floats[1:32] = np.arange(1, 62, 2)[:, None] / 64 * np.resize(np.arange(-7.5, 8), 256)
    return floats.astype(dtype)


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_int4_has_the_bits_of_compressed_tensors(dtype, group_size):
    torch = pytest.importorskip("torch")
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import quantize as to_integers
    from compressed_tensors.quantization.utils import calculate_qparams

    floats = awkward_floats(jnp.dtype(dtype))
    tensor = torch.tensor(np.float32(floats)).to(getattr(torch, dtype))
    args = QuantizationArgs(num_bits=4, strategy="group", group_size=group_size, scale_dtype=torch.bfloat16)
    groups = tensor.unflatten(-1, (-1, group_size))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    stored = PackedQuantizationCompressor.compress({"weight": tensor, "weight_scale": scales}, scheme)
    packed, stored_scales = stored["weight_packed"].numpy(), stored["weight_scale"].float().numpy()

    integers = to_integers(tensor, scales, zeros, args).float().numpy()
    theirs = quant.Int4(packed, stored_scales.astype(jnp.bfloat16), group_size)
    exact = integers * stored_scales.repeat(group_size, axis=-1)
    np.testing.assert_array_equal(dequantize(theirs, jnp.float32), exact)

    ours = quantize(floats, group_size)
    np.testing.assert_array_equal(ours.packed, packed, strict=True)
    np.testing.assert_array_equal(ours.scales, theirs.scales, strict=True)


def test_a_word_holds_the_integers_plus_eight_from_the_lowest_nibble():
    words = np.array([[0xFEA98710, 0x88888888]], np.uint32).view(np.int32)
    weight = quant.Int4(words, np.array([[2, 3]], np.float16), 8)
    np.testing.assert_array_equal(
        quant.dequantize(weight, jnp.float32), [[-16, -14, -2, 0, 2, 4, 12, 14] + [0] * 8]
    )


@pytest.mark.parametrize(
    ("group_size", "scale_dtype"), [(8, np.float32), (32, ml_dtypes.bfloat16), (128, np.float16)]
)
def test_int4_is_the_float32_product_rounded_once(group_size, scale_dtype):
    weight, exact = random_int4((2, 3, 5, 256), group_size, scale_dtype)
    assert quant.shape_of(weight) == exact.shape
    for dtype in jnp.float32, jnp.bfloat16:
        np.testing.assert_array_equal(dequantize(weight, dtype), exact.astype(dtype), strict=True)


def test_quantizing_matches_numpy_and_keeps_zeros():
    floats = awkward_floats(np.float32).reshape(2, 48, 256)
    groups = floats.reshape(2, 48, 8, 32)
    scales = (np.abs(groups).max(-1, keepdims=True) / np.float32(7.5)).astype(jnp.bfloat16).astype(np.float32)
    integers = np.rint(np.divide(groups, scales, out=np.zeros_like(groups), where=scales > 0)).clip(-8, 7)
    np.testing.assert_array_equal(
        dequantize(quantize(floats, 32), jnp.float32), (integers * scales).reshape(floats.shape)
    )


@pytest.mark.parametrize(("columns", "group_size"), [(48, 32), (48, 12), (48, 0)])
def test_groups_that_do_not_fit_are_refused(columns, group_size):
    with pytest.raises(JaxfillError, match=f"{columns} columns"):
        quant.quantize_int4(normal(4, columns), group_size)


@pytest.mark.parametrize(
    ("shape", "block"), [((192, 256), (128, 128)), ((3, 576, 130), (128, 128)), ((7, 50), (16, 8))]
)
def test_fp8_blocks_keep_their_size_beside_a_short_edge(shape, block):
    weight, exact = random_fp8(shape, block)
    np.testing.assert_array_equal(dequantize(weight, jnp.float32), exact, strict=True)


@pytest.mark.parametrize("name", FORMATS)
def test_indexing_the_leaves_picks_a_matrix(name):
    weight, exact = random_weight(name, (3, 32, 64))
    np.testing.assert_array_equal(dequantize(jax.tree.map(lambda a: a[1], weight), jnp.float32), exact[1])
    np.testing.assert_array_equal(dequantize(jax.jit(quant.pick)(weight, 2), jnp.float32), exact[2])


@pytest.mark.parametrize("name", FORMATS)
def test_a_shard_of_one_granule_dequantizes_on_its_own(name):
    rows, columns = quant.granule(random_weight(name, (32, 64))[0])
    weight, exact = random_weight(name, (3, 2 * rows, 4 * columns))
    mesh, spec = Mesh(np.array(jax.devices()).reshape(2, 4), ("rows", "columns")), P(None, "rows", "columns")
    specs = (quant.partition_specs(weight, spec),)
    by_shard = jax.shard_map(
        lambda w: quant.dequantize(w, jnp.float32), mesh=mesh, in_specs=specs, out_specs=spec
    )
    np.testing.assert_array_equal(jax.jit(by_shard)(weight), exact)
