"""Rough times from operation counts and bandwidths. Nothing here is measured."""

import numpy as np

from jaxfill.checkpoints.sizing import FIT_LIVE, FIT_SKIP_FIRST, Setup
from jaxfill.models.host import HostModel
from jaxfill.models.mesh import model_devices
from jaxfill.models.moe import Moe
from jaxfill.models.placement import bytes_each
from jaxfill.planning.counting import active, pullback_operations, stored_bytes
from jaxfill.planning.hardware import Speeds

EFFICIENCY = 0.5  # The share of every peak rate that is taken to be reached.
DISK_GB_S = 3


def fit_seconds(host: HostModel, setup: Setup, speeds: Speeds, prompts_per_load: int) -> float:
    """For each prompt of a long fit. A streamed one reads the layers twice for every `prompts_per_load`."""
    config, parts, swept = host.config, model_devices(setup.mesh), host.blocks[1:]
    operations = sum(pullback_operations(config, block, FIT_LIVE, FIT_SKIP_FIRST) for block in swept)
    # Devices add up their shares of each position's MLP Jacobian: once for routed and once for dense weights.
    sums = sum(1 + (isinstance(block.mlp, Moe) and block.mlp.shared is not None) for block in swept)
    exchanged = sums * FIT_LIVE * 4 * config.embed**2 * 2 * (parts - 1) / parts
    busy = operations / parts / (1e12 * tflops(setup, speeds)) + exchanged / (1e9 * speeds.link_gb_s)
    working = busy / EFFICIENCY / setup.mesh["data"]
    if not setup.stream:
        return working
    # Reading overlaps the work on the way down the layers, but there is little to overlap on the way up.
    reading = stored_bytes(host.blocks) / (1e9 * DISK_GB_S) / prompts_per_load
    return reading + max(reading, working)


def token_seconds(host: HostModel, setup: Setup, speeds: Speeds) -> float:
    """For one row, whose time goes into reading each weight that it uses."""

    def held(tree: object) -> int:
        return bytes_each(tree, setup.dtype, setup.mesh)

    used = held(host.unembedding) + sum(active(block, held) for block in host.blocks)
    loaded = sum(active(block, stored_bytes) for block in host.blocks) if setup.stream else 0
    return used / (1e9 * speeds.memory_gb_s * EFFICIENCY) + loaded / (1e9 * DISK_GB_S)


def tflops(setup: Setup, speeds: Speeds) -> float:
    return speeds.float32_tflops if np.dtype(setup.dtype) == np.float32 else speeds.bfloat16_tflops


def assumptions(setup: Setup, speeds: Speeds) -> list[str]:
    link = f" and {speeds.link_gb_s:g} GB/s between any two" if model_devices(setup.mesh) > 1 else ""
    disk = f"The disk gives {DISK_GB_S} GB/s. Layers that stay in the host's page cache come faster."
    return [
        f"Times are estimates, not measurements. They assume {EFFICIENCY:.0%} of peak rates: "
        f"{tflops(setup, speeds):g} TFLOP/s and {speeds.memory_gb_s:g} GB/s of memory on each device{link}.",
        "They leave out loading, compiling and each step's latency, which rules a small model on a GPU.",
        *[disk] * setup.stream,
    ]
