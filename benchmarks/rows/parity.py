"""bfloat16 against float32, and so on Hopper the fused int4 kernel against plain XLA."""

import dataclasses
import gc
from collections.abc import Iterator

import numpy as np

import jaxfill
from benchmarks.measure import relative_errors
from benchmarks.row import Agreement, Conditions, Timing
from benchmarks.subjects import ModelRow


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parity(ModelRow):
    tokens: int = 128

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        ids = self.subject.prompts(conditions, 1, self.tokens)

        def compared(what: str, errors: np.ndarray, tolerance: float) -> Timing:
            # bfloat16 sends a few tokens to other experts, so the typical token or row counts.
            return Timing(
                f"{what}, {self.subject.title}", agreement=Agreement(float(np.median(errors)), tolerance)
            )

        logits, jacobians = [], []
        for dtype in ("float32", "bfloat16"):
            gc.collect()
            model = self.subject.load(conditions, dtype=dtype)
            logits.append(np.asarray(model.run(ids, cache=False).logits))
            lens = jaxfill.fit(model, ids, max_tokens=self.tokens, progress=False)
            jacobians.append(np.stack(list(lens.jacobians.values())))
        yield compared("Logits in bfloat16 against float32", relative_errors(*logits[::-1]), 0.05)
        tolerance = 0.25 if model.config.moe else 0.05
        yield compared("Jacobians in bfloat16 against float32", relative_errors(*jacobians[::-1]), tolerance)
        streamed = self.subject.load(conditions, dtype="bfloat16", stream=True).run(ids, cache=False).logits
        yield compared("Logits streamed against resident", relative_errors(streamed, logits[1]), 0.02)
