"""The dense feed-forward branch."""

import functools

import jax
from flax import struct
from jaxtyping import Array, Float

from jaxfill.models.layers import Linear

ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def activate(activation: str, first: Array, second: Array | None = None) -> Array:
    """The neurons' outputs, from one pre-activation each or, in a gated MLP, two."""
    active = ACTIVATIONS[activation](first)  # type: ignore[operator]
    return active if second is None else active * second


class Mlp(struct.PyTreeNode):
    inputs: tuple[Linear, ...]  # (gate, up) or (up,)
    down: Linear
    activation: str = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        return self.down(activate(self.activation, *(linear(x) for linear in self.inputs)))
