"""The key-value cache: a value that users read, edit, splice, fork and continue from."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxfill.errors import JaxfillError
from jaxfill.models.layers import Frame
from jaxfill.models.selection import Indices, Selection, per_row, resolve, resolve_layers

Entries = dict[str, Array]


class LayerCache(struct.PyTreeNode):
    """One layer's handle on the whole cache, which lets a scan update it in place."""

    entries: Entries
    layer: Int[Array, ""]

    def write(self, new: Entries, frame: Frame) -> "LayerCache":
        rows = jnp.arange(len(frame.positions))[:, None]

        def put(stored: Array, values: Array) -> Array:
            slots = jnp.where(frame.valid, frame.positions, stored.shape[2])
            return stored.at[self.layer, rows, slots].set(values, mode="drop")

        return self.replace(entries=jax.tree.map(put, self.entries, new))

    def read(self) -> Entries:
        return {name: stored[self.layer] for name, stored in self.entries.items()}


class Cache(struct.PyTreeNode):
    """Each entry is `[layer, batch, position, ...]`, indexed by absolute position and zero past a row's length.

    The entries are `keys` (after RoPE) and `values` or, under latent attention, `latents` and `rope_keys`.
    Every method returns a new cache, and a run never changes the one it was given.
    """

    entries: Entries
    # The last token's final residual, from which generation can go on with no new text. Any change to the
    # entries drops it, or the next token would not feel the change.
    last_residual: Float[Array, "batch embed"] | None
    lengths: tuple[int, ...] = struct.field(pytree_node=False)

    def __getitem__(self, name: str) -> Array:
        if name not in self.entries:
            raise JaxfillError(f"This cache holds {' and '.join(self.entries)}, not {name!r}.")
        return self.entries[name][:, :, : max(self.lengths)]

    @property
    def capacity(self) -> int:
        return next(iter(self.entries.values())).shape[2]

    def fork(self, copies: int) -> "Cache":
        """Repeats each row, so that rows `a, b` become `a, a, b, b`."""
        return self.rows(np.repeat(np.arange(len(self.lengths)), copies))

    def rows(self, rows: Indices) -> "Cache":
        """Picks, reorders or repeats batch rows."""
        index = resolve(rows, len(self.lengths), "rows")
        return Cache(
            {name: stored[:, index] for name, stored in self.entries.items()},
            None if self.last_residual is None else self.last_residual[index],
            tuple(self.lengths[row] for row in index),
        )

    def truncate(self, lengths: int | Sequence[int]) -> "Cache":
        """Forgets each row's positions from its new length on."""
        kept = np.atleast_1d(lengths)
        if len(kept) not in (1, len(self.lengths)) or (kept < 0).any() or (kept > self.lengths).any():
            raise JaxfillError(f"Cannot truncate rows of lengths {self.lengths} to {lengths}.")
        kept = np.broadcast_to(kept, len(self.lengths))
        cleared = self._where(
            self._mask([slice(length, None) for length in kept], None), dict.fromkeys(self.entries, 0)
        )
        return Cache(cleared.entries, None, tuple(kept.tolist()))

    def edit(
        self,
        name: str,
        change: Callable[[Array], Array],
        *,
        positions: Selection | None = None,
        layers: Indices | None = None,
    ) -> "Cache":
        """Replaces entry `name` by `change(cache[name])` at the chosen positions and layers (default: all)."""
        changed = change(self[name])
        try:
            changed = jnp.broadcast_to(changed, self[name].shape)
        except ValueError as error:
            raise JaxfillError(f"The changed {name} must keep the shape {self[name].shape}.") from error
        return self._where(self._mask(positions, layers), resized({name: changed}, self.capacity))

    def splice(
        self, source: "Cache", *, positions: Selection | None = None, layers: Indices | None = None
    ) -> "Cache":
        """Takes the chosen positions (default: all that `source` has) from another cache, row for row."""
        if len(source.lengths) != len(self.lengths):
            raise JaxfillError(
                f"Cannot splice {len(source.lengths)} rows into {len(self.lengths)}; fork first."
            )
        if positions is None:
            positions = [range(length) for length in source.lengths]
        mask = self._mask(positions, layers)
        if (mask.any(0) & (np.arange(self.capacity) >= np.array(source.lengths)[:, None])).any():
            raise JaxfillError(
                f"The source cache ends before those positions: its lengths are {source.lengths}."
            )
        return self._where(mask, resized(source.entries, self.capacity))

    def _mask(self, positions: Selection | None, layers: Indices | None) -> np.ndarray:
        mask = np.zeros(next(iter(self.entries.values())).shape[:3], bool)
        chosen_layers = np.array(resolve_layers(layers, len(mask)))[:, None]
        rows = per_row(slice(None) if positions is None else positions, len(self.lengths), "positions")
        for row, (chosen, length) in enumerate(zip(rows, self.lengths, strict=True)):
            mask[chosen_layers, row, resolve(chosen, length, f"cached positions of row {row}")] = True
        return mask

    def _where(self, mask: np.ndarray, new: dict) -> "Cache":
        entries = dict(self.entries)
        for name, values in new.items():
            old = entries[name]
            entries[name] = jnp.where(np.expand_dims(mask, tuple(range(3, old.ndim))), values, old).astype(
                old.dtype
            )
        return Cache(entries, None, self.lengths)


def resized(entries: Entries, capacity: int) -> Entries:
    """Pads or cuts the position axis."""

    def resize(stored: Array) -> Array:
        padding = [(0, 0, 0)] * stored.ndim
        padding[2] = (0, capacity - stored.shape[2], 0)
        return jax.lax.pad(stored, jnp.zeros((), stored.dtype), padding)

    return jax.tree.map(resize, entries)
