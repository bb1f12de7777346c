"""All 61 layers of Kimi K2 Thinking, compiled for eight devices with no weight allocated.

The memory figures are the CPU compiler's. A GPU's differ in their temporaries.
"""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxfill.lens import sweep
from jaxfill.lens.chunks import choose_chunks
from jaxfill.lens.pullback import Trace
from jaxfill.models.attention import entry_shapes
from jaxfill.models.decoder import Pass, Taps, forward
from jaxfill.models.generation import Progress, Sampler, decode
from jaxfill.models.layers import Frame
from jaxfill.models.mesh import MODEL_AXES, make_mesh, parse_mesh
from jaxfill.models.placement import Placement
from jaxfill.planning.counting import shapes_from_config
from jaxfill.planning.plan import plan

H200_BYTES = 141e9
LAYERS, EMBED, EXPERT_WIDTH = 61, 7168, 2048
_COLLECTIVE = re.compile(r"= (.*?) ((?:ragged-)?all-[a-z-]+|reduce-scatter|collective-[a-z-]+)\(")


@pytest.fixture(scope="module")
def planned(reference_data):
    return plan(reference_data / "configs" / "Kimi-K2-Thinking.json", "8xH200")


@pytest.fixture(scope="module")
def programs(planned, reference_data):
    host = shapes_from_config(reference_data / "configs" / "Kimi-K2-Thinking.json")
    config, mesh = host.config, make_mesh(parse_mesh(planned.mesh))
    decoder = Placement(mesh, jnp.bfloat16).abstract_decoder(host)
    assert [stack.depth for stack in decoder.layers.stacks] == [1, LAYERS - 1]

    def array(dtype, *shape, spec=()):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))

    def ints(*shape):
        return array(jnp.int32, *shape)

    def floats(*shape, spec=()):
        return array(jnp.bfloat16, *shape, spec=spec)

    chunks = choose_chunks(
        config, 111, 16, mesh.shape, planned.memory.available - planned.memory.weights, "gpu"
    )
    seq, stack = 16 + chunks.live, decoder.layers.stacks[1]
    frame, hidden = Frame(ints(1, seq), array(bool, 1, seq), mesh), floats(1, seq, EMBED)
    the_pass = Pass(frame, (), Taps(("residuals",), LAYERS, ints(LAYERS), ints(1, seq)))
    cache = {name: floats(LAYERS, 1, 128, *shape) for name, shape in entry_shapes(config.attention).items()}
    progress = Progress(ints(), ints(1, 16), ints(1), array(bool, 1), array(bool), floats(1, EMBED), cache)
    sampler = Sampler(array(jnp.float32), array(jnp.uint32, 1, 2), array(bool, config.vocab))
    gradients = floats(chunks.row_chunks, chunks.rows, 1, chunks.live, EMBED, spec=(None, MODEL_AXES))
    trace, live = Trace(hidden, hidden, ints(1, seq, 8)), array(bool, 1, chunks.live)
    lowered = {
        "forward": jax.jit(forward, static_argnums=(4, 5)).lower(
            decoder, ints(1, seq), the_pass, None, seq, True
        ),
        "decode": jax.jit(decode, static_argnums=5).lower(decoder, progress, ints(), sampler, (), True),
        "advance": sweep.advance.lower(stack, ints(), hidden, frame),
        "retreat": sweep.retreat.lower(stack, ints(), trace, gradients, live, chunks, mesh),
    }
    return {name: each.compile() for name, each in lowered.items()}


def _peak(program):
    memory = program.memory_analysis()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh_outputs


def _collectives(program):
    """Each collective's kind, with the shape of each array that it gives. Axes of size 1 are left out."""
    found = [
        (kind, tuple(int(size) for size in shape.split(",") if size not in ("", "1")))
        for results, kind in _COLLECTIVE.findall(program.as_text())
        for shape in re.findall(r"\w\[([\d,]*)\]", results)
    ]
    assert found
    return found


@pytest.mark.parametrize("name", ["forward", "decode"])
def test_the_cpu_compilers_memory_for_a_run_fits_an_h200_and_agrees_with_the_plan(programs, planned, name):
    assert programs[name].memory_analysis().argument_size_in_bytes == pytest.approx(
        planned.memory.weights, rel=0.001
    )
    assert _peak(programs[name]) == pytest.approx(planned.memory.run, rel=0.02)
    assert _peak(programs[name]) < planned.memory.available < H200_BYTES


def test_the_cpu_compilers_memory_for_a_fit_fits_an_h200_and_agrees_with_the_plan(programs, planned):
    # A step sees only its own stack. The other weights, the running means and the trace wait beside it.
    weights = [programs[name].memory_analysis().argument_size_in_bytes for name in ("forward", "advance")]
    waiting = weights[0] - weights[1] + 2 * 4 * 60 * EMBED**2 / 8 + 2 * 2 * LAYERS * 128 * EMBED
    peak = waiting + max(_peak(programs["advance"]), _peak(programs["retreat"]))
    # Only a CPU copies the gradients and widens each chunk, which the plan for a GPU does not count.
    assert peak == pytest.approx(planned.memory.fit, rel=0.05)
    assert peak < planned.memory.available < H200_BYTES


@pytest.mark.parametrize("name", ["forward", "decode", "advance"])
def test_running_exchanges_only_activations(programs, name):
    """None is as large as even one packed matrix of one expert."""
    assert max(math.prod(shape) for _, shape in _collectives(programs[name])) < EMBED * EXPERT_WIDTH // 8


def test_the_fit_moves_neither_experts_nor_gradients(programs):
    expert_matrices = [
        sorted((rows, columns // step))
        for rows, columns in ((EXPERT_WIDTH, EMBED), (EMBED, EXPERT_WIDTH))
        for step in (1, 8, 32)  # Unpacked, packed, and its scales.
    ]
    for kind, shape in _collectives(programs["retreat"]):
        assert sorted(shape[-2:]) not in expert_matrices
        summed_jacobians = kind == "all-reduce" and len(shape) == 3 and shape.count(EMBED) == 2
        # Anything else is at most attention's output matrix. One chunk of the gradients is 7 times that.
        assert summed_jacobians or math.prod(shape) <= EMBED * 64 * 128
