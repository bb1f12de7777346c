"""`jaxfill.load`."""

import logging
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfill import processes, quant
from jaxfill.checkpoints import folders
from jaxfill.checkpoints.assembly import assemble
from jaxfill.checkpoints.checkpoint import describe, open_checkpoint
from jaxfill.checkpoints.sizing import Devices, Setup, choose_setup
from jaxfill.checkpoints.tensors import Tensors
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.models.decoder import Layers, ResidentLayers
from jaxfill.models.host import HostModel
from jaxfill.models.mesh import MeshShape, free_memory, make_mesh, parse_mesh
from jaxfill.models.model import Model
from jaxfill.models.placement import Placement
from jaxfill.models.streaming import StreamedLayers
from jaxfill.progress import progress_bar

logger = logging.getLogger(__name__)

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}


def load(
    model: PathLike,
    *,
    dtype: Any = "auto",
    mesh: str | MeshShape | None = None,
    stream: bool = False,
    to_fit: bool = False,
) -> Model:
    """Loads a hub id, a Hugging Face folder or a converted checkpoint.

    `dtype` is `float32` or `bfloat16`; `auto` is bfloat16 for a bfloat16 checkpoint on an accelerator, and
    otherwise float32. `mesh` is like `expert=4,tensor=2`. By default a CPU uses one device, and accelerators
    split the model as little as leaves room for a fit, the rest being replicas. With `stream`, only a layer
    or two is held at a time. A model that cannot fit is refused before its weights are downloaded or read;
    with `to_fit`, so is one that leaves no room for a fit with the default settings.
    """
    processes.join()
    _cache_compiled_programs()
    shape, devices = parse_mesh(mesh) if mesh else None, devices_present()
    if shape:
        make_mesh(shape)  # Too few devices are reported before anything is downloaded.

    def set_up(host: HostModel) -> Setup:
        return choose_setup(
            str(model), host, choose_dtype(dtype, host, devices.platform), shape, stream, devices, fit=to_fit
        )

    if not folders.is_folder(model):
        config, _, quantization = describe(folders.model_folder(model, weights=False) / "config.json")
        set_up(assemble(config, Tensors(quantization)))  # Refuses before the weights are downloaded.
    checkpoint = open_checkpoint(model)
    processes.require_same("model", lambda: vars(checkpoint.fingerprint))
    host = checkpoint.host
    setup = set_up(host)
    if devices.platform != "cpu" and not shape:
        logger.info("Loading %s with %s.", model, setup.flags)
    device_mesh = make_mesh(setup.mesh)
    packed = checkpoint.quantization.int4_group and host.config.moe and setup.dtype == jnp.bfloat16
    kernel = bool(packed) and quant.use_kernel(device_mesh.local_devices[0])
    placement = Placement(device_mesh, setup.dtype, kernel)
    layers: Layers = StreamedLayers(host, placement) if stream else _load_layers(host, placement)
    decoder = placement.decoder(host, layers)
    processes.from_each(
        None
    )  # Hosts load at their own pace, and a collective would not wait long for the last.
    return Model(decoder, checkpoint)


def devices_present() -> Devices:
    free = min(processes.from_each(min(map(free_memory, jax.local_devices()))))
    return Devices(jax.device_count(), free, jax.default_backend())


def choose_dtype(dtype: Any, host: HostModel, platform: str) -> Any:
    if isinstance(dtype, str) and dtype == "auto":
        stored = host.embedding.tokens.weight.dtype  # type: ignore[union-attr]
        return jnp.bfloat16 if platform != "cpu" and stored == jnp.bfloat16 else jnp.float32
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in DTYPES:
        raise JaxfillError(f"The dtype must be auto, float32 or bfloat16, not {name}.")
    return DTYPES[name]


def _load_layers(host: HostModel, placement: Placement) -> ResidentLayers:
    with progress_bar("Loading", len(host.blocks), "layer") as bar:
        return placement.put_layers(host, bar.update)


def _cache_compiled_programs() -> None:
    """Unless the user has set up JAX's cache themselves."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxfill" / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
