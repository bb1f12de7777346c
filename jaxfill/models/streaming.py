"""Running a model that does not fit: one layer on the devices while the next is read.

Checkpoints are read through the operating system's page cache, which keeps as much as fits in host memory.
"""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxfill.errors import JaxfillError
from jaxfill.models.block import Block
from jaxfill.models.decoder import Pass, State, run_stack, run_stack_in_place
from jaxfill.models.edit_map import is_traced
from jaxfill.models.host import HostModel, selected
from jaxfill.models.mesh import MeshShape, to_host
from jaxfill.models.moe import ABSENT, Experts, Moe
from jaxfill.models.placement import Placement, bytes_each


def passing_bytes(host: HostModel, dtype: Any, mesh_shape: MeshShape) -> int:
    """Two layers, and a third of one for a stack of expert matrices that is changing its layout."""
    return max(bytes_each(run[0], dtype, mesh_shape) for run in host.runs) * 7 // 3


class StreamedLayers:
    resident = False
    fused = False

    def __init__(self, host: HostModel, placement: Placement) -> None:
        self._blocks = host.blocks
        self._placement = placement
        self.passing_bytes = passing_bytes(host, placement.dtype, placement.mesh.shape)

    def walk(self, layers: Iterable[int]) -> Iterator[tuple[int, Block, int]]:
        for layer, stack in _prefetched(layers, lambda layer: self._placement.put_layer(self._blocks[layer])):
            yield layer, stack, 0

    def run(self, state: State, the_pass: Pass) -> State:
        if is_traced((state, the_pass)):
            raise JaxfillError(
                "A streamed model cannot run under jax.grad or jax.jit. Load it with stream=False."
            )
        on_demand = self._leaves_experts_idle(to_host(the_pass.frame.valid))
        # Edits go to the devices once, and every decoding step then meets the same compiled programs.
        the_pass = jax.device_put(the_pass, NamedSharding(self._placement.mesh, PartitionSpec()))

        def load(layer: int) -> Block:
            block = self._blocks[layer]
            return self._placement.put_layer(_with_experts(block, None) if layer in on_demand else block)

        experts = None
        with contextlib.closing(_prefetched(range(len(self._blocks)), load)) as stacks:
            for layer, stack in stacks:
                if layer in on_demand:
                    state, experts = self._run_on_demand(stack, layer, state, the_pass, experts)
                else:
                    state = run_stack_in_place(stack, layer, state, the_pass)
                jax.block_until_ready(state)  # Or loading would run ahead and pile layers up.
        return state

    def _leaves_experts_idle(self, valid: np.ndarray) -> set[int]:
        """The layers in which many experts are likely to go unchosen, as they do in decoding."""
        routers = {
            n: block.mlp.router.config for n, block in enumerate(self._blocks) if isinstance(block.mlp, Moe)
        }
        return {
            layer
            for layer, router in routers.items()
            if valid.shape[1] == 1 or valid.sum() * router.top_k <= router.experts
        }

    def _run_on_demand(
        self, stack: Block, layer: int, state: State, the_pass: Pass, experts: Experts | None
    ) -> tuple[State, Experts]:
        """Runs the block once to learn which experts it chooses, and again with those.

        The choice does not depend on the `experts` that the first run has, so the last layer's will do.
        A run that is compiled for more experts could round a near-tie otherwise; then a third follows.
        """
        experts = experts or self._placement.put_layer(self._experts(layer, []))
        loaded = {ABSENT}
        while True:
            after, chosen = run_stack(_with_experts(stack, experts), layer, state, the_pass)
            if (wanted := set(np.unique(to_host(chosen)).tolist())) <= loaded:
                return after, experts
            loaded |= wanted
            _free(experts)
            experts = self._placement.put_layer(self._experts(layer, sorted(loaded - {ABSENT})))

    def _experts(self, layer: int, wanted: list[int]) -> Experts:
        """Only the `wanted` experts, in one of a few sizes so that few programs are compiled."""
        moe, count = self._blocks[layer].mlp, self._placement.mesh.shape["expert"]
        assert isinstance(moe, Moe)
        experts, total = moe.experts, moe.router.config.experts
        while count < max(len(wanted), moe.router.config.top_k):
            count = min(2 * count, total)
        slots = np.full(total, ABSENT, np.int32)
        slots[wanted] = np.arange(len(wanted))
        gate, up, down = jax.tree.map(
            lambda leaf: selected(leaf, wanted, count), (experts.gate, experts.up, experts.down)
        )
        return experts.replace(gate=gate, up=up, down=down, slots=slots)


def _with_experts(block: Block, experts: Experts | None) -> Block:
    return block.replace(mlp=block.mlp.replace(experts=experts))


def _prefetched(
    layers: Iterable[int], load: Callable[[int], Block]
) -> Generator[tuple[int, Block], None, None]:
    order = list(layers)
    with ThreadPoolExecutor(max_workers=1) as reader:
        pending = [reader.submit(load, layer) for layer in order[:1]]
        for place, layer in enumerate(order):
            stack = pending.pop().result()
            pending += [reader.submit(load, following) for following in order[place + 1 : place + 2]]
            yield layer, stack
            _free(stack)


def _free(weights: Any) -> None:
    """Dropping a reference is not enough: a caller's loop variable would keep a third layer alive."""
    for array in jax.tree.leaves(weights):
        array.delete()
