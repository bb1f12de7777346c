"""The mixture-of-experts branch. No token is dropped, however uneven the routing."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxfill import quant
from jaxfill.models.config import RouterConfig
from jaxfill.models.layers import Frame, einsum
from jaxfill.models.mlp import Mlp, activate

ABSENT = -1  # In place of an expert or its slot: a dense layer, a padding token, or weights left on disk.


class Router(struct.PyTreeNode):
    weight: Float[Array, "expert embed"]
    bias: Float[Array, " expert"] | None
    config: RouterConfig = struct.field(pytree_node=False)

    def scores(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch expert"]:
        logits = einsum("...d,ed->...e", x.astype(jnp.float32), self.weight)
        return jax.nn.softmax(logits) if self.config.scoring == "softmax" else jax.nn.sigmoid(logits)

    def choose(self, scores: Float[Array, "*batch expert"]) -> Int[Array, "*batch choice"]:
        config = self.config
        keys = jax.lax.stop_gradient(scores if self.bias is None else scores + self.bias)
        if config.kept_groups < config.groups:
            grouped = keys.reshape(*keys.shape[:-1], config.groups, -1)
            group_scores = jax.lax.top_k(grouped, config.group_top)[0].sum(-1)
            best = jax.lax.top_k(group_scores, config.kept_groups)[1]
            kept = (best[..., None] == jnp.arange(config.groups)).any(-2)
            keys = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(keys.shape)
        return jax.lax.top_k(keys, config.top_k)[1]

    def weigh(self, scores: Float[Array, "*batch expert"], chosen: Array) -> Float[Array, "*batch choice"]:
        weights = jnp.take_along_axis(scores, chosen, axis=-1, mode="clip")
        if self.config.normalize:
            weights = weights / (weights.sum(-1, keepdims=True) + 1e-20)
        return weights * self.config.scale


class Experts(struct.PyTreeNode):
    """The routed experts of a whole stack of layers, and the index of the layer in use.

    Slicing one layer out of the stack would copy gigabytes, so the matmuls take the stack and an offset.
    """

    gate: quant.Weight  # [layer, slot, width, embed]
    up: quant.Weight
    down: quant.Weight  # [layer, slot, embed, width]
    slots: Int[Array, "layer expert"]  # Where each expert's weights lie. Streaming loads only some.
    layer: Int[Array, ""] | None = None
    activation: str = struct.field(pytree_node=False, default="silu")

    def splits_width(self, mesh_shape: Mapping[str, int]) -> bool:
        step = max(quant.granule(self.gate)[0], quant.granule(self.down)[1]) * mesh_shape["tensor"]
        return quant.shape_of(self.down)[-1] % step == 0

    def partition_specs(self, mesh_shape: Mapping[str, int]) -> "Experts":
        width = "tensor" if self.splits_width(mesh_shape) else None
        return self.replace(
            gate=quant.partition_specs(self.gate, PartitionSpec(None, "expert", width, None)),
            up=quant.partition_specs(self.up, PartitionSpec(None, "expert", width, None)),
            down=quant.partition_specs(self.down, PartitionSpec(None, "expert", None, width)),
            slots=PartitionSpec(),
            layer=None if self.layer is None else PartitionSpec(),
        )

    def sum_over_devices(
        self, serve: Callable[..., Array], mesh: Mesh, chosen: Int[Array, "token choice"], *per_token: Array
    ) -> Array:
        """Runs `serve(shard, *per_token)` on each device's own experts and adds up the results.

        Tokens stay where they are and weights never move. The token axis is split over `data`.
        """
        axes = ("expert", "tensor") if self.splits_width(mesh.shape) else ("expert",)

        def on_device(experts: Experts, chosen: Array, *per_token: Array) -> Array:
            return jax.lax.psum(serve(Shard.of(experts, chosen), *per_token), axes)

        tokens, by_token = len(chosen), PartitionSpec("data")
        padded = [
            jnp.pad(
                array, [(0, -tokens % mesh.shape["data"])] + [(0, 0)] * (array.ndim - 1), constant_values=fill
            )
            for array, fill in [(chosen, ABSENT), *((array, 0) for array in per_token)]
        ]
        specs = (self.partition_specs(mesh.shape), *[by_token] * len(padded))
        # Varying-axis checks would type argsort's result as replicated, which corrupts gradients.
        sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=by_token, check_vma=False)
        return sharded(self, *padded)[:tokens]


class Shard(struct.PyTreeNode):
    """One device's experts, and the (token, choice) pairs that fall to them."""

    weights: Any  # (gate, up, down), each with layers and slots merged into one leading axis.
    first: Int[Array, ""]  # Where the current layer's experts start on that axis.
    order: Int[Array, " pair"]  # Flat pair indices, sorted by slot. Other devices' pairs come last.
    slots: Int[Array, " pair"]  # The local slot of each sorted pair.
    sizes: Int[Array, " slot"]
    activation: str = struct.field(pytree_node=False)

    @classmethod
    def of(cls, experts: Experts, chosen: Int[Array, "token choice"]) -> "Shard":
        assert experts.layer is not None
        count = quant.shape_of(experts.down)[1]
        slots = experts.slots[experts.layer, chosen.ravel()] - count * jax.lax.axis_index("expert")
        slots = jnp.where((chosen.ravel() != ABSENT) & (slots >= 0) & (slots < count), slots, count)
        order = jnp.argsort(slots)
        weights = jax.tree.map(
            lambda a: a.reshape(-1, *a.shape[2:]), (experts.gate, experts.up, experts.down)
        )
        sizes = jnp.bincount(slots, length=count)
        return cls(weights, experts.layer * count, order, slots[order], sizes, experts.activation)

    def expert(self, slot: Array) -> Any:
        """The (gate, up, down) in one local slot of the current layer."""

        def pinned(array: Array) -> Array:
            # Or XLA on a GPU transposes the whole stack, tens of gigabytes, to suit this expert's product.
            return jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)

        return jax.tree.map(pinned, quant.pick(self.weights, self.first + slot))

    def preactivations(self, x: Float[Array, "token embed"]) -> list[Float[Array, "pair width"]]:
        """The gate's and the up projection's, for each sorted pair."""
        rows = x[self.order // (len(self.order) // max(len(x), 1))]
        return [quant.grouped_matmul(rows, weight, self.sizes, self.first) for weight in self.weights[:2]]

    def __call__(self, x: Float[Array, "token embed"], weights: Float[Array, "token choice"]) -> Array:
        neurons = activate(self.activation, *self.preactivations(x))
        outputs = quant.grouped_matmul(neurons, self.weights[2], self.sizes, self.first)
        outputs = outputs[jnp.argsort(self.order)].reshape(*weights.shape, -1)
        return (outputs.astype(jnp.float32) * weights[..., None]).sum(1)


class Moe(struct.PyTreeNode):
    router: Router
    experts: Experts
    shared: Mlp | None

    def __call__(self, x: Float[Array, "batch seq embed"], frame: Frame) -> tuple[Array, Array, Array]:
        """Returns the branch's output, each token's chosen experts and their weights."""
        scores = self.router.scores(x)
        chosen = self.router.choose(scores)
        weights = self.router.weigh(scores, chosen)
        chosen = jnp.where(frame.valid[..., None], chosen, ABSENT)
        flat = (array.reshape(-1, array.shape[-1]) for array in (chosen, x, weights))
        output = (
            self.experts.sum_over_devices(Shard.__call__, frame.mesh, *flat).reshape(x.shape).astype(x.dtype)
        )
        return output if self.shared is None else output + self.shared(x), chosen, weights
