"""Running a model that does not fit: one layer on the devices while the next is read.

Checkpoints are read through the operating system's page cache, which keeps as much as fits in host memory.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxfill.errors import JaxfillError
from jaxfill.models.block import Block
from jaxfill.models.decoder import Pass, State, run_stack
from jaxfill.models.host import selected
from jaxfill.models.moe import ABSENT, Moe
from jaxfill.models.placement import Placement


class StreamedLayers:
    resident = False

    def __init__(self, blocks: tuple[Block, ...], placement: Placement) -> None:
        self._blocks = blocks
        self._placement = placement

    def walk(self, layers: Iterable[int]) -> Iterator[tuple[int, Block, int]]:
        for layer, stack in _prefetched(layers, lambda layer: self._placement.put_block(self._blocks[layer])):
            yield layer, stack, 0

    def run(self, state: State, the_pass: Pass) -> State:
        if any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state) + jax.tree.leaves(the_pass)
        ):
            raise JaxfillError(
                "A streamed model cannot run under jax.grad or jax.jit. Load it with stream=False."
            )
        tokens = int(np.sum(the_pass.frame.valid))

        def sparse(block: Block) -> bool:
            router = block.mlp.router.config if isinstance(block.mlp, Moe) else None
            return router is not None and 2 * tokens * router.top_k <= router.experts

        def load(layer: int) -> Block:
            block = self._blocks[layer]
            return self._placement.put_block(self._holding(block, []) if sparse(block) else block)

        for layer, stack in _prefetched(range(len(self._blocks)), load):
            block, loaded = self._blocks[layer], {ABSENT}
            after, chosen = run_stack(stack, layer, state, the_pass)
            # With few tokens, the block runs once to learn which experts they choose, and again with those.
            while sparse(block) and not (wanted := set(np.unique(chosen).tolist())) <= loaded:
                loaded |= wanted
                assert isinstance(stack.mlp, Moe)
                experts = self._holding(block, sorted(loaded - {ABSENT})).mlp.experts  # type: ignore[union-attr]
                stack = stack.replace(mlp=stack.mlp.replace(experts=self._placement.put_block(experts)))
                after, chosen = run_stack(stack, layer, state, the_pass)
            state = jax.block_until_ready(after)  # Or loading would run ahead and pile layers up.
        return state

    def _holding(self, block: Block, wanted: list[int]) -> Block:
        """The block with only the `wanted` experts' weights, in one of a few sizes so that few are compiled."""
        assert isinstance(block.mlp, Moe)
        experts, count = block.mlp.experts, self._placement.mesh.shape["expert"]
        while count < len(wanted):
            count *= 2
        slots = np.full(experts.slots.shape, ABSENT, np.int32)
        slots[wanted] = np.arange(len(wanted))
        rows = (wanted + (wanted[-1:] or [0]) * count)[:count]
        gate, up, down = jax.tree.map(
            lambda leaf: selected(leaf, rows), (experts.gate, experts.up, experts.down)
        )
        return block.replace(
            mlp=block.mlp.replace(experts=experts.replace(gate=gate, up=up, down=down, slots=slots))
        )


def _prefetched(layers: Iterable[int], load: Callable[[int], Block]) -> Iterator[tuple[int, Block]]:
    order = list(layers)
    with ThreadPoolExecutor(max_workers=1) as reader:
        pending = [reader.submit(load, layer) for layer in order[:1]]
        for place, layer in enumerate(order):
            stack = pending.pop().result()
            pending += [reader.submit(load, following) for following in order[place + 1 : place + 2]]
            yield layer, stack
            del stack
