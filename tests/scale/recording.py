"""Loading a model while noting every slice of a block's weights that is read."""

import collections
import dataclasses
from unittest import mock

import jax

from jaxfill.checkpoints import loading
from jaxfill.models.host import Deferred


def recorded_model(folder, **options):
    """Returns the model and, for each leaf of its blocks, a list of reads: a range for each axis."""
    checkpoint, reads = loading.open_checkpoint(folder), collections.defaultdict(list)

    def recording(path, leaf):
        def read(index):
            ranges = tuple(range(size)[cut] for size, cut in zip(leaf.shape, index, strict=True))
            reads[jax.tree_util.keystr(path)].append(ranges)
            return leaf[index]

        return Deferred(leaf.shape, leaf.dtype, read)

    blocks = jax.tree.map_with_path(recording, checkpoint.host.blocks)
    checkpoint.host = dataclasses.replace(checkpoint.host, blocks=blocks)
    with mock.patch.object(loading, "open_checkpoint", return_value=checkpoint):
        return loading.load(folder, **options), reads
