"""The routed int4 matmul at the shapes of Kimi K2's experts, beside torch's matmuls."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.measure import best, relative_errors, sample, warm
from benchmarks.row import Agreement, Conditions, Row, Timing

GROUP_SIZE = 32
_CHECKED_ROWS = 16
_FEW_EXPERTS = 8  # As one token of Kimi's chooses.
_LAUNCHES = {"cpu": 1, "cuda": 10}  # A GPU is timed with its queue full, as it is in a model.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutedMatmul(Row):
    out_width: int
    in_width: int
    experts: int = 384
    top_k: int = 8
    tokens: Sequence[int] = (1, 16, 48, 768, 4096)  # 48 give an expert one row on average, and 768 sixteen.
    speedups: dict[int, float] = dataclasses.field(default_factory=dict)  # By tokens.
    least_shares: dict[int, float] = dataclasses.field(default_factory=dict)  # Of the copy rate, by tokens.

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        import jax

        from jaxfill import quant

        kernel = conditions.dtype == "bfloat16" and quant.use_kernel(jax.devices()[0])
        lay_out = functools.partial(quant.for_device, kernel=kernel)
        weight = jax.jit(lay_out)(quant.Int4(*self._weights(), GROUP_SIZE))
        product, launches = jax.jit(quant.grouped_matmul), _LAUNCHES[conditions.device]

        def timed(name: str, sizes: np.ndarray) -> Timing:
            operands = jax.device_put(
                (self._rows(sizes).astype(conditions.dtype), weight, sizes, np.int32(0))
            )
            timing = warm(
                name, lambda: jax.block_until_ready([product(*operands) for _ in range(launches)][-1])
            )
            timing.seconds /= launches
            timing.answer = np.asarray(
                timing.answer[np.array(sample(sizes.sum(), _CHECKED_ROWS))], np.float32
            )
            timing.operations = 2.0 * sizes.sum() * self.out_width * self.in_width
            timing.bytes = (
                float(np.count_nonzero(sizes)) * self.out_width * self.in_width * (1 / 2 + 2 / GROUP_SIZE)
            )
            timing.notes.append(f"{np.count_nonzero(sizes)} active{', fused kernel' * kernel}")
            return timing

        shape = f"{self.top_k} of {self.experts} experts of {self.out_width} by {self.in_width}"
        for tokens in self.tokens:
            sizes = self._sizes(tokens)
            timing = timed(f"Routed int4 matmul, {shape}, {tokens:,} token{'s' * (tokens > 1)}", sizes)
            if least := self.least_shares.get(tokens):
                met = timing.bytes / timing.seconds >= least * conditions.limits.bytes
                timing.targets[f"{least:.0%} of the copy rate"] = met
            if tokens == 1 and conditions.device == "cpu":
                few, every = (
                    timed("", np.int32(np.arange(self.experts) < active)).seconds / active
                    for active in (_FEW_EXPERTS, self.experts)
                )
                timing.targets["cost follows active experts"] = few <= 1.5 * every
                timing.notes.append(
                    f"an expert takes {1e3 * few:.2g} ms with {_FEW_EXPERTS} active, and {1e3 * every:.2g} ms with all"
                )
            yield timing

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        from benchmarks.peers import matmuls

        experts, launches = matmuls.Experts(*self._weights(), conditions), _LAUNCHES[conditions.device]
        for index, tokens in enumerate(self.tokens):
            sizes, seconds = self._sizes(tokens), {}
            rows, checked = self._rows(sizes), sample(sizes.sum(), _CHECKED_ROWS)
            exact = experts.in_float32(rows[checked], np.repeat(np.arange(self.experts), sizes)[checked])
            errors = [relative_errors(ours[index].answer, exact).max()]
            for name, launch in experts.products(rows, sizes).items():
                errors.append(relative_errors(matmuls.to_numpy(launch()[checked]), exact).max())
                seconds[name] = best(functools.partial(matmuls.repeated, launch, launches))[0] / launches
            fastest = min(seconds, key=seconds.__getitem__)
            yield Timing(
                fastest,
                seconds.pop(fastest),
                agreement=Agreement(float(np.max(errors)), conditions.tolerance(1e-4, 2e-2)),
                notes=[f"{name} takes {1e3 * each:.3g} ms" for name, each in seconds.items()],
                speedup=self.speedups.get(tokens),
                rival=index,
            )

    def _weights(self) -> tuple[Any, Any]:
        from benchmarks.random_checkpoints import random_tensor

        rng, lead = np.random.default_rng(0), (self.experts, self.out_width)
        packed = random_tensor("weight_packed", (*lead, self.in_width // 8), rng)
        return packed, random_tensor("weight_scale", (*lead, self.in_width // GROUP_SIZE), rng)

    def _rows(self, sizes: np.ndarray) -> np.ndarray:
        from benchmarks.random_checkpoints import random_tensor

        return random_tensor("rows", (int(sizes.sum()), self.in_width), np.random.default_rng(1))

    def _sizes(self, tokens: int) -> np.ndarray:
        """Each expert's rows when every token picks distinct experts, some far more popular than others."""
        rng = np.random.default_rng(tokens)
        scores = rng.standard_normal(self.experts) + rng.gumbel(size=(tokens, self.experts))
        return np.bincount(np.argsort(-scores)[:, : self.top_k].ravel(), minlength=self.experts).astype(
            np.int32
        )
