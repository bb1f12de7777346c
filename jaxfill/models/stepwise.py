"""Running resident layers one call at a time, which is how a single CPU device runs them.

There a scan would copy every weight out of its stack on every pass, which takes longer than a decoding step.
Separate calls also let rows that are still alike share the layers before their first edit.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxfill.models.block import Block
from jaxfill.models.decoder import Pass, ResidentLayers, State, run_stack, run_stack_in_place
from jaxfill.models.edit_map import is_traced
from jaxfill.models.selection import bucket

# Sharing compiles one more shape, so it must save this many products of a token and a weight.
_WORTH_SHARING = 2e10


class StepwiseLayers(ResidentLayers):
    """Each of its stacks is one layer."""

    fused = False

    def run(self, state: State, the_pass: Pass) -> State:
        if is_traced(
            (state, the_pass, self.stacks[0])
        ):  # A gradient needs the values that running in place destroys.
            for layer, stack in enumerate(self.stacks):
                state, _ = run_stack(stack, layer, state, the_pass)
            return state
        state, shared = self._share(state, the_pass)
        return _run(self.walk(range(shared, len(self.stacks))), state, the_pass)

    def _share(self, state: State, the_pass: Pass) -> tuple[State, int]:
        """Takes each distinct row once through the layers before any edit, and says how many those were."""
        frame, taps = the_pass.frame, the_pass.taps
        if taps is None or np.asarray(frame.positions)[:, 0].any():  # Rows may differ in what is cached.
            return state, 0
        edited = (np.flatnonzero(np.any(edit.gate, (1, 2))) for edit in the_pass.edits)
        layers = min((int(each[0]) for each in edited if each.size), default=len(self.stacks))
        parts = [np.asarray(part) for part in (state.hidden, frame.valid, taps.index)]
        seen: dict[bytes, int] = {}
        keys = (b"".join(part[row].tobytes() for part in parts) for row in range(len(state.hidden)))
        kinds = np.array([seen.setdefault(key, len(seen)) for key in keys])
        rows = np.resize(np.unique(kinds, return_index=True)[1], bucket(len(seen), least=4))
        width, embed = state.hidden.shape[1:]
        if (len(kinds) - len(rows)) * width * layers * 12 * embed**2 < _WORTH_SHARING:
            return state, 0
        alone = Pass(jax.tree.map(lambda part: part[rows], frame), (), taps.replace(index=parts[2][rows]))
        return _take_rows(_run(self.walk(range(layers)), _take_rows(state, rows), alone), kinds), layers


def _run(layers: Iterable[tuple[int, Block, int]], state: State, the_pass: Pass) -> State:
    the_pass = jax.device_put(the_pass)  # Once, and not with every layer.
    for layer, stack, _ in layers:
        state = run_stack_in_place(stack, layer, state, the_pass)
    return state


@jax.jit
def _take_rows(state: State, rows: Any) -> State:
    by_layer = functools.partial(jax.tree.map, lambda array: array[:, rows])
    return State(state.hidden[rows], by_layer(state.cache), by_layer(state.tapped))
