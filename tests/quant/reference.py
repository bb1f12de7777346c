"""Random weights of each format beside their exact values, built in numpy without the code under test."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxfill import quant

FORMATS = ["float32", "bfloat16", "int4", "kernel", "fp8"]


def random_int4(shape, group_size=32, scale_dtype=ml_dtypes.bfloat16):
    rng = np.random.default_rng(0)
    integers = rng.integers(-8, 8, shape)
    scales = rng.uniform(0.005, 0.02, (*shape[:-1], shape[-1] // group_size)).astype(scale_dtype)
    stored = (integers + 8).astype(np.uint8)
    packed = np.ascontiguousarray(stored[..., 0::2] | stored[..., 1::2] << 4).view("<i4")
    exact = integers.astype(np.float32) * np.repeat(scales.astype(np.float32), group_size, axis=-1)
    return quant.Int4(jnp.asarray(packed), jnp.asarray(scales), group_size), exact


def random_fp8(shape, block=(16, 32)):
    rng = np.random.default_rng(0)
    values = rng.uniform(-448, 448, shape).astype(ml_dtypes.float8_e4m3fn)
    blocks = -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
    scales = rng.uniform(1e-4, 4e-4, (*shape[:-2], *blocks)).astype(np.float32)
    exact = values.astype(np.float32)
    for i, j in np.ndindex(blocks):
        rows, columns = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
        exact[..., rows, columns] *= scales[..., i, j, None, None]
    return quant.Fp8(jnp.asarray(values), jnp.asarray(scales), block), exact


def random_weight(name, shape):
    if name == "fp8":
        return random_fp8(shape)
    if name == "int4":
        return random_int4(shape)
    if name == "kernel":
        weight, exact = random_int4(shape)
        integers = np.rint(exact / np.repeat(np.asarray(weight.scales, np.float32), 32, axis=-1))
        return quant.KernelInt4(jnp.asarray(integers.astype(ml_dtypes.int4)), weight.scales.mT, 32), exact
    weight = (0.1 * normal(*shape)).astype(jnp.dtype(name))
    return jnp.asarray(weight), weight.astype(np.float32)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def grouped_product(x, exact, group_sizes, first_group):
    """The grouped matmul in float64. Pass `exact.mT` for its transpose."""
    out = np.zeros((len(x), exact.shape[1]))
    for row, group in enumerate(np.repeat(np.arange(len(group_sizes)), group_sizes)):
        out[row] = exact[first_group + group].astype(np.float64) @ np.asarray(x[row], np.float64)
    return out
