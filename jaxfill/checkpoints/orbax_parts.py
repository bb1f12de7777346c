"""Saving one part of a model as an Orbax checkpoint. Only conversion imports Orbax."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from jaxfill.checkpoints import zarr_arrays
from jaxfill.checkpoints.manifest import Tensor

_SPLIT_BY_COLUMNS = re.compile(r"\.(o|down)_proj\.weight")


@dataclass
class _Leaf:
    array: Any
    crc32: int = 0  # Known once it is written.


class _SlabWriter(ocp.type_handlers.NumpyHandler):
    """Writes what Orbax's own handler reads. That one needs whole arrays in memory, and has no checksums."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        for leaf, info in zip(values, infos, strict=True):
            by_columns = _SPLIT_BY_COLUMNS.search(info.name) is not None
            leaf.crc32 = zarr_arrays.write_array(Path(info.parent_dir, info.name), leaf.array, by_columns)
        return []


def save_part(folder: Path, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    leaves = {name: _Leaf(array) for name, array in arrays.items()}
    writers = ocp.type_handlers.create_type_handler_registry((_Leaf, _SlabWriter()))
    with _quiet_orbax():
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=writers)
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder.resolve(), leaves)
    return {
        name: Tensor(
            shape=leaf.array.shape,
            dtype=leaf.array.dtype.name,
            crc32=leaf.crc32,
            files={file.name: file.stat().st_size for file in sorted((folder / name).iterdir())},
        )
        for name, leaf in leaves.items()
    }


@contextlib.contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Orbax warns of each feature that is not used, and absl gives a bare root logger a handler for good."""
    orbax, placeholder = logging.getLogger("absl"), logging.NullHandler()
    level = orbax.level
    orbax.setLevel(logging.ERROR)
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
        orbax.setLevel(level)
