import functools
import logging
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfill import quant
from jaxfill.quant import device
from tests.quant.reference import random_fp8, random_int4


def test_the_kernel_layout_keeps_every_number():
    weight, exact = random_int4((2, 128, 256))
    laid_out = jax.jit(lambda w: quant.for_device(w, kernel=True))(weight)
    assert isinstance(laid_out, quant.KernelInt4)
    assert quant.shape_of(laid_out) == exact.shape
    np.testing.assert_array_equal(quant.dequantize(laid_out, jnp.float32), exact)
    assert quant.for_device(laid_out, kernel=True) is laid_out
    assert quant.for_device(weight, kernel=False) is weight


def test_weights_that_the_kernel_cannot_take_are_left_alone():
    for weight, _ in [
        random_int4((64, 128)),
        random_int4((128, 96)),
        random_int4((128, 128), group_size=64),
        random_int4((128, 128), scale_dtype=np.float16),
        random_fp8((128, 128)),
    ]:
        assert quant.for_device(weight, kernel=True) is weight


def test_a_cpu_uses_xla_and_says_why(caplog):
    quant.use_kernel.cache_clear()
    with caplog.at_level(logging.INFO):
        assert not quant.use_kernel(jax.devices("cpu")[0])
    assert "needs a Hopper GPU" in caplog.text


@pytest.mark.parametrize(
    ("capability", "version", "outcome", "used", "message"),
    [
        ("9.0", (0, 11, 2), 1e-3, True, "use the fused kernel"),
        ("9.0", (0, 11, 2), 0.1, False, "differs"),
        ("9.0", (0, 11, 2), np.nan, False, "differs"),
        ("9.0", (0, 11, 2), RuntimeError("no ptxas"), False, "no ptxas"),
        ("9.0", (0, 10, 1), 0.0, False, "needs jax 0.11.2"),
        ("10.0", (0, 11, 2), 0.0, False, "needs a Hopper GPU"),
    ],
)
def test_a_gpu_uses_the_kernel_only_after_it_agrees(
    capability, version, outcome, used, message, monkeypatch, caplog
):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(device, "kernel_error", mock.Mock(side_effect=[outcome]))
    gpu = mock.Mock(platform="gpu", compute_capability=capability)
    with caplog.at_level(logging.INFO):
        assert [quant.use_kernel(gpu), quant.use_kernel(gpu)] == [used, used]
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize("fault", [1.0, 1.05, np.nan])
def test_the_comparison_sees_a_faulty_path(fault, monkeypatch):
    def faulty(x, weight, *routing):
        out = quant.grouped_matmul(x, weight, *routing)
        return out * fault if isinstance(weight, quant.KernelInt4) else out

    monkeypatch.setattr(device, "grouped_matmul", faulty)
    monkeypatch.setattr(device, "TRIALS", device.TRIALS[1:2])
    # A new function, or jit would reuse the trace of the previous fault.
    monkeypatch.setattr(device, "_compare_paths", functools.partial(device._compare_paths))
    error = device.kernel_error(jax.devices()[0])
    # On a CPU the two layouts sum in different orders, which can move a result by one step of bfloat16.
    assert error <= 2**-7 if fault == 1 else error > 0.04


def test_importing_the_package_leaves_pallas_out():
    code = "import sys, jaxfill.quant; sys.exit('jax.experimental.pallas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
