"""Stored files with a flipped bit or cut short, at seeded places. Each is refused, or reads as it did before."""

import random
import shutil

import pytest

from jaxfill import JaxfillError, Lens
from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.checkpoints.convert import convert
from tests.checkpoints.stored import arrays
from tests.packing import write_int4_checkpoint
from tests.tiny import CONFIGS, write_checkpoint

pytestmark = pytest.mark.parametrize("effort", [1, pytest.param(30, marks=pytest.mark.slow)])
TENSOR = "layer_000/layers.0.mlp.up_proj.weight"


def assert_never_misread(file, read, places, count):
    """One harm in five is a cut."""
    original, expected, seeded, refused = file.read_bytes(), read(), random.Random(file.name), 0
    for number in range(count):
        place, bit = seeded.choice(places), seeded.randrange(8)
        flipped = original[:place] + bytes([original[place] ^ 1 << bit]) + original[place + 1 :]
        file.write_bytes(flipped if number % 5 else original[:place])
        try:
            same = read() == expected
        except JaxfillError:
            refused += 1
        else:
            assert same, (
                f"Harm {number}, bit {bit} of {original[max(place - 30, 0) : place + 1]}, went unseen."
            )
    file.write_bytes(original)
    assert refused >= count // 5


def contents(folder):
    checkpoint = open_checkpoint(folder)
    stored = {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays(folder).items()}
    return checkpoint.host.config, checkpoint.quantized, checkpoint.quantization, stored


def header_of(file):
    return range(8 + int.from_bytes(file.read_bytes()[:8], "little"))


@pytest.mark.parametrize("name", ["lens.safetensors", "lens.pt"])
def test_a_lens(name, effort, tiny_lens, tmp_path):
    def read():
        lens = Lens.load(file)
        stored = [
            {layer: array.tobytes() for layer, array in group.items()}
            for group in (lens.jacobians, lens.contrasts)
        ]
        return lens.target_layer, lens.provenance, stored

    tiny_lens("llama").save(file := tmp_path / name)
    size = file.stat().st_size
    for places in (range(size), range(100), range(size - 500, size), range(size - 19000, size - 17000)):
        assert_never_misread(file, read, places, 40 * effort)


def test_a_converted_checkpoint(effort, tmp_path):
    source = write_checkpoint(tmp_path / "source", CONFIGS["llama"] | {"num_hidden_layers": 1})
    out = convert(source, tmp_path / "out").folder
    for name in ("jaxfill.json", "config.json", f"{TENSOR}/zarr.json", f"{TENSOR}/c.0.0"):
        size = (out / name).stat().st_size
        for places in (range(size), range(size - 24, size)):
            assert_never_misread(out / name, lambda: contents(out), places, 5 * effort)


def test_the_header_of_a_hugging_face_file(effort, tmp_path, tiny_folder):
    """Its numbers carry no checksum."""
    packed = write_int4_checkpoint(tmp_path / "int4", CONFIGS["kimi_k2"] | {"num_hidden_layers": 2})
    for folder in (shutil.copytree(tiny_folder("gpt2"), tmp_path / "gpt2"), packed):
        file = min(folder.glob("*.safetensors"))
        assert_never_misread(file, lambda folder=folder: contents(folder), header_of(file), 20 * effort)
