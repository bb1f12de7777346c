"""One transformer block, and stacks of like blocks."""

from typing import Any

import jax
from flax import struct
from jaxtyping import Array, Float

from jaxfill import quant
from jaxfill.models.attention import Attention
from jaxfill.models.cache import LayerCache
from jaxfill.models.layers import Frame, Norm, optional
from jaxfill.models.mlp import Mlp
from jaxfill.models.moe import Experts, Moe

Hidden = Float[Array, "batch seq embed"]


class Block(struct.PyTreeNode):
    """As stored, a block is a stack: every array has a leading layer axis, which `pick` removes."""

    attention_norm: Norm
    attention: Attention
    attention_output_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Moe
    mlp_output_norm: Norm | None
    parallel: bool = struct.field(pytree_node=False)

    @property
    def depth(self) -> int:
        return self.mlp_norm.weight.shape[0]

    def pick(self, index: Array | int) -> "Block":
        def take(part: Any) -> Any:
            if isinstance(part, Experts):
                return part.replace(layer=jax.numpy.asarray(index))
            return quant.pick(part, index)

        return jax.tree.map(take, self, is_leaf=lambda part: isinstance(part, Experts))

    def __call__(
        self, hidden: Hidden, frame: Frame, cache: LayerCache | None = None
    ) -> tuple[Hidden, dict[str, Array], LayerCache | None]:
        """Also returns everything that can be tapped. The compiler drops what nobody reads."""
        attended, pattern, cache = self.attention(self.attention_norm(hidden), frame, cache)
        attended = optional(self.attention_output_norm, attended)
        mlp_input = hidden if self.parallel else hidden + attended
        seen = {"attention": pattern, "attention_outputs": attended, "mlp_inputs": mlp_input}
        if isinstance(self.mlp, Moe):
            fed, seen["experts"], seen["expert_weights"] = self.mlp(self.mlp_norm(mlp_input), frame)
        else:
            fed = self.mlp(self.mlp_norm(mlp_input))
        seen["mlp_outputs"] = fed = optional(self.mlp_output_norm, fed)
        return hidden + attended + fed, seen, cache
