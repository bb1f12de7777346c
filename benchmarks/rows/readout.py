"""Reading through a lens: the audit, and every layer and position of one prompt."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import jaxfill
from benchmarks.measure import best, once, sample, warm
from benchmarks.row import Agreement, Conditions, Timing
from benchmarks.subjects import LensRow

_TOP = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Reading(LensRow):
    speedup: float

    def reader(self, conditions: Conditions) -> Any:
        from benchmarks.peers import models, readout

        model = models.load(self.subject.folder(conditions), conditions)
        return readout.Reader(model, models.jacobians(self.subject.lens_path(conditions), conditions))

    def operations(self, conditions: Conditions, *counts: float) -> float:
        from benchmarks.work import Costs

        return Costs(self.subject.folder(conditions)).operations(*counts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit(_Reading):
    items: int | None = None  # Of each family.
    sampled: int = 24

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        model, lens = self.load(conditions)
        timing = warm("", lambda: jaxfill.run("audit", model, lens, protocol="published", items=self.items))
        by_item: dict[tuple, list] = {}
        for record in timing.answer.records:
            by_item.setdefault((record["family"], record["index"]), []).append(record)
        prompts, layers = len(by_item), len(lens.layers)
        tokens = sum(records[0]["position"] + 1 for records in by_item.values())
        timing.name = f"Audit of both lenses, {self.subject.title}, {prompts} prompts"
        timing.operations = self.operations(conditions, tokens, prompts * (2 * layers + 1), prompts * layers)
        timing.answer = list(by_item.values())
        yield timing

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        from jaxfill.experiments import tokens
        from jaxfill.experiments.protocol import PUBLISHED
        from jaxfill.text.tokenizer import Tokenizer

        reader, items = self.reader(conditions), ours[0].answer
        tokenizer = Tokenizer.load(self.subject.folder(conditions))

        def forms(record: dict) -> list[int]:
            names = tokens.spellings(record["word"], PUBLISHED, arithmetic=record["family"] == "order-ops")
            return tokens.word_tokens(tokenizer, names, PUBLISHED)

        def audit(index: int, stacked: bool) -> list[list[int]]:
            """Each record's two ranks. The control item's words are ranked too, as the protocol asks."""
            own, control = items[index], items[(index + PUBLISHED.control_offset) % len(items)]
            words = {record["word"]: forms(record) for record in control + own}
            ids = tokenizer.encode(own[0]["prompt"].rstrip())[: own[0]["position"] + 1]
            ranks = reader.best_ranks(ids, words, stacked)
            return [[ranks[lens][record["word"]] for lens in (record["lens"], "mouth")] for record in own]

        audit(0, True)
        for name, stacked, count in [
            ("all layers at once", True, self.sampled),
            ("a layer at a time", False, self.sampled // 3),
        ]:
            chosen = sample(len(items), len(items) if conditions.full else count)
            seconds, found = once(lambda: np.concatenate([audit(index, stacked) for index in chosen]))  # noqa: B023
            expected = [[record["rank"], record["mouth_rank"]] for index in chosen for record in items[index]]
            yield Timing(
                f"PyTorch, a prompt at a time, {name}",
                seconds * len(items) / len(chosen),
                agreement=_of_ranks(expected, found, conditions),
                notes=[f"the peer's time is extrapolated from {len(chosen)} prompts"]
                * (len(chosen) < len(items)),
                speedup=self.speedup,
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Readout(_Reading):
    tokens: int = 128

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        (model, lens), prompt = self.load(conditions), self.subject.prompts(conditions, 1, self.tokens)
        name = f"Readout of every layer at {self.tokens} positions, {self.subject.title}"
        timing, cells = (
            warm(name, lambda: jaxfill.read(model, prompt, lens, top_k=_TOP)[0]),
            self.tokens * len(lens.layers),
        )
        timing.answer = timing.answer.top_tokens, timing.answer.top_mouth_ranks
        timing.operations = self.operations(conditions, self.tokens, cells + self.tokens, cells)
        yield timing

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        reader, prompt = self.reader(conditions), self.subject.prompts(conditions, 1, self.tokens)[0].tolist()
        reader.grid(prompt[:8], _TOP)
        seconds, (tokens, mouth_ranks) = best(functools.partial(reader.grid, prompt, _TOP))
        our_tokens, our_mouth_ranks = ours[0].answer
        same = our_tokens[..., None] == tokens[..., None, :]  # Near-ties may be in either order.
        *cell, our_place, place = np.nonzero(same)
        ranks = _of_ranks(our_mouth_ranks[(*cell, our_place)], mouth_ranks[(*cell, place)], conditions)
        yield Timing(
            "PyTorch, a layer at a time",
            seconds,
            agreement=ranks._replace(difference=max(ranks.difference, 1 - same.any(-1).mean())),
            speedup=self.speedup,
        )


def _of_ranks(ours: Any, theirs: Any, conditions: Conditions) -> Agreement:
    """The share of ranks that differ by more than rounding explains."""
    close = np.isclose(ours, theirs, rtol=conditions.tolerance(5e-3, 0.3), atol=conditions.tolerance(1, 3))
    return Agreement(1 - float(close.mean()), conditions.tolerance(5e-3, 0.15))
