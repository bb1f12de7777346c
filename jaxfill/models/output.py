"""What a forward pass returns."""

import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxfill.errors import JaxfillError
from jaxfill.models.cache import Cache


class Output(struct.PyTreeNode):
    """What was not asked for is None. Padding, past a shorter row's end, is NaN (experts: -1).

    `layer` runs over `layers`, and `seq` over the chosen positions or else all the new ones.
    """

    lengths: tuple[int, ...] = struct.field(pytree_node=False)  # Per row, cached tokens included.
    layers: tuple[int, ...] = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)
    embed: int = struct.field(pytree_node=False)
    from_start: bool = struct.field(pytree_node=False)  # Whether `seq` is every position from 0 on.
    # Whether every place that the edits cover is among the kept layers and within the text.
    edits_all_seen: bool = struct.field(pytree_node=False)
    logits: Float[Array, "batch seq vocab"] | None = None
    embeddings: Float[Array, "batch seq embed"] | None = None  # The input to block 0.
    residuals: Float[Array, "layer batch seq embed"] | None = None  # Block outputs, after any edits.
    attention_outputs: Float[Array, "layer batch seq embed"] | None = None  # As added to the stream.
    mlp_outputs: Float[Array, "layer batch seq embed"] | None = None
    attention: Float[Array, "layer batch head seq key"] | None = None
    experts: Int[Array, "layer batch seq choice"] | None = None  # -1 in dense layers.
    expert_weights: Float[Array, "layer batch seq choice"] | None = None
    edit_norms: Float[Array, "layer batch seq"] | None = None  # How far the edits moved each residual.
    cache: Cache | None = None

    def whole(self, name: str) -> np.ndarray:
        """A per-layer tap by absolute position, with zeros for padding, as edits built from a run need."""
        if getattr(self, name) is None or not self.from_start:
            raise JaxfillError(f"This needs a run with `{name}=True`, at all positions and from no cache.")
        values = np.array(getattr(self, name), np.float32)
        values[:, np.arange(values.shape[2]) >= np.array(self.lengths)[:, None]] = 0
        if not np.isfinite(values).all():
            raise JaxfillError(f"That run's {name} are not finite.")
        return values
