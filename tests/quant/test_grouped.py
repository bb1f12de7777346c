import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxfill import quant
from jaxfill.errors import JaxfillError
from jaxfill.quant import grouped_xla, lanes
from tests.quant.reference import FORMATS, grouped_product, normal, random_weight

SHAPE = (8, 40, 64)
ROWS = 23
SIZES = np.array([3, 0, 14, 2], np.int32)
ROUTINGS = [SIZES, [0, 0, 0, 0], [23, 0, 0, 0], [0, 0, 0, 23], [6, 6, 6, 5], [1, 0, 21, 1], [0, 1, 0, 0]]

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


@jax.jit
def product_and_pullback(x, cotangent, weight, sizes, first):
    out, pull = jax.vjp(lambda x: quant.grouped_matmul(x, weight, sizes, first), x)
    return out, pull(cotangent)[0]


@pytest.mark.parametrize("name", FORMATS)
def test_product_and_gradient_match_numpy_whatever_the_imbalance(name):
    weight, exact = random_weight(name, SHAPE)
    x, cotangent = normal(ROWS, 64), normal(ROWS, 40)
    for index, sizes in enumerate(ROUTINGS):
        first = index % 5
        out, gradient = product_and_pullback(x, cotangent, weight, np.array(sizes, np.int32), first)
        assert_close(out, grouped_product(x, exact, sizes, first))
        assert_close(gradient, grouped_product(cotangent, exact.mT, sizes, first))


@pytest.mark.parametrize("group_size", [8, 48, 96])
def test_a_fused_product_gives_each_group_its_scale(group_size):
    rng = np.random.default_rng(0)
    integers, scales = rng.integers(-8, 8, (2, 5, 96)), rng.uniform(0.5, 2, (2, 5, 96 // group_size))
    nibbles = (integers + 8).astype(np.uint8)
    weight = quant.Int4(
        (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view("<i4"), np.float32(scales), group_size
    )
    x, sizes = normal(7, 96), np.array([6, 1])
    expected = grouped_product(x, integers * scales.repeat(group_size, -1), sizes, 0)
    assert_close(quant.grouped_matmul(x, weight, sizes, 0), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["float32", "int4"])
def test_unused_rows_and_experts_cannot_leak(name):
    weight, exact = random_weight(name, SHAPE)
    idle = np.isin(np.arange(8), [2, 4, 5], invert=True)[:, None, None]
    weight = jax.tree.map(lambda a: a if a.dtype == jnp.int32 else jnp.where(idle, jnp.nan, a), weight)
    x, cotangent = normal(ROWS, 64), normal(ROWS, 40)
    x[SIZES.sum() :] = cotangent[SIZES.sum() :] = np.nan
    out, gradient = product_and_pullback(x, cotangent, weight, SIZES, 2)
    assert_close(out, grouped_product(x, exact, SIZES, 2))
    assert_close(gradient, grouped_product(cotangent, exact.mT, SIZES, 2))


def test_derivatives_through_a_scan_over_layers_match_dense_ones():
    weight, exact = random_weight("int4", (8, 64, 64))
    x, tangent, cotangents = normal(19, 64), normal(19, 64, seed=2), normal(3, 19, 64)
    expert_of_row = np.repeat(np.arange(4), SIZES)

    def derivatives(product):
        def model(x):
            layer = jax.checkpoint(lambda h, first: (h + jnp.tanh(product(h, first)), None))
            return lax.scan(layer, x, jnp.array([0, 4]))[0]

        gradient = jax.grad(lambda x: jnp.sum(model(x) ** 2))
        pulled = jax.vmap(jax.vjp(model, x)[1])(cotangents)
        return jax.jvp(model, (x,), (tangent,)), pulled, jax.jvp(gradient, (x,), (tangent,))

    def dense(h, first):
        return jnp.einsum("ri,roi->ro", h, jnp.asarray(exact)[first + expert_of_row])

    got = jax.jit(lambda: derivatives(lambda h, first: quant.grouped_matmul(h, weight, SIZES, first)))()
    jax.tree.map(functools.partial(assert_close, atol=1e-4), got, jax.jit(lambda: derivatives(dense))())


def test_runs_inside_a_while_loop():
    weight, exact = random_weight("int4", (8, 64, 64))
    x = normal(ROWS, 64)
    run = jax.jit(
        lambda n: lax.fori_loop(0, n, lambda i, h: quant.grouped_matmul(h, weight, SIZES, 4 * i), x)
    )
    assert_close(run(2), grouped_product(grouped_product(x, exact, SIZES, 0), exact, SIZES, 4))


def test_vmap_may_route_each_item_differently():
    weight, exact = random_weight("int4", SHAPE)
    x, sizes, firsts = normal(ROWS, 3, 64), np.array(ROUTINGS[:3]), np.array([4, 0, 1])
    out = jax.vmap(quant.grouped_matmul, (1, None, 0, 0))(x, weight, sizes, firsts)
    assert_close(out, [grouped_product(x[:, i], exact, sizes[i], firsts[i]) for i in range(3)])


@pytest.mark.parametrize("name", ["int4", "kernel", "fp8"])
def test_sharding_experts_and_columns_preserves_product_and_gradient(name):
    weight, exact = random_weight(name, (4, 64, 256))
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("expert", "tensor"))
    sizes, x, cotangent = np.array([5, 0, 1, 9], np.int32), normal(2 * 10, 256), normal(2 * 10, 64)
    specs = P("expert", "tensor"), quant.partition_specs(weight, P("expert", None, "tensor")), P("expert")

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P("expert"), check_vma=False)
    def sharded(x, weight, sizes):
        return lax.psum(quant.grouped_matmul(x, weight, sizes, 0), "tensor")

    @jax.jit
    def run(x, weight):
        out, pull = jax.vjp(lambda x: sharded(x, weight, sizes), x)
        return out, pull(cotangent)[0]

    for got, rows, matrices in zip(run(x, weight), (x, cotangent), (exact, exact.mT), strict=True):
        assert_close(got[:10], grouped_product(rows[:10], matrices, sizes[:2], 0))
        assert_close(got[10:], grouped_product(rows[10:], matrices, sizes[2:], 2))


def test_a_gradient_for_the_weights_is_refused_rather_than_zero():
    weight, _ = random_weight("float32", SHAPE)
    with pytest.raises(JaxfillError, match="inputs only"):
        jax.grad(lambda weight: quant.grouped_matmul(normal(ROWS, 64), weight, SIZES, 0).sum())(weight)


def test_mismatched_shapes_are_refused():
    weight, _ = random_weight("int4", SHAPE)
    with pytest.raises(ValueError, match="do not match"):
        quant.grouped_matmul(normal(ROWS, 32), weight, SIZES, 0)
    with pytest.raises(ValueError, match="do not match"):
        quant.grouped_matmul(normal(ROWS, 64), weight, np.ones(9, int), 0)


def test_no_rows_give_no_rows():
    weight, _ = random_weight("int4", SHAPE)
    assert quant.grouped_matmul(normal(0, 64), weight, 0 * SIZES, 0).shape == (0, 40)


def compile_for(weight, rows, groups, dtype=jnp.float32):
    x, sizes = jax.ShapeDtypeStruct((rows, quant.shape_of(weight)[2]), dtype), np.zeros(groups, np.int32)
    return jax.jit(quant.grouped_matmul).lower(x, weight, sizes, 0).compile()


# The kernel's layout is left out: it is only for GPUs, and XLA on a CPU unpacks every int4 argument.
@pytest.mark.parametrize("rows", [6, 64])
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int4", "fp8"])
def test_the_stack_is_never_copied(name, rows):
    weight, exact = random_weight(name, (1, 128, 256))
    stack = jax.tree.map(lambda a: jax.ShapeDtypeStruct((4096, *a.shape[1:]), a.dtype), weight)
    scratch = compile_for(stack, rows, 8, jnp.bfloat16).memory_analysis().temp_size_in_bytes
    assert scratch < 5 * exact.nbytes


@pytest.mark.parametrize("rows", [48, 1024])
def test_work_follows_the_active_experts_and_their_rows(rows, monkeypatch):
    calls = []

    def counted(module, name, size):
        function = getattr(module, name)

        def wrapper(*args):
            jax.debug.callback(lambda: calls.append((name, size(*args))))
            return function(*args)

        monkeypatch.setattr(module, name, wrapper)

    counted(grouped_xla, "pick", lambda *_: 1)
    counted(grouped_xla, "contract", lambda _, rows: rows.shape[0])
    counted(lanes, "matvec", lambda *_: 1)
    weight, _ = random_weight("int4", (64, 8, 32))
    product = jax.jit(lambda sizes: quant.grouped_matmul(normal(rows, 32), weight, sizes, 0))
    per_group = -(-rows // 64)
    for active in 0, 1, 5, 40:
        calls.clear()
        product(per_group * (np.arange(64)[::-1] < active)).block_until_ready()
        jax.effects_barrier()
        assert sum(size for name, size in calls if name == "pick") == active
        assert sum(size for name, size in calls if name != "pick") == active * per_group


@pytest.mark.parametrize("rows", [4, 9])
@pytest.mark.parametrize("name", ["int4", "kernel", "fp8", "float32"])
def test_bfloat16_rounds_the_weights_once_and_accumulates_in_float32(name, rows):
    weight, exact = random_weight(name, (5, 8, 2048))
    x, sizes = normal(rows, 2048).astype(jnp.bfloat16), np.array([2, 0, 0, 1])
    out = quant.grouped_matmul(x, weight, sizes, 1)
    assert out.dtype == jnp.bfloat16
    assert_close(np.float32(out), grouped_product(x, exact.astype(jnp.bfloat16), sizes, 1), rtol=2**-8)


def test_the_variant_for_accelerators_matches_numpy():
    weight, exact = random_weight("fp8", SHAPE)
    x, sizes = normal(600, 64), np.array([1, 0, 520, 70])
    out = grouped_xla.grouped_matmul_xla(x, weight, jnp.asarray(sizes), 3, transposed=False, cpu=False)
    assert_close(out, grouped_product(x, exact, sizes, 3))


def test_float32_is_never_tf32_on_a_gpu():
    weight, _ = random_weight("int4", SHAPE)
    traced = product_and_pullback.trace(normal(ROWS, 64), normal(ROWS, 40), weight, SIZES, 0)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert ["[HIGHEST, HIGHEST]" in line for line in lines if "stablehlo.dot_general" in line] == [True, True]
