"""What each device reads and holds."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfill import quant
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.checkpoints.sizing import Setup, needs
from jaxfill.models.mesh import make_mesh, parse_mesh
from jaxfill.models.placement import Placement
from tests.packing import write_int4_checkpoint
from tests.scale.recording import recorded_model
from tests.tiny import CONFIGS

ALL_AXES = "expert=2,tensor=2,data=2"


def test_each_slice_is_read_once_and_is_one_devices_share(folders):
    _, reads = recorded_model(folders["kimi"], mesh=ALL_AXES)
    shares = {
        # 16 experts of width 64 on a stream of 32: split by expert and by width, in words of 8.
        "mlp.experts.gate.packed": (8, 32, 4),
        "mlp.experts.down.packed": (8, 32, 4),
        "mlp.experts.down.scales": (8, 32, 1),
        "mlp.shared.down.weight": (32, 16),
        "attention.query.weight": (20, 32),
    }
    for name, share in shares.items():
        slices = reads[f"[2].{name}"]
        assert [tuple(map(len, ranges)) for ranges in slices] == [share] * 4
        assert len(set(slices)) == 4
    assert len(reads["[2].mlp.router.weight"]) == 1


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("kimi", "expert=8"), ("kimi", ALL_AXES), ("dense", "tensor=4,data=2"), ("dense", None)],
)
def test_sizing_gives_the_bytes_that_a_device_holds(loaded, name, mesh):
    model = loaded(name, mesh=mesh) if mesh else loaded(name)
    arrays = {id(array): array for array in jax.tree.leaves(model.decoder)}  # A tied table is there twice.
    held = sum(array.addressable_shards[0].data.nbytes for array in arrays.values())
    assert needs(model.origin.host, Setup(model.mesh.shape, model.dtype, False), "cpu").weights == held


def test_the_kernels_layout_keeps_every_number_on_its_device(tmp_path):
    wide = {"hidden_size": 128, "moe_intermediate_size": 256, "n_routed_experts": 4, "num_hidden_layers": 2}
    block = open_checkpoint(write_int4_checkpoint(tmp_path, CONFIGS["kimi_k2"] | wide)).host.blocks[1]
    placement = Placement(make_mesh(parse_mesh(ALL_AXES)), jnp.bfloat16, kernel=True)
    expected = quant.dequantize(jax.tree.map(lambda leaf: leaf[()], block.mlp.experts.down), jnp.float32)
    for stack in (placement.put_layer(block), placement.put_stack([block], lambda: None)):
        down = stack.mlp.experts.down
        assert isinstance(down, quant.KernelInt4)
        for array in jax.tree.leaves(down):
            assert array.addressable_shards[0].data.size == math.prod(array.shape) // 4
        np.testing.assert_array_equal(quant.dequantize(jax.device_get(down), jnp.float32)[0], expected)
