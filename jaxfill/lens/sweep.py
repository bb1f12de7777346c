"""Each prompt's Jacobians, from one pass up the layers and one down.

    J_l = mean over p in P of (sum over q in P, q >= p, of dz[q] / dh_l[p]),   P = {skip_first, ..., T - 2}

Both passes need one layer's weights at a time, so they stream.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from jaxfill.errors import JaxfillError
from jaxfill.lens.chunks import Chunks
from jaxfill.lens.pullback import Gradients, Trace, pull_back, split_rows, sum_positions
from jaxfill.models.block import Block, Hidden
from jaxfill.models.decoder import Pass, begin
from jaxfill.models.layers import Frame, einsum
from jaxfill.models.mesh import split_batch, to_host
from jaxfill.models.model import Model
from jaxfill.models.prompts import padded

# The largest accepted relative difference between J v and an independent JVP. Rounding alone gives
# a few times less on real models; a known compiler fault gave 0.19.
CHECK_TOLERANCE = {"float32": 5e-3, "bfloat16": 0.12}

Jacobians = Float[Array, "batch embed embed"]


@dataclass
class Group:
    """Prompts that are swept side by side, one for each replica of the model."""

    prompts: Sequence[np.ndarray]
    chunks: Chunks
    checked: bool  # Whether to verify this group's Jacobians against forward-mode differentiation.
    check_error: float = 0.0
    traces: dict[int, Trace] = field(default_factory=dict)


def sweep(
    model: Model,
    groups: Sequence[Group],
    sources: Sequence[int],
    target: int,
    skip_first: int,
    done: Callable[[], Any],
) -> Iterator[tuple[int, Group, Jacobians]]:
    """Yields each group's Jacobians at each source layer, last layer first. Calls `done` after a block."""
    runs = [_Run(model, group, sources, skip_first) for group in groups]
    for layer, stack, index in model.decoder.layers.walk(range(target + 1)):
        for run in runs:
            run.advance(layer, stack, index)
    for layer, stack, index in model.decoder.layers.walk(range(target, min(sources), -1)):
        for run in runs:
            jacobians = run.retreat(layer, stack, index)
            if layer - 1 in sources:
                yield layer - 1, run.group, jacobians
            done()


class _Run:
    """One group's state along the way."""

    def __init__(self, model: Model, group: Group, sources: Sequence[int], skip_first: int) -> None:
        self.model, self.group, self.first_source = model, group, min(sources)
        # The last token is neither a source nor a target. A short group is filled up with repeats.
        rows = [group.prompts[row % len(group.prompts)][:-1] for row in range(model.mesh.shape["data"])]
        ids = padded(rows, skip_first + group.chunks.live)
        positions = np.broadcast_to(np.arange(ids.shape[1], dtype=np.int32), ids.shape)
        self.frame = Frame(positions, positions < np.array([[len(row)] for row in rows]), model.mesh)  # type: ignore[arg-type]
        self.counted = np.asarray(self.frame.valid) & (positions >= skip_first)
        self.live = self.counted[:, skip_first:]
        self.hidden = begin(model.decoder.ends, ids, Pass(self.frame, (), None), None, None).hidden
        self.gradients: Gradients | None = None

        checked = sorted({sources[0], sources[len(sources) // 2], sources[-1]}) if group.checked else []
        noise = np.random.default_rng(0).standard_normal((len(checked), model.config.embed))
        self.probes = dict(zip(checked, noise.astype(model.dtype), strict=True))
        self.tangents: dict[int, Hidden] = {}

    def advance(self, layer: int, stack: Block, index: int) -> None:
        self.hidden, trace = advance(stack, index, self.hidden, self.frame)
        if layer > self.first_source:
            self.group.traces[layer] = trace
        for source, tangent in self.tangents.items():
            self.tangents[source] = push_tangent(stack, index, trace.inputs, self.frame, tangent)
        if layer in self.probes:
            self.tangents[layer] = self.counted[..., None] * self.probes[layer]
        # Or streaming would run ahead and pile layers up.
        jax.block_until_ready((self.hidden, self.tangents))

    def retreat(self, layer: int, stack: Block, index: int) -> Jacobians:
        model, chunks = self.model, self.group.chunks
        if self.gradients is None:
            self.gradients = identity(self.live, chunks, model.config.embed, model.dtype, model.mesh)
        trace = self.group.traces.pop(layer)
        self.gradients, jacobians = retreat(
            stack, index, trace, self.gradients, self.live, chunks, model.mesh
        )
        if layer - 1 in self.probes:
            self._check(layer - 1, jacobians)
        return jax.block_until_ready(jacobians)

    def _check(self, source: int, jacobians: Jacobians) -> None:
        error = float(
            to_host(_disagreement(jacobians, self.probes[source], self.tangents.pop(source), self.counted))
        )
        self.group.check_error = max(self.group.check_error, error)
        if not error <= (tolerance := CHECK_TOLERANCE[self.model.dtype.name]):
            advice = "Fit in float32." if self.model.dtype != np.float32 else "Try another version of jax."
            raise JaxfillError(
                f"The fit failed its self-check: at layer {source}, J v differs from an independent JVP "
                f"by {error:.2g}, and {self.model.dtype} allows {tolerance}. No lens was made. {advice}"
            )


@jax.jit
def advance(stack: Block, index: int, hidden: Hidden, frame: Frame) -> tuple[Hidden, Trace]:
    output, seen, _ = stack.pick(index)(hidden, frame)
    return split_batch(output, frame.mesh), Trace(
        hidden, split_batch(seen["mlp_inputs"], frame.mesh), seen.get("experts")
    )


@jax.jit
def push_tangent(stack: Block, index: int, hidden: Hidden, frame: Frame, tangent: Hidden) -> Hidden:
    """Differentiates the model's own forward pass, so it shares no code with the pullback that it checks."""
    return jax.jvp(lambda x: stack.pick(index)(x, frame)[0], (hidden,), (tangent,))[1]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def identity(
    live: Bool[Array, "batch position"], chunks: Chunks, embed: int, dtype: Any, mesh: Mesh
) -> Gradients:
    """The target's own gradient. Chunks take rows in turn, so that a device's rows are adjacent."""
    rows = jnp.arange(chunks.rows) * chunks.row_chunks + jnp.arange(chunks.row_chunks)[:, None]
    return split_rows(
        ((rows[..., None, None, None] == jnp.arange(embed)) & live[..., None]).astype(dtype), mesh
    )


@functools.partial(jax.jit, static_argnames=("chunks", "mesh"), donate_argnames="gradients")
def retreat(
    stack: Block, index: int, trace: Trace, gradients: Gradients, live: Array, chunks: Chunks, mesh: Mesh
) -> tuple[Gradients, Jacobians]:
    gradients = pull_back(stack.pick(index), trace, gradients, chunks.positions, mesh)
    embed = gradients.shape[-1]
    sums = sum_positions(gradients, mesh).transpose(2, 1, 0, 3).reshape(len(live), -1, embed)[:, :embed]
    return gradients, sums / live.sum(1)[:, None, None]


@jax.jit
def _disagreement(jacobians: Jacobians, probe: Array, tangent: Hidden, counted: Array) -> Array:
    expected = jnp.where(counted[..., None], tangent, 0).sum(1, dtype=jnp.float32) / counted.sum(
        1, keepdims=True
    )
    actual = einsum("boi,i->bo", jacobians, probe.astype(jnp.float32))
    return (jnp.linalg.norm(actual - expected, axis=1) / jnp.linalg.norm(expected, axis=1)).max()
