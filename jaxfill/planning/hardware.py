"""The devices that a plan can be made for."""

import re
from dataclasses import dataclass

import jax
import psutil

from jaxfill.checkpoints.loading import devices_present
from jaxfill.checkpoints.sizing import Devices
from jaxfill.errors import JaxfillError
from jaxfill.models.mesh import free_memory

JAX_MEMORY_SHARE = 0.75  # What JAX takes of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.
MAX_DEVICES = 4096


@dataclass(frozen=True)
class Speeds:
    """Peak rates of one device."""

    bfloat16_tflops: float  # Dense, accumulating in float32.
    float32_tflops: float  # Without TF32, which jaxfill never uses.
    memory_gb_s: float
    link_gb_s: float  # To its neighbours, in one direction.


# Gigabytes and speeds of the SXM versions, where there is a choice.
GPUS = {
    "H100": (80, Speeds(989, 67, 3350, 450)),
    "H200": (141, Speeds(989, 67, 4800, 450)),
    "B200": (180, Speeds(2250, 75, 7700, 900)),
    "A100-40GB": (40, Speeds(312, 19.5, 1555, 300)),
    "A100-80GB": (80, Speeds(312, 19.5, 2039, 300)),
    "L40S": (48, Speeds(362, 91.6, 864, 32)),
    "RTX4090": (24, Speeds(165, 82.6, 1008, 32)),
}
_CORE_TFLOPS = 0.08
_CPU_MEMORY_GB_S = 20


@dataclass(frozen=True)
class Hardware:
    name: str
    devices: Devices
    speeds: Speeds | None  # None for a device that is present but not in the table.


def parse_hardware(spec: str) -> Hardware:
    """Reads `8xH100`, `A100-80GB`, or `cpu` for this machine's."""
    count, kind = re.fullmatch(r"(?:\s*(\d{1,9})\s*[x×*])?(.*)", spec, re.IGNORECASE | re.DOTALL).groups("1")  # type: ignore[union-attr]
    if _key(kind) == "cpu" and int(count) == 1:
        return _cpu()
    name = next((name for name in GPUS if _key(name) == _key(kind)), None)
    if name is None or not 1 <= int(count) <= MAX_DEVICES:
        raise JaxfillError(
            f"Cannot read the devices {spec!r}. Give cpu, or from 1 to {MAX_DEVICES} of "
            f"{', '.join(GPUS)}, as in 8xH100."
        )
    gigabytes, speeds = GPUS[name]
    return Hardware(
        f"{int(count)}x{name}", Devices(int(count), int(gigabytes * 1e9 * JAX_MEMORY_SHARE), "gpu"), speeds
    )


def hardware_present() -> Hardware:
    devices, kind = devices_present(), jax.local_devices()[0].device_kind
    return (
        _cpu() if devices.platform == "cpu" else Hardware(f"{devices.count}x{kind}", devices, speeds_of(kind))
    )


def speeds_of(device_kind: str) -> Speeds | None:
    """From the driver's name for a card, such as `NVIDIA A100-SXM4-80GB`."""
    kind = device_kind.replace(" ", "")
    return next(
        (speeds for name, (_, speeds) in GPUS.items() if all(part in kind for part in name.split("-"))), None
    )


def _cpu() -> Hardware:
    tflops = _CORE_TFLOPS * (psutil.cpu_count() or 1)
    devices = Devices(1, free_memory(jax.local_devices(backend="cpu")[0]), "cpu")
    return Hardware("this machine's CPU", devices, Speeds(tflops, tflops, _CPU_MEMORY_GB_S, _CPU_MEMORY_GB_S))


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removesuffix("gb")
