"""Saving one part of a model as an Orbax checkpoint. Only conversion imports Orbax."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from jaxfill import files
from jaxfill.checkpoints import slabs
from jaxfill.checkpoints.manifest import Tensor

_SPLIT_BY_COLUMNS = re.compile(r"\.(o|down)_proj\.weight")


class _Leaf:
    """An array that is stored already."""


class _Lister(ocp.type_handlers.NumpyHandler):
    """Lists a leaf for Orbax's own handler to read. That one writes from whole arrays, and with no checksums."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        return []


def save_part(folder: Path, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    written = slabs.write_arrays(folder, arrays, lambda name: bool(_SPLIT_BY_COLUMNS.search(name)))
    _describe_to_orbax(folder, arrays)
    return {
        name: Tensor(
            shape=arrays[name].shape,
            dtype=arrays[name].dtype.name,
            crc32=crc32,
            files={file: each.size for file, each in stored.items()},
            chunk_crc32c={file: each.checksums for file, each in stored.items()},
        )
        for name, (crc32, stored) in written.items()
    }


def _describe_to_orbax(folder: Path, names: Iterable[str]) -> None:
    """Orbax writes its own files in a local folder, and alone, without waiting for a job's other processes."""
    alone = {"multiprocessing_options": ocp.options.MultiprocessingOptions(active_processes={0})}
    listers = ocp.type_handlers.create_type_handler_registry((_Leaf, _Lister()))
    with files.scratch_folder(folder) as scratch, _quiet_orbax():
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, use_zarr3=True, type_handler_registry=listers, **alone
        )
        with ocp.Checkpointer(handler, **alone) as checkpointer:
            checkpointer.save(scratch.resolve() / folder.name, {name: _Leaf() for name in names})
        for file in sorted((scratch / folder.name).iterdir()):
            if file.is_file():
                files.write_bytes(folder / file.name, file.read_bytes())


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
