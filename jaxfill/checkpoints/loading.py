"""`jaxfill.load`."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfill import quant
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.models.decoder import Layers, ResidentLayers
from jaxfill.models.host import HostModel
from jaxfill.models.mesh import MeshShape, make_mesh, parse_mesh
from jaxfill.models.model import Model
from jaxfill.models.placement import Placement, runs_of_like_blocks
from jaxfill.models.streaming import StreamedLayers
from jaxfill.progress import progress_bar

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}


def load(
    model: PathLike, *, dtype: Any = "auto", mesh: str | MeshShape | None = None, stream: bool = False
) -> Model:
    """Loads a hub id, a Hugging Face folder or a converted checkpoint.

    `dtype` is `float32` or `bfloat16`; `auto` is bfloat16 for a bfloat16 checkpoint on an accelerator, and
    otherwise float32. `mesh` is like `expert=4,tensor=2`. With `stream`, only a layer or two is held at a time.
    """
    _cache_compiled_programs()
    checkpoint = open_checkpoint(model)
    host = checkpoint.host
    chosen_dtype = choose_dtype(dtype, host, jax.default_backend())
    devices = make_mesh(parse_mesh(mesh or "data=1"))
    packed = checkpoint.quantization.int4_group and host.config.moe and chosen_dtype == jnp.bfloat16
    placement = Placement(devices, chosen_dtype, bool(packed) and quant.use_kernel(devices.local_devices[0]))
    layers: Layers = StreamedLayers(host.blocks, placement) if stream else _load_layers(host, placement)
    return Model(placement.decoder(host, layers), checkpoint)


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
        return ResidentLayers(
            tuple(placement.put_stack(run, bar.update) for run in runs_of_like_blocks(host.blocks))
        )


def _cache_compiled_programs() -> None:
    """Unless the user has set up JAX's cache themselves."""
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxfill" / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
