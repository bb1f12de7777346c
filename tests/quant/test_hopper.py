"""The fused kernels without a GPU: their lowering for CUDA, and their numbers in Pallas's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxfill import quant
from tests.quant.reference import grouped_product, normal, random_weight

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernel needs jax 0.11.2")

Shape = jax.ShapeDtypeStruct
KIMI_LAYERS, KIMI_EXPERTS = 60, 384


def abstract_weight(*shape):
    weight = jax.eval_shape(quant.quantize_int4, Shape(shape, jnp.bfloat16))
    return jax.eval_shape(functools.partial(quant.for_device, kernel=True), weight)


def kernels_in_product_and_gradient(product, x, weight, groups):
    def both(x, weight, sizes, first):
        out, pull = jax.vjp(lambda x: product(x, weight, sizes, first), x)
        return out, pull(out)

    traced = jax.jit(both).trace(x, weight, Shape((groups,), jnp.int32), Shape((), jnp.int32))
    return traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu")


@pytest.mark.parametrize(
    ("tokens", "out_width", "in_width"),
    [(1, 2048, 7168), (1, 2048, 1408), (1024, 7168, 2048), (4096, 2048, 7168)],
)
def test_lowers_for_cuda_at_full_size(tokens, out_width, in_width):
    weight = abstract_weight(KIMI_LAYERS * KIMI_EXPERTS, out_width, in_width)
    x = Shape((8 * tokens, in_width), jnp.bfloat16)
    assert kernels_in_product_and_gradient(quant.grouped_matmul, x, weight, KIMI_EXPERTS) == 2


@pytest.mark.parametrize(
    ("out_width", "dtype", "kernels"),
    [(2048, jnp.bfloat16, 2), (128, jnp.bfloat16, 0), (2048, jnp.float32, 0)],
)
def test_shard_map_uses_the_kernel_only_where_it_takes_the_local_operands(out_width, dtype, kernels):
    weight = abstract_weight(KIMI_EXPERTS, out_width, 7168)
    assert isinstance(weight, quant.KernelInt4)
    sharded = jax.shard_map(
        quant.grouped_matmul,
        mesh=Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("expert", "tensor")),
        in_specs=(P("expert"), quant.partition_specs(weight, P("expert", "tensor", None)), P("expert"), P()),
        out_specs=P("expert", "tensor"),
        check_vma=False,
    )
    assert kernels_in_product_and_gradient(sharded, Shape((16, 7168), dtype), weight, KIMI_EXPERTS) == kernels


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="earlier interpreters cannot run the kernel")
@pytest.mark.parametrize(
    ("transposed", "rows", "sizes", "in_width"),
    [
        (False, 27, (1, 0, 19, 2), 512),
        (False, 3, (0, 2, 0, 1), 384),
        (False, 75, (3, 0, 70), 256),
        (False, 150, (0, 141, 3), 256),
        (True, 75, (3, 0, 70), 256),
        (True, 150, (0, 141, 3), 256),
    ],
)
def test_interpreted_kernel_matches_xla_and_numpy(transposed, rows, sizes, in_width):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxfill.quant.grouped_hopper import grouped_matmul_hopper
    from jaxfill.quant.grouped_xla import grouped_matmul_xla

    weight, exact = random_weight("kernel", (6, 256, in_width))
    x = jnp.asarray(normal(rows, 256 if transposed else in_width), jnp.bfloat16).at[sum(sizes) :].set(jnp.nan)
    operands = x, weight, jnp.array(sizes), jnp.int32(2)
    interpret = plgpu.InterpretGPUParams()
    fused = jax.jit(functools.partial(grouped_matmul_hopper, transposed=transposed, interpret=interpret))(
        *operands
    )
    plain = jax.jit(functools.partial(grouped_matmul_xla, transposed=transposed, cpu=False))(*operands)
    exact = exact.astype(jnp.bfloat16)
    expected = grouped_product(np.asarray(x), exact.mT if transposed else exact, sizes, 2)
    for other, tolerance in (expected, 2**-8), (plain, 2**-7):
        np.testing.assert_allclose(np.float32(fused), np.float32(other), rtol=tolerance, atol=1e-5)
