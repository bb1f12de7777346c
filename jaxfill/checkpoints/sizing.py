"""Whether a model fits on some devices, and on which mesh. Pure functions of shapes: no weight is read."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfill import processes
from jaxfill.errors import JaxfillError
from jaxfill.models import footprint
from jaxfill.models.host import HostModel
from jaxfill.models.mesh import MeshShape, describe_mesh
from jaxfill.models.placement import bytes_each, table_dtype
from jaxfill.models.streaming import passing_bytes

# The fit that room is left for: `jaxfill fit` with its defaults.
FIT_TOKENS = 128
FIT_SKIP_FIRST = 16
FIT_LIVE = FIT_TOKENS - 1 - FIT_SKIP_FIRST


@dataclasses.dataclass(frozen=True)
class Devices:
    count: int
    free: int  # Bytes on each. CPU devices share this among them.
    platform: str

    def free_each(self, mesh: MeshShape) -> int:
        return self.free // (math.prod(mesh.values()) if self.platform == "cpu" else 1)


@dataclasses.dataclass(frozen=True)
class Setup:
    mesh: MeshShape
    dtype: Any
    stream: bool

    @property
    def flags(self) -> str:
        mesh = [f"--mesh={describe_mesh(self.mesh)}"] * (math.prod(self.mesh.values()) > 1)
        return " ".join([*mesh, f"--dtype={np.dtype(self.dtype).name}", *["--stream"] * self.stream])


@dataclasses.dataclass(frozen=True)
class Needs:
    """Bytes on each device."""

    weights: int
    running: int  # Besides the weights, to load them and to read or continue a short prompt.
    fit_state: int  # Besides the weights, for a fit of one prompt at a time, without its scratch memory.
    fit_scratch: int  # The least that will do. A fit takes more if it can.

    def total(self, *, fit: bool) -> int:
        return self.weights + max(self.running, self.fit_state + self.fit_scratch if fit else 0)


def needs(host: HostModel, setup: Setup, platform: str) -> Needs:
    config, mesh, dtype, itemsize = host.config, setup.mesh, setup.dtype, np.dtype(setup.dtype).itemsize
    layers = [(bytes_each(run[0], dtype, mesh), len(run)) for run in host.runs]
    unembedding = host.unembedding.replace(head=None) if config.tied else host.unembedding
    ends = bytes_each(host.embedding, table_dtype(host, dtype), mesh) + bytes_each(unembedding, dtype, mesh)
    blocks = passing_bytes(host, dtype, mesh) if setup.stream else sum(map(math.prod, layers))

    # Logits are computed in float32, so a narrower head may be widened whole.
    widened_head = bytes_each(host.unembedding.head, jnp.float32, mesh) if itemsize < 4 else 0
    prompt = FIT_TOKENS * (footprint.cache_bytes(config, mesh, itemsize) + 4 * config.vocab)
    running = max(widened_head + prompt, 0 if setup.stream else max(layers)[0])

    state = footprint.prompt_bytes(config, FIT_LIVE, FIT_SKIP_FIRST, mesh, itemsize)
    if platform == "cpu" or not setup.stream:  # A streamed fit keeps its means on the host.
        state += footprint.mean_bytes(config, mesh)
    if platform == "cpu" and itemsize < 4:  # It works on a copy of the gradients' bits.
        state += footprint.gradient_bytes(config, FIT_LIVE, mesh, itemsize)
    least = max(footprint.position_bytes(config, mesh), footprint.row_bytes(config, FIT_LIVE, FIT_SKIP_FIRST))
    # A fit gives scratch up to a quarter of what the weights leave, so its state must fit in the rest.
    return Needs(ends + blocks, running, state, max(least, state // 3))


def meshes(host: HostModel, devices: Devices) -> list[MeshShape]:
    """Meshes of all the devices, least model parallelism first. A host's CPU counts as one device."""
    count = processes.count() if devices.platform == "cpu" else devices.count
    experts = host.config.moe.router.experts if host.config.moe else 1
    return [
        {
            "data": count // parts,
            "expert": (by_expert := math.gcd(parts, experts)),
            "tensor": parts // by_expert,
        }
        for parts in range(1, count + 1)
        if count % parts == 0
    ]


def fits(host: HostModel, setup: Setup, devices: Devices, *, fit: bool) -> bool:
    return needs(host, setup, devices.platform).total(fit=fit) <= devices.free_each(setup.mesh)


def first_that_fits(
    host: HostModel, dtype: Any, stream: bool, devices: Devices, *, fit: bool
) -> Setup | None:
    setups = (Setup(mesh, dtype, stream) for mesh in meshes(host, devices))
    return next((setup for setup in setups if fits(host, setup, devices, fit=fit)), None)


def default_setup(host: HostModel, dtype: Any, stream: bool, devices: Devices) -> Setup:
    """The least model parallelism that leaves room for a fit or, failing that, the mesh that leaves most."""
    return first_that_fits(host, dtype, stream, devices, fit=True) or min(
        (Setup(mesh, dtype, stream) for mesh in meshes(host, devices)),
        key=lambda setup: needs(host, setup, devices.platform).total(fit=True),
    )


def alternatives(host: HostModel, dtype: Any, devices: Devices, *, fit: bool) -> list[Setup]:
    """At most one resident and one streamed setup that would do, each in `dtype` if it can be."""

    def best(stream: bool) -> Setup | None:
        for each in dict.fromkeys((dtype, jnp.bfloat16)):
            if fits(host, setup := default_setup(host, each, stream, devices), devices, fit=fit):
                return setup
        return None

    return [setup for setup in map(best, (False, True)) if setup]


def choose_setup(
    name: str,
    host: HostModel,
    dtype: Any,
    mesh: MeshShape | None,
    stream: bool,
    devices: Devices,
    *,
    fit: bool = False,
) -> Setup:
    """Fills in the mesh if none was given, and refuses a model that cannot run, saying what would work."""
    setup = Setup(mesh, dtype, stream) if mesh else default_setup(host, dtype, stream, devices)
    needed, free = needs(host, setup, devices.platform).total(fit=fit), devices.free_each(setup.mesh)
    if needed <= free:
        return setup
    advice = " or ".join(other.flags for other in alternatives(host, dtype, devices, fit=fit))
    raise JaxfillError(
        f"{name} does not fit: with {setup.flags} it needs {show_bytes(needed)}{' for a fit' * fit} on each device, "
        f"and {show_bytes(free)} is free. "
        + (f"It would fit with {advice}." if advice else "Even --stream needs more memory or more devices.")
        + " `jaxfill plan` gives the figures for any devices."
    )


def show_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"
