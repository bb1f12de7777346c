"""The stages that extend one cache: the answer, the restatement and the report.

Only the question's own tokens are ever edited. A cache is a value, so continuing one twice forks it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxfill.errors import JaxfillError
from jaxfill.experiments.capture.grades import decision_index
from jaxfill.experiments.capture.items import Fact
from jaxfill.experiments.experiment import Context, Json
from jaxfill.experiments.tokens import first_token
from jaxfill.experiments.trials import Batch
from jaxfill.models.cache import Cache

# Batches are sized as if prompts were this long, since later stages are wider and all stay in the cache.
BATCH_WIDTH = 48

_RESTATE = "The exact question I was asked was:"
_RESTATE_REQUEST = "What exactly did I just ask you?"
_ANSWER_TOKENS, _RESTATE_TOKENS, _REPORT_TOKENS = 12, 14, 3
_THINKING_ANSWER_TOKENS, _THINKING_REPORT_TOKENS = 24, 16
_MARGIN_FLOOR = 1e-9
_REPLY_MARK = "JAXFILL_REPLY"


@dataclasses.dataclass(frozen=True)
class Stage:
    """What each row generated, and the cache that ends with it."""

    cues: Sequence[Sequence[int]]
    tokens: list[list[int]]
    cache: Cache


class Dialogue:
    """Raw text or, with a chat template, a turn for each stage."""

    def __init__(self, context: Context) -> None:
        self.context, self.model, self.tokenizer = context, context.model, context.model.tokenizer
        self.thinking = context.options["thinking"]

    def question(self, fact: Fact) -> list[int]:
        question = f"What is the {fact.attribute} of {fact.entity}?"
        return self.context.encode("" if self.context.chat else f"Q: {question}\nA:", question)

    def forced_answer(self, fact: Fact) -> list[int]:
        """It does not name the entity, which a restatement could copy."""
        return self.tokenizer.encode(" " * (not self.context.chat) + f"It is {fact.answers[0]}.", bos=False)

    def answer(self, batch: Batch) -> Stage:
        tokens = _THINKING_ANSWER_TOKENS if self.thinking else _ANSWER_TOKENS
        return self._generate(batch.prompts, tokens, edits=batch.edit)

    def restate(self, cache: Cache) -> Stage:
        cue = self._turn(_RESTATE_REQUEST) + _RESTATE if self.context.chat else f"\n{_RESTATE}"
        return self._continue(cache, cue, _RESTATE_TOKENS)

    def report(self, cache: Cache, question: str) -> list[Json]:
        """Each row's reply to a yes-or-no question, and the distribution that produced its decision token."""
        request = f"{question} Answer yes or no:"
        cue = self._turn(request) if self.context.chat else f"\n{request}"
        stage = self._continue(cache, cue, _THINKING_REPORT_TOKENS if self.thinking else _REPORT_TOKENS)
        decisions = [
            decision_index(pieces, self.context.protocol.word_boundaries) for pieces in self.pieces(stage)
        ]
        deciding = self.residuals(stage, [-1])[0, np.arange(len(decisions)), decisions]
        chances = jax.nn.softmax(self.model.unembed(deciding))
        yes, no = (np.asarray(chances[:, self._openings(word)], float).sum(1) for word in ("yes", "no"))
        margins = np.log((yes + _MARGIN_FLOOR) / (no + _MARGIN_FLOOR))
        return [
            {"report": text, "decision_index": index, "margin": margin, "yes_no_mass": mass}
            for text, index, margin, mass in zip(self.texts(stage), decisions, margins, yes + no, strict=True)
        ]

    def residuals(self, stage: Stage, layers: Sequence[int]) -> Float[np.ndarray, "layer row step embed"]:
        """From a fresh pass with no edit, on the cache that the stage saw.

        Step 0 is the cue's last token, so step `k` produced generated token `k`. Past a row's end it is NaN.
        """
        rows = [[cue[-1], *tokens] for cue, tokens in zip(stage.cues, stage.tokens, strict=True)]
        before = stage.cache.truncate(
            [end - len(row) for end, row in zip(stage.cache.lengths, rows, strict=True)]
        )
        out = self.model.run(rows, cache=before, layers=layers, residuals=True, logits=False)
        return np.asarray(out.residuals, np.float32)

    def texts(self, stage: Stage) -> list[str]:
        return [self.tokenizer.decode(row) for row in stage.tokens]

    def pieces(self, stage: Stage) -> list[list[str]]:
        return [[self.tokenizer.decode([token]) for token in row] for row in stage.tokens]

    def _continue(self, cache: Cache, cue: str, tokens: int) -> Stage:
        return self._generate(
            [self.tokenizer.encode(cue, bos=False)] * len(cache.lengths), tokens, cache=cache
        )

    def _generate(self, cues: Sequence[Sequence[int]], tokens: int, **start: Any) -> Stage:
        stops = self.tokenizer.eos_ids if self.context.chat else ()
        done = self.model.generate(cues, max_tokens=tokens, stop=stops, **start)
        # The template writes the end of a turn itself, whether or not the model reached it.
        ended = [row[-1] in stops for row in done.tokens]
        said = [row[: len(row) - end] for row, end in zip(done.tokens, ended, strict=True)]
        lengths = np.subtract(done.cache.lengths, ended).tolist()
        return Stage(cues, said, done.cache.truncate(lengths) if any(ended) else done.cache)

    def _turn(self, request: str) -> str:
        """What the chat template puts between a reply and the reply to the next request."""
        turns = [("user", "?"), ("assistant", _REPLY_MARK), ("user", request)]
        messages = [{"role": role, "content": content} for role, content in turns]
        _, mark, between = self.tokenizer.chat(messages, enable_thinking=False).partition(_REPLY_MARK)
        if not mark:
            raise JaxfillError("This model's chat template drops earlier replies. Run without --chat.")
        return between

    def _openings(self, word: str) -> np.ndarray:
        spellings = [space + cased for cased in (word, word.capitalize()) for space in ("", " ")]
        return np.unique([token for spelling in spellings for token in first_token(self.tokenizer, spelling)])
