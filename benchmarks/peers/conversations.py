"""Feeding and decoding with hooks and a KV cache. With one row, this is the published procedure."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.peers import models

Change = Callable[[int, torch.Tensor], torch.Tensor | None]


class Conversations:
    """Rows are padded on the left. `counts` gathers the vectors that went through the blocks and the head."""

    def __init__(self, model: Any, counts: collections.Counter | None = None) -> None:
        self.model, self.counts = model, collections.Counter() if counts is None else counts
        self.cache: Any = None
        # transformers is renaming it, and would ignore the name that it does not know.
        self._cache_name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self.mask: torch.Tensor | None = None  # Only if some row is padded.
        self.unfed: torch.Tensor | None = None  # The last tokens said. They go in with whatever comes next.

    def feed(
        self,
        rows: Sequence[Sequence[int]],
        layers: Sequence[int] = (),
        change: Change | None = None,
        keep: int = 1,
    ) -> torch.Tensor:
        """The logits of the last `keep` positions. After the first call, the rows must be of one length."""
        width, device = max(map(len, rows)), self.model.device
        padded = [[0] * (width - len(row)) + list(row) for row in rows]
        ids = torch.tensor(padded, dtype=torch.long, device=device)
        if min(map(len, rows)) < width:
            lengths = torch.tensor([[len(row)] for row in rows], device=device)
            self.mask = torch.arange(width, device=device) >= width - lengths
        elif self.mask is not None:
            self.mask = torch.nn.functional.pad(self.mask, (0, width + (self.unfed is not None)), value=True)
        if self.unfed is not None:
            ids, self.unfed = torch.cat([self.unfed, ids], 1), None
        positions = None if self.mask is None else (self.mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        with models.hooked(self.model, layers, change):
            out = self.model(
                ids,
                attention_mask=self.mask,
                position_ids=positions,
                use_cache=True,
                logits_to_keep=keep,
                **{self._cache_name: self.cache},
            )
        self.cache, self.logits = getattr(out, self._cache_name), out.logits[:, -1]
        self.counts.update(tokens=ids.numel(), unembedded=len(ids) * keep)
        return out.logits

    def say(self, count: int, layers: Sequence[int] = (), watch: Change | None = None) -> list[list[int]]:
        """Greedy tokens. To `watch` some layers at every one of them, the last is fed too."""
        said = []
        for step in range(count):
            self.unfed = self.logits.argmax(-1, keepdim=True)
            said.append(self.unfed)
            if layers or step < count - 1:
                self.feed([()] * len(self.logits), layers, watch)
        return torch.cat(said, 1).tolist()
