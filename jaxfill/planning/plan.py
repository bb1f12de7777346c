"""A plan: the setup that `load` would need for a fit, and its cost in memory, disk and time."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxfill import files
from jaxfill.checkpoints import sizing
from jaxfill.checkpoints.folders import model_folder
from jaxfill.checkpoints.loading import choose_dtype
from jaxfill.checkpoints.sizing import FIT_LIVE, FIT_SKIP_FIRST, FIT_TOKENS, Devices, Setup
from jaxfill.files import PathLike
from jaxfill.lens.chunks import choose_chunks, scratch_bytes, streamed_groups
from jaxfill.models import footprint
from jaxfill.models.host import HostModel
from jaxfill.models.mesh import describe_mesh
from jaxfill.planning import counting, timing
from jaxfill.planning.hardware import JAX_MEMORY_SHARE, hardware_present, parse_hardware


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on each device. `run` and `fit` include the weights."""

    available: int
    weights: int
    cache_per_token: int
    run: int
    fit: int


@dataclasses.dataclass(frozen=True)
class Disk:
    """Bytes. A download is larger if it has parts that jaxfill drops, such as a vision tower."""

    download: int
    converted: int
    lens: int
    fit_state: int  # Kept beside the lens until the fit ends.


@dataclasses.dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    active_parameters: int
    devices: str
    mesh: str
    dtype: str
    stream: bool
    flags: str
    can_run: bool
    can_fit: bool
    memory: Memory
    disk: Disk
    estimated_fit_seconds_per_prompt: float | None  # None if it cannot be done, or the device is unknown.
    estimated_seconds_per_token: float | None
    notes: list[str]


def plan(model_or_config: PathLike, devices: str | None = None, dtype: Any = "auto") -> Plan:
    """Plans for a hub id, a model's folder or a `config.json`, on `devices` such as `8xH100`.

    By default it plans for the devices present. No weight is downloaded or read.
    """
    hardware = hardware_present() if devices is None else parse_hardware(devices)
    host = counting.shapes_from_config(_config_path(model_or_config))
    config, available, speeds = host.config, hardware.devices, hardware.speeds
    setup = _best_setup(host, choose_dtype(dtype, host, available.platform), available)
    can_run, can_fit = (sizing.fits(host, setup, available, fit=fit) for fit in (False, True))
    memory, prompts_per_load = _memory(host, setup, available)
    stored, entries = counting.stored_bytes(counting.all_weights(host)), (config.layers - 1) * config.embed**2
    notes = [
        *_other_setups(host, setup, available, can_run, can_fit),
        f"A fit is taken to cover every layer, with prompts of {FIT_TOKENS} tokens.",
    ]
    if devices and available.platform != "cpu":
        notes.append(
            f"JAX takes {JAX_MEMORY_SHARE:.0%} of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION is set."
        )
    if can_fit and setup.stream and available.platform != "cpu":
        notes.append(
            f"A streamed fit also keeps {sizing.show_bytes(8 * entries)} of running means in host memory."
        )
    if can_run:
        notes += timing.assumptions(setup, speeds) if speeds else ["This device's speed is not known."]
    return Plan(
        model=str(model_or_config),
        parameters=counting.parameters(counting.all_weights(host)),
        active_parameters=counting.active_parameters(host),
        devices=hardware.name,
        mesh=describe_mesh(setup.mesh),
        dtype=np.dtype(setup.dtype).name,
        stream=setup.stream,
        flags=setup.flags,
        can_run=can_run,
        can_fit=can_fit,
        memory=memory,
        # Each Jacobian is float32. Its contrast is too while the fit may resume, and bfloat16 afterwards.
        disk=Disk(download=stored, converted=stored, lens=6 * entries, fit_state=8 * entries),
        estimated_fit_seconds_per_prompt=(
            timing.fit_seconds(host, setup, speeds, prompts_per_load) if speeds and can_fit else None
        ),
        estimated_seconds_per_token=timing.token_seconds(host, setup, speeds) if speeds and can_run else None,
        notes=notes,
    )


def _config_path(name: PathLike) -> Path:
    path = files.path(name)
    if path.is_file() or (path.suffix.lower() == ".json" and not path.is_dir()):
        return path
    return model_folder(name, weights=False) / "config.json"


def _best_setup(host: HostModel, dtype: Any, devices: Devices) -> Setup:
    """Room for a fit comes first, and then resident weights. If nothing will do, the nearest miss."""
    setups = [sizing.default_setup(host, dtype, stream, devices) for stream in (False, True)]
    working = (each for fit in (True, False) for each in setups if sizing.fits(host, each, devices, fit=fit))
    return next(working, setups[-1])


def _memory(host: HostModel, setup: Setup, devices: Devices) -> tuple[Memory, int]:
    """Also returns how many prompts a fit takes through the layers together."""
    config, mesh, itemsize = host.config, setup.mesh, np.dtype(setup.dtype).itemsize
    needs, available = sizing.needs(host, setup, devices.platform), devices.free_each(mesh)
    free = max(available - needs.weights, 0)
    chunks = choose_chunks(config, FIT_LIVE, FIT_SKIP_FIRST, mesh, free, devices.platform)
    prompt = footprint.prompt_bytes(config, FIT_LIVE, FIT_SKIP_FIRST, mesh, itemsize)
    groups = streamed_groups(prompt, free) if setup.stream else 1
    fit = (
        needs.weights
        + needs.fit_state
        + (groups - 1) * prompt
        + scratch_bytes(config, chunks, FIT_SKIP_FIRST, mesh)
    )
    cache = footprint.cache_bytes(config, mesh, itemsize)
    memory = Memory(available, needs.weights, cache, needs.total(fit=False), max(fit, needs.total(fit=True)))
    return memory, groups * mesh["data"]


def _other_setups(host: HostModel, setup: Setup, devices: Devices, can_run: bool, can_fit: bool) -> list[str]:
    """What else is worth knowing when the plan is not a resident fit."""
    fitting, running = (sizing.alternatives(host, setup.dtype, devices, fit=fit) for fit in (True, False))
    notes = [
        f"A fit has room with {other.flags}."
        for other in fitting
        if not can_fit or (setup.stream and not other.stream)
    ]
    notes += [
        f"Reading and experiments have room with {other.flags}."
        for other in running
        if other not in fitting and (not can_run or (setup.stream and not other.stream))
    ]
    if not fitting:
        notes.append("A fit needs more memory or more devices, or fewer --max_tokens.")
    return notes
