"""The operations and bytes that a model's work cannot do without."""

from pathlib import Path

import numpy as np

from jaxfill.models.moe import Moe
from jaxfill.planning import counting


class Costs:
    def __init__(self, folder: Path) -> None:
        self.host = counting.shapes_from_config(folder / "config.json")
        self.config = self.host.config

    def operations(self, tokens: float, unembedded: float, transported: float = 0) -> float:
        """For so many vectors through the blocks, the head and a lens. Attention's mixing is left out."""
        blocks = sum(counting.active(block, counting.parameters) for block in self.host.blocks)
        embed = self.config.embed
        return 2 * (tokens * blocks + unembedded * embed * self.config.vocab + transported * embed**2)

    def fit_operations(self, tokens: int, skip_first: int) -> int:
        live = tokens - 1 - skip_first
        blocks = self.host.blocks[1:]
        return sum(counting.pullback_operations(self.config, block, live, skip_first) for block in blocks)

    def step_bytes(self, rows: int, dtype: str) -> float:
        """The weights that one step of decoding reads, if the rows choose their experts evenly."""
        floats, packed = self.config.vocab * self.config.embed, 0.0
        for block in self.host.blocks:
            floats += counting.parameters(block)
            if isinstance(block.mlp, Moe):
                router = block.mlp.router.config
                chosen = 1 - (1 - router.top_k / router.experts) ** rows
                floats -= counting.parameters(block.mlp.experts)
                packed += chosen * counting.stored_bytes(block.mlp.experts)
        return floats * np.dtype(dtype).itemsize + packed
