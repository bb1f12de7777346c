import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxfill import quant
from tests.quant.reference import FORMATS, normal, random_weight


@pytest.mark.parametrize("name", FORMATS)
def test_partitioned_product_and_gradient_match_numpy(name):
    weight, exact = random_weight(name, (32, 128))
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("rows", "columns"))
    specs = quant.partition_specs(weight, P("rows", "columns"))
    weight = jax.device_put(weight, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    x, cotangent = normal(2, 3, 128), normal(2, 3, 32)

    @jax.jit
    def run(x, weight):
        out, pull = jax.vjp(lambda x: quant.matmul(x, weight), x)
        return out, pull(cotangent)[0]

    out, gradient = run(x, weight)
    np.testing.assert_allclose(out, x @ np.float64(exact).T, atol=1e-5)
    np.testing.assert_allclose(gradient, cotangent @ np.float64(exact), atol=1e-5)


@pytest.mark.parametrize("name", ["bfloat16", "int4"])
def test_bfloat16_accumulates_in_float32(name):
    weight, exact = random_weight(name, (8, 4096))
    x = normal(3, 4096).astype(jnp.bfloat16)
    out = jax.jit(quant.matmul)(x, weight)
    assert out.dtype == jnp.bfloat16
    expected = np.float64(x) @ np.float64(exact.astype(jnp.bfloat16)).T
    np.testing.assert_allclose(np.float32(out), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_the_backward_pass_keeps_only_the_stored_weights(name):
    weight, _ = random_weight(name, (128, 128))
    pull = jax.eval_shape(lambda x, w: jax.vjp(lambda x: quant.matmul(x, w), x)[1], normal(1, 128), weight)

    def size(tree):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    assert size(weight) <= size(pull) < 1.01 * size(weight)
