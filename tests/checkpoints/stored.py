"""Comparing what two checkpoints hold."""

from jaxfill.checkpoints.checkpoint import open_checkpoint
from jaxfill.checkpoints.tensors import stored_parts


def arrays(folder):
    weights = open_checkpoint(folder).weights
    return {name: array[()] for item in weights.items() for name, array in stored_parts(*item).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        assert actual[name].tobytes() == array.tobytes(), name
