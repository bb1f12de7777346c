"""The hardware's limits, measured with JAX and with torch. The better figure counts."""

from collections.abc import Callable
from typing import Any

from benchmarks.measure import best
from benchmarks.row import Conditions, Limits

# A matmul's side, a copy's bytes (far past any cache), and how many of each are launched at a time.
_SIZES = {"cpu": (1536, 2**27, 1), "cuda": (8192, 2**32, 10)}
_DTYPES = {"cpu": "float32", "cuda": "bfloat16"}


def gpu_name() -> str | None:
    import jax

    return jax.devices()[0].device_kind if jax.default_backend() == "gpu" else None


def with_jax(conditions: Conditions) -> Limits:
    import jax
    import numpy as np

    side, size, _ = _SIZES[conditions.device]
    matrix = jax.device_put(np.random.default_rng(0).random((side, side), np.float32)).astype(
        _DTYPES[conditions.device]
    )
    multiply = jax.jit(lambda matrix: jax.numpy.matmul(matrix, matrix, precision="highest"))
    # In place, or the time would go to the system's zeroing of fresh pages.
    rewrite, held = jax.jit(lambda array: array + 1, donate_argnums=0), [jax.numpy.zeros(size // 4)]

    def copy() -> Any:
        held.append(rewrite(held.pop()))
        return held

    return _rates(conditions, lambda: multiply(matrix), copy, jax.block_until_ready)


def with_torch(conditions: Conditions) -> Limits:
    from benchmarks.peers.models import finished, torch

    side, size, _ = _SIZES[conditions.device]
    matrix = torch.rand(
        side, side, device=conditions.device, dtype=getattr(torch, _DTYPES[conditions.device])
    )
    source, target = torch.ones(2, size // 4, device=conditions.device)
    return _rates(conditions, lambda: matrix @ matrix, lambda: target.copy_(source), finished)


def _rates(conditions: Conditions, multiply: Callable, copy: Callable, wait: Callable) -> Limits:
    side, size, launches = _SIZES[conditions.device]

    def seconds(launch: Callable) -> float:
        wait(launch())
        return best(lambda: wait([launch() for _ in range(launches)]))[0] / launches

    return Limits(2 * side**3 / seconds(multiply), 2 * size / seconds(copy))
