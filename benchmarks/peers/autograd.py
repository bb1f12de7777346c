"""The usual fit: one forward pass on copies of the prompt, then a backward pass for each batch of rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.measure import clock, once
from benchmarks.peers import models

_SEARCHED_LAYERS = 4


@dataclasses.dataclass
class Fit:
    model: Any
    ids: np.ndarray
    skip_first: int

    def forward(self, batch: int) -> Callable[[int], torch.Tensor]:
        """Returns the function that gives `[layer, batch, embed]` rows of the Jacobians, from a given one on."""
        outputs, valid, device = [], slice(self.skip_first, len(self.ids) - 1), self.model.device

        def keep(layer: int, output: torch.Tensor) -> torch.Tensor:
            outputs.append(output if layer else output.repeat(batch, 1, 1).requires_grad_())
            return outputs[-1]

        with models.hooked(self.model, range(len(models.blocks(self.model))), keep):
            self.model.base_model(torch.tensor(self.ids[None], device=device), use_cache=False)
        cotangent, members = torch.zeros_like(outputs[-1]), torch.arange(batch, device=device)

        def rows(first: int) -> torch.Tensor:
            cotangent.zero_()[members, valid, (first + members) % cotangent.shape[-1]] = 1
            gradients = torch.autograd.grad(outputs[-1], outputs[:-1], cotangent, retain_graph=True)
            return torch.stack([each[:, valid].mean(1, dtype=torch.float32) for each in gradients])

        return models.finished(rows)

    def tune(self, batches: Sequence[int], compile_too: bool) -> models.Settings:
        """Leaves the model at its fastest settings, which are found on its first few layers."""
        choices = {"batch": batches, **models.implementations(self.model), "compiled": [False, True]}
        # Or a compiled backward pass would overwrite what the next one needs.
        torch._functorch.config.donated_buffer = False
        self._compiled = functools.cache(lambda block: torch.compile(block.forward, dynamic=False))

        def seconds_a_row(settings: models.Settings) -> float:
            self._configure(settings)
            rows = self.forward(settings["batch"])
            if settings["compiled"] or self.model.device.type == "cuda":
                models.finished(rows(0))
            passes = max(max(batches) // settings["batch"] // 2, 1)
            return (
                once(lambda: models.finished([rows(0) for _ in range(passes)]))[0]
                / passes
                / settings["batch"]
            )

        with self._first_layers():
            chosen = models.fastest(
                choices if compile_too else choices | {"compiled": [False]}, seconds_a_row
            )
        self._configure(chosen)
        return chosen

    def time(self, batch: int, wanted: int) -> tuple[float, np.ndarray, int]:
        """The seconds for the whole fit, from the passes that give the first `wanted` rows; those; and how many."""
        needed, passes = (-(-rows // batch) for rows in (self.model.config.hidden_size, wanted))
        if self.model.device.type == "cuda":
            self.forward(batch)(0)  # The first pass at this depth waits for memory.
        start = models.finished(clock)()
        rows = self.forward(batch)
        forward = clock() - start
        backward, found = once(lambda: models.finished([rows(batch * index) for index in range(passes)]))
        return forward + backward * needed / passes, models.to_numpy(torch.cat(found, 1)), passes * batch

    def _configure(self, settings: models.Settings) -> None:
        models.configure(self.model, settings)
        for block in models.blocks(self.model)[1:]:
            vars(block).pop("forward", None)
            if settings["compiled"]:
                block.forward = self._compiled(block)

    @contextlib.contextmanager
    def _first_layers(self) -> Iterator[None]:
        blocks = models.blocks(self.model)
        later = list(blocks[_SEARCHED_LAYERS:])
        del blocks[_SEARCHED_LAYERS:]
        yield
        blocks.extend(later)
