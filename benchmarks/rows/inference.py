"""The forward pass and batched decoding, beside transformers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.measure import best, once, relative_errors, warm
from benchmarks.row import Agreement, Conditions, Timing
from benchmarks.subjects import ModelRow

_PROMPT_TOKENS, _COMPARED_POSITIONS = 8, 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inference(ModelRow):
    forward_speedup: float
    decoding_speedup: float
    forward_shape: tuple[int, int]  # Rows and tokens.
    decoding_shape: tuple[int, int]  # Rows and steps.

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        import jax

        from benchmarks.work import Costs

        model, costs = self.subject.load(conditions), Costs(self.subject.folder(conditions))
        ids = self.subject.prompts(conditions, *self.forward_shape)
        name = f"Forward with logits and all residuals, {self.subject.title}, {len(ids)} by {ids.shape[1]} tokens"
        timing = warm(name, lambda: jax.block_until_ready(model.run(ids, residuals=True, cache=False)))
        outputs = timing.answer.logits, timing.answer.residuals[:-1]
        timing.answer = [np.asarray(each[..., -_COMPARED_POSITIONS:, :], np.float32) for each in outputs]
        timing.operations = costs.operations(ids.size, ids.size)
        yield timing

        rows, steps = self.decoding_shape
        ids = self.subject.prompts(conditions, rows, _PROMPT_TOKENS)
        name = f"Decoding {rows} rows for {steps} tokens after {_PROMPT_TOKENS}, {self.subject.title}"
        timing = warm(name, lambda: model.generate(ids, max_tokens=steps, stop=()).tokens)
        timing.operations = costs.operations(ids.size + rows * (steps - 1), rows * steps)
        timing.bytes = steps * costs.step_bytes(rows, conditions.dtype)
        yield timing

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        from benchmarks.peers import models
        from benchmarks.peers.conversations import Conversations

        model, torch = models.load(self.subject.folder(conditions), conditions), models.torch
        ids = torch.tensor(self.subject.prompts(conditions, *self.forward_shape), device=model.device)
        rows, steps = self.decoding_shape
        prompts = self.subject.prompts(conditions, rows, _PROMPT_TOKENS).tolist()

        def decode(count: int) -> list[list[int]]:
            talk = Conversations(model)
            talk.feed(prompts)
            return talk.say(count)

        def timed(work: Callable[[], Any], trial: Callable[[], Any]) -> tuple[str, float, Any]:
            def cost(settings: models.Settings) -> float:
                models.configure(model, settings)
                if conditions.device == "cuda":
                    trial()
                return once(trial)[0]

            models.configure(model, settings := models.fastest(models.implementations(model), cost))
            return f"transformers ({models.described(settings)})", *best(work)

        def forward() -> Any:
            return models.finished(model(ids, output_hidden_states=True, use_cache=False))

        with torch.inference_mode():
            models.warm_up(model)
            name, seconds, out = timed(forward, forward)
            outputs = out.logits, torch.stack(out.hidden_states[1:-1])
            found = [models.to_numpy(each[..., -_COMPARED_POSITIONS:, :]) for each in outputs]
            # In bfloat16 a few tokens go to other experts, so there the typical one counts.
            typical = np.max if conditions.dtype == "float32" else np.median
            error = np.max(
                [typical(relative_errors(*pair)) for pair in zip(ours[0].answer, found, strict=True)]
            )
            agreement = Agreement(float(error), conditions.tolerance(1e-3, 0.08))
            yield Timing(name, seconds, agreement=agreement, speedup=self.forward_speedup)

            name, seconds, _ = timed(lambda: decode(steps), lambda: decode(4))
            # One near-tie would part two greedy texts for good, so the peer scores our tokens instead.
            said = ours[1].answer
            texts = [prompt + tokens[:-1] for prompt, tokens in zip(prompts, said, strict=True)]
            logits = Conversations(model).feed(texts, keep=steps).float()
            chosen = logits.gather(2, torch.tensor(said, device=model.device)[..., None])[..., 0]
            shortfall = ((logits.amax(2) - chosen) / logits.std(2)).mean().item()
            agreement = Agreement(shortfall, conditions.tolerance(1e-5, 0.1))
            yield Timing(name, seconds, agreement=agreement, speedup=self.decoding_speedup, rival=1)
