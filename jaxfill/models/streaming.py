"""Running a model that does not fit: one layer on the devices while the next is read.

Checkpoints are read through the operating system's page cache, which keeps as much as fits in host memory.
"""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxfill.errors import JaxfillError
from jaxfill.models.block import Block
from jaxfill.models.decoder import Pass, State, run_stack
from jaxfill.models.host import selected
from jaxfill.models.mesh import MeshShape
from jaxfill.models.moe import ABSENT, Experts, Moe
from jaxfill.models.placement import Placement, bytes_each, runs_of_like_blocks


def passing_bytes(blocks: tuple[Block, ...], dtype: Any, mesh_shape: MeshShape) -> int:
    """Two layers, and a third of one for a stack of expert matrices that is changing its layout."""
    return max(bytes_each(run[0], dtype, mesh_shape) for run in runs_of_like_blocks(blocks)) * 7 // 3


class StreamedLayers:
    resident = False

    def __init__(self, blocks: tuple[Block, ...], placement: Placement) -> None:
        self._blocks = blocks
        self._placement = placement
        self.passing_bytes = passing_bytes(blocks, placement.dtype, placement.mesh.shape)

    def walk(self, layers: Iterable[int]) -> Iterator[tuple[int, Block, int]]:
        for layer, stack in _prefetched(layers, lambda layer: self._placement.put_layer(self._blocks[layer])):
            yield layer, stack, 0

    def run(self, state: State, the_pass: Pass) -> State:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, the_pass))):
            raise JaxfillError(
                "A streamed model cannot run under jax.grad or jax.jit. Load it with stream=False."
            )
        valid = np.asarray(the_pass.frame.valid)

        def on_demand(block: Block) -> bool:
            """Whether many experts are likely to go unchosen, as they do in decoding."""
            if not isinstance(block.mlp, Moe):
                return False
            router = block.mlp.router.config
            return valid.shape[1] == 1 or valid.sum() * router.top_k <= router.experts

        def load(layer: int) -> Block:
            block = self._blocks[layer]
            return self._placement.put_layer(
                _with_experts(block, self._experts(layer, [])) if on_demand(block) else block
            )

        with contextlib.closing(_prefetched(range(len(self._blocks)), load)) as stacks:
            for layer, stack in stacks:
                step = self._run_with_chosen_experts if on_demand(self._blocks[layer]) else run_stack
                # Waiting keeps loading from running ahead and piling layers up.
                state, _ = jax.block_until_ready(step(stack, layer, state, the_pass))
        return state

    def _run_with_chosen_experts(
        self, stack: Block, layer: int, state: State, the_pass: Pass
    ) -> tuple[State, Any]:
        """Runs the block with no experts to learn which it chooses, and again with those.

        The second run is another program, whose rounding could break a near-tie otherwise. Then a third follows.
        """
        loaded = {ABSENT}
        while True:
            after, chosen = run_stack(stack, layer, state, the_pass)
            if (wanted := set(np.unique(chosen).tolist())) <= loaded:
                return after, chosen
            loaded |= wanted
            experts = self._placement.put_layer(self._experts(layer, sorted(loaded - {ABSENT})))
            stack = _with_experts(stack, experts)

    def _experts(self, layer: int, wanted: list[int]) -> Experts:
        """Only the `wanted` experts, in one of a few sizes so that few programs are compiled."""
        moe, count = self._blocks[layer].mlp, self._placement.mesh.shape["expert"]
        assert isinstance(moe, Moe)
        experts, total = moe.experts, moe.router.config.experts
        while count < len(wanted):
            count = min(2 * count, total)
        slots = np.full(total, ABSENT, np.int32)
        slots[wanted] = np.arange(len(wanted))
        gate, up, down = jax.tree.map(
            lambda leaf: selected(leaf, wanted, count), (experts.gate, experts.up, experts.down)
        )
        return experts.replace(gate=gate, up=up, down=down, slots=slots)


def _with_experts(block: Block, experts: Experts) -> Block:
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
            # The caller's loop variable still refers to it, and would keep a third layer alive.
            for array in jax.tree.leaves(stack):
                array.delete()
