"""Weights before they reach a device: modules whose leaves are read only when, and where, they are sliced."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfill.models.block import Block
from jaxfill.models.config import ModelConfig
from jaxfill.models.layers import Embedding, Unembedding

_ALIGNMENT = 64


@dataclass(frozen=True)
class Deferred:
    """Stands in for an array, as a memory map does."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[tuple[slice, ...]], np.ndarray]  # Gets one slice per axis.

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.read((*index, *[slice(None)] * (len(self.shape) - len(index))))

    def astype(self, dtype: Any) -> "Deferred":
        if self.dtype == dtype:
            return self
        return Deferred(self.shape, np.dtype(dtype), lambda index: _aligned_copy(self.read(index), dtype))


def copied(source: Any) -> Deferred:
    """Copies what is read-only, as a file's pages are. A CPU device may keep the very memory that it is given."""

    def read(index: tuple[slice, ...]) -> np.ndarray:
        part = np.asarray(source[index])
        return part if part.flags.writeable else _aligned_copy(part, part.dtype)

    return Deferred(source.shape, source.dtype, read)


def _aligned_copy(array: np.ndarray, dtype: Any) -> np.ndarray:
    """Aligned so that a CPU device need not copy it again."""
    size = array.size * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    np.copyto(copy, array, casting="unsafe")
    return copy


def stacked(parts: Sequence[Any]) -> Deferred:
    """`np.stack(parts)`, deferred."""

    def read(index: tuple[slice, ...]) -> np.ndarray:
        pieces = [np.asarray(part[index[1:]]) for part in parts[index[0]]]
        return pieces[0][None] if len(pieces) == 1 else np.stack(pieces)

    return Deferred((len(parts), *parts[0].shape), parts[0].dtype, read)


def selected(source: Any, rows: Sequence[int], count: int) -> Deferred:
    """`source[rows]` followed by zeros, `count` rows in all, deferred."""
    shape = (count, *source.shape[1:])

    def read(index: tuple[slice, ...]) -> np.ndarray:
        part = np.zeros([len(range(size)[cut]) for size, cut in zip(shape, index, strict=True)], source.dtype)
        for place, row in enumerate(rows[index[0]]):
            part[place : place + 1] = source[(slice(row, row + 1), *index[1:])]
        return part

    return Deferred(shape, source.dtype, read)


@dataclass(frozen=True)
class HostModel:
    """Each block is one layer, with no leading layer axis. If the config is tied, so are the two tables."""

    config: ModelConfig
    embedding: Embedding
    blocks: tuple[Block, ...]
    unembedding: Unembedding

    @functools.cached_property
    def runs(self) -> list[list[Block]]:
        """Consecutive blocks of one kind and format, which can be stacked."""

        def kind(block: Block) -> Any:
            leaves, structure = jax.tree.flatten(block)
            return structure, [(tuple(leaf.shape), np.dtype(leaf.dtype)) for leaf in leaves]

        return [list(run) for _, run in itertools.groupby(self.blocks, kind)]
