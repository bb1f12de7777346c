"""The device mesh. Its axes are always `data`, `expert` and `tensor`, each of size 1 unless asked for."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxfill import processes
from jaxfill.errors import JaxfillError
from jaxfill.models import host_memory

AXES = ("data", "expert", "tensor")
MODEL_AXES = ("expert", "tensor")  # Together they split every weight that is not a routed expert's.
MeshShape = Mapping[str, int]


def parse_mesh(spec: str | MeshShape) -> dict[str, int]:
    """Reads `expert=4,tensor=2`, or the same as a mapping."""
    pairs: Any = (
        [part.partition("=")[::2] for part in spec.split(",")] if isinstance(spec, str) else spec.items()
    )
    shape: dict[str, int] = {}
    for axis, size in ((axis.strip().lower(), str(size).strip()) for axis, size in pairs):
        if axis not in AXES or axis in shape or not size.isdecimal() or int(size) < 1:
            raise JaxfillError(
                f"Cannot read the mesh {spec!r}. Give each of {', '.join(AXES)} at most once, "
                "as in expert=4,tensor=2."
            )
        shape[axis] = int(size)
    return {axis: shape.get(axis, 1) for axis in AXES}


def describe_mesh(shape: MeshShape) -> str:
    return ",".join(f"{axis}={size}" for axis, size in shape.items() if size > 1) or "data=1"


def model_devices(shape: MeshShape) -> int:
    """How many devices share one copy of the weights."""
    return math.prod(shape[axis] for axis in MODEL_AXES)


def dividing_axes(count: int, shape: MeshShape) -> tuple[str, ...]:
    """The model axes that cut `count` things into the most equal parts."""
    parts = {
        axes: math.prod(shape[axis] for axis in axes) for axes in ((), ("tensor",), ("expert",), MODEL_AXES)
    }
    return max((axes for axes in parts if count % parts[axes] == 0), key=parts.__getitem__)


def make_mesh(shape: MeshShape) -> Mesh:
    """Takes as many devices from each process. The last axes, which talk the most, stay within one."""
    sizes, hosts = [shape[axis] for axis in AXES], processes.count()
    if (needed := math.prod(sizes)) > jax.device_count():
        raise JaxfillError(
            f"The mesh {describe_mesh(shape)} needs {needed} devices, but JAX finds {jax.device_count()}."
        )
    devices = [each for host in range(hosts) for each in jax.local_devices(host)[: needed // hosts]]
    if len(devices) != needed:
        raise JaxfillError(
            f"The mesh {describe_mesh(shape)} has {needed} devices, which {hosts} processes cannot share equally."
        )
    return Mesh(np.reshape(devices, sizes), AXES, axis_types=(AxisType.Auto,) * len(AXES))  # type: ignore[call-overload]


def on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def readable(tree: Any, mesh: Mesh) -> Any:
    """Gives every process all of each array, so that NumPy can take it. Within one process it always can."""
    return _copier(mesh)(tree) if mesh.is_multi_process else tree


@functools.cache
def _copier(mesh: Mesh) -> Callable[[Any], Any]:
    return jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, PartitionSpec()))


def to_host(tree: Any) -> Any:
    """`jax.device_get`, also for arrays that are split between processes, all of which must then call it."""

    def whole(array: Any) -> Any:
        here = not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
        return array if here else readable(array, array.sharding.mesh)

    return jax.device_get(jax.tree.map(whole, tree))


def constrain(array: Array, mesh: Mesh, *spec: Any) -> Array:
    return (
        array
        if mesh.size == 1
        else jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*spec)))
    )


def split_batch(array: Array, mesh: Mesh) -> Array:
    return constrain(array, mesh, "data")


def split_cache(stored: Array, mesh: Mesh) -> Array:
    """Splits `[layer, batch, position, head, dim]` by batch and head. Latents have no head axis."""
    heads = dividing_axes(stored.shape[3], mesh.shape) if stored.ndim == 5 else ()
    return constrain(stored, mesh, None, "data", None, heads)


def take_rows(table: Array, ids: Array, mesh: Mesh) -> Array:
    """`table[ids]`, for a table that is split by row."""
    if mesh.size == 1 or ids.size > 1:
        return jnp.take(table, ids, axis=0)
    # XLA on a GPU turns a lone lookup into a slice, for which it gathers the whole table on every device.
    return jnp.take(table, jnp.append(ids, 0), axis=0)[0].reshape(*ids.shape, -1)


def free_memory(device: jax.Device) -> int:
    """Bytes that this process can still allocate on `device`."""
    stats = device.memory_stats()
    if device.platform == "cpu" or not stats:
        return host_memory.available()
    return stats["bytes_limit"] - stats["bytes_in_use"]


def free_memory_each(mesh: Mesh) -> int:
    """The least that any device of the mesh has free. CPU devices share the host's memory."""
    devices = mesh.local_devices
    here = min(map(free_memory, devices)) // (len(devices) if on_cpu(mesh) else 1)
    # Shapes are chosen by this figure, and all processes must choose alike.
    return min(processes.from_each(here))
