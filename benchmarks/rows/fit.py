"""Fitting a lens, beside PyTorch autograd."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

import jaxfill
from benchmarks.measure import relative_errors, warm
from benchmarks.row import Agreement, Conditions, Timing
from benchmarks.subjects import ModelRow
from jaxfill.lens.recipe import MAX_TOKENS, SKIP_FIRST

_COMPARED_ROWS = 256
_WARM_UP_LAYERS = 3  # A sweep's first, middle and last steps may each be a program.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit(ModelRow):
    speedup: float | None = None  # With None, there is no peer.
    batches: Sequence[int] = ()  # The rows in one of the peer's backward passes, to find its best.
    compiled: bool = False  # Whether the peer also tries torch.compile.
    prompts: int = 1  # More of them share what a fit does once, as in real use. Times are for each.
    tokens: int = MAX_TOKENS
    sampled: float = 1 / 8  # The share of the peer's backward passes that are timed. They are all alike.
    most_seconds: float | None = None  # For a prompt, through all of the real model's layers.
    stream: bool = False

    @property
    def skip_first(self) -> int:
        """A short prompt keeps the usual share of its positions, so that it shows the usual saving."""
        return (SKIP_FIRST + 1) * self.tokens // MAX_TOKENS - 1

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        from benchmarks.work import Costs

        model = self.subject.load(conditions, stream=self.stream)
        prompts, depth = self.subject.prompts(conditions, self.prompts, self.tokens), model.config.layers

        def fit(rows: np.ndarray, layers: Sequence[int] | None = None) -> jaxfill.Lens:
            options = {"max_tokens": self.tokens, "skip_first": self.skip_first, "progress": False}
            return jaxfill.fit(model, rows, layers=layers, **options)

        def warm_up() -> jaxfill.Lens:
            return fit(prompts[:1]) if self.prompts > 1 else fit(prompts, range(depth - 1)[-_WARM_UP_LAYERS:])

        name = f"Fit, {self.subject.title}{', streamed' * self.stream}, a prompt of {self.tokens} tokens"
        first: list[jaxfill.Lens] = []
        timing = warm(name, lambda: fit(prompts), lambda: first.append(warm_up()))
        lens = first[0] if self.prompts > 1 else timing.answer
        if self.subject.layers is None:
            lens.save(self.subject.lens_path(conditions))
        timing.seconds /= self.prompts
        timing.answer = np.stack([lens.jacobians[layer][:_COMPARED_ROWS] for layer in lens.layers])
        timing.operations = Costs(self.subject.folder(conditions)).fit_operations(
            self.tokens, self.skip_first
        )
        timing.notes += [f"mean of {self.prompts} prompts"] * (self.prompts > 1)
        if self.most_seconds:
            blocks = self.subject.shape["num_hidden_layers"] - 1
            each = timing.seconds / (depth - 1)
            timing.targets[f"{self.most_seconds} s for all layers"] = each * blocks <= self.most_seconds
            if self.subject.layers:
                timing.notes.append(
                    f"{each:.3g} s a layer, so {each * blocks:.3g} s for all, by extrapolation"
                )
        yield timing

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        if self.speedup is None:
            return
        from benchmarks.peers import autograd, models

        model = models.load(self.subject.folder(conditions), conditions)
        fit = autograd.Fit(model, self.subject.prompts(conditions, 1, self.tokens)[0], self.skip_first)
        settings, embed = fit.tune(self.batches, self.compiled), model.config.hidden_size
        wanted = embed if conditions.full else math.ceil(embed * self.sampled)
        seconds, found, timed = fit.time(settings["batch"], wanted)
        rows = min(timed, embed, _COMPARED_ROWS)
        worst = relative_errors(ours[0].answer[:, :rows], found[:, :rows], (1, 2)).max()
        notes = [f"the peer's time is extrapolated from {timed} of {embed} rows"] * (timed < embed)
        yield Timing(
            f"PyTorch autograd ({models.described(settings)})",
            seconds,
            # In bfloat16 the two sides send a few tokens to different experts.
            agreement=Agreement(
                float(worst), conditions.tolerance(1e-3, 0.3 if "experts" in settings else 0.12)
            ),
            notes=notes,
            speedup=self.speedup,
        )
