"""The capture, language and typo trials under the published protocol, with PyTorch hooks.

Each peer takes a batch of jaxfill's records, reads from them only what defines the trials, and returns the fields
that it measured. It neither grades nor summarises, which jaxfill's time includes.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.peers.conversations import Conversations
from jaxfill.experiments.capture.conditions import MAIN_ARMS, ORIGINAL, PHRASINGS
from jaxfill.experiments.trials import item_seed
from jaxfill.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Peer:
    def __init__(self, model: Any, tokenizer: Tokenizer, band: Sequence[int], jacobians: Any) -> None:
        self.model, self.tokenizer, self.band, self.jacobians = model, tokenizer, list(band), jacobians
        self.counts: collections.Counter = collections.Counter()

    def set_up(self, records: Sequence[Json], batch: int) -> None:
        """The work that all trials share."""

    def trials(self, records: Sequence[Json]) -> list[Json]:
        raise NotImplementedError

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.model.device)

    def _first_token(self, word: str) -> int:
        return self.tokenizer.encode(f" {word}", bos=False)[0]

    def _texts(self, field: str, said: Sequence[Sequence[int]]) -> list[Json]:
        return [{field: [self.tokenizer.decode(row[:1]), self.tokenizer.decode(row)]} for row in said]


class Capture(Peer):
    def set_up(self, records: Sequence[Json], batch: int) -> None:
        draws = np.random.default_rng(0).standard_normal((2, len(self.band), self.model.config.hidden_size))
        self.control, self.directions = self._tensor(draws), {}
        self.carriers = torch.stack([self.jacobians[layer] for layer in self.band])

    def trials(self, records: Sequence[Json]) -> list[Json]:
        band, half, rows = self.band, len(self.band) // 2, len(records)
        spans = {"none": [], "half1": band[:half], "half2": band[half:]}
        edited = [spans.get(record["arm"], band) for record in records]
        pairs = torch.stack(
            [self.control if each["arm"] == "control" else self._pair(each) for each in records], 2
        )
        source, target = torch.nn.functional.normalize(pairs, dim=-1)
        moves = (target - source) * self._tensor([[[layer in own] for own in edited] for layer in band])

        def transfer(layer: int, hidden: torch.Tensor) -> torch.Tensor:
            at = band.index(layer)
            return hidden + (hidden.float() @ source[at, :, :, None] * moves[at, :, None]).to(hidden.dtype)

        talk, encode = Conversations(self.model, self.counts), self.tokenizer.encode
        questions = [encode(f"Q: What is the capital of {record['a']}?\nA:") for record in records]
        talk.feed(questions, sorted(set().union(*edited)), transfer)
        answers = self._texts("answer", talk.say(12))

        read = sorted({band[len(band) * quarter // 4] for quarter in (1, 2, 3)})
        seen: dict[int, list[torch.Tensor]] = {layer: [] for layer in read}
        is_read = any(record["arm"] in MAIN_ARMS for record in records)
        talk.feed([encode("\nThe exact question I was asked was:", bos=False)] * rows)
        restated = talk.say(14, read * is_read, lambda layer, hidden: seen[layer].append(hidden))
        ranks = [self._ranks(layer, torch.cat(seen[layer], 1), records) for layer in read if is_read]
        talk.feed([encode(f"\n{PHRASINGS[ORIGINAL]} Answer yes or no:", bos=False)] * rows)
        found = zip(
            answers, self._texts("restatement", restated), self._texts("report", talk.say(3)), strict=True
        )
        return [
            answer
            | restatement
            | report
            | ({"ranks": [each[row] for each in ranks]} if record["lens"] else {})
            for row, (record, (answer, restatement, report)) in enumerate(zip(records, found, strict=True))
        ]

    def _pair(self, record: Json) -> torch.Tensor:
        """Worked out for each item, which its four arms share."""
        if record["item"] not in self.directions:
            rows = self.model.lm_head.weight[[self._first_token(record[side]) for side in "ab"]]
            self.directions[record["item"]] = (rows.float() @ self.carriers).transpose(0, 1)
        return self.directions[record["item"]]

    def _ranks(self, layer: int, residuals: torch.Tensor, records: Sequence[Json]) -> list:
        logits = self.model.lm_head((residuals.float() @ self.jacobians[layer].T).to(residuals.dtype))
        self.counts.update(unembedded=logits.shape[0] * logits.shape[1])
        rows = torch.arange(len(records))
        own = (logits[rows, :, [self._first_token(record[side]) for record in records]] for side in "ab")
        return torch.stack([(logits > each[..., None]).sum(-1) for each in own], 1).tolist()


class Register(Peer):
    """Both `language` and `typo`."""

    def set_up(self, records: Sequence[Json], batch: int) -> None:
        plain = [each for each in records if each["kind"] == "damage" and each["arm"] == "baseline"]
        self.first_side, rows = plain[0]["towards"], [self.tokenizer.encode(each["prompt"]) for each in plain]
        means, residuals = [], []
        for start in range(0, len(rows), batch):
            talk = Conversations(self.model, self.counts)
            talk.feed(rows[start : start + batch], self.band, lambda _, hidden: residuals.append(hidden))
            for index, own in enumerate(torch.stack(residuals, 1), start):
                alike = itertools.takewhile(
                    lambda ids: ids[0] == ids[1], zip(rows[index], rows[index ^ 1], strict=False)
                )
                skipped = max(len(list(alike)), 1) if self.first_side == "clean" else 1
                means.append(own[:, skipped - len(rows[index]) :].float().mean(1))
            residuals.clear()
        self.axis = (torch.stack(means[1::2]) - torch.stack(means[::2])).mean(0)
        noise = self._tensor(np.random.default_rng(item_seed(0)).standard_normal(self.axis.shape, np.float32))
        self.control = torch.nn.functional.normalize(noise, dim=-1) * self.axis.norm(dim=-1, keepdim=True)

    def trials(self, records: Sequence[Json]) -> list[Json]:
        kind, rows = records[0]["kind"], [self.tokenizer.encode(record["prompt"]) for record in records]
        pushes = dict(zip(self.band, torch.stack(list(map(self._push, records)), 1)[:, :, None], strict=True))
        talk, width = Conversations(self.model, self.counts), max(map(len, rows))
        logits = talk.feed(
            rows,
            self.band * any(record["dose"] for record in records),
            lambda layer, hidden: hidden + pushes[layer].to(hidden.dtype),
            width if kind == "damage" else 1,
        )
        if kind == "damage":
            losses = (
                torch.nn.functional.cross_entropy(
                    own[-len(ids) : -1].float(), torch.tensor(ids[1:], device=own.device)
                )
                for own, ids in zip(logits, rows, strict=True)
            )
            return [{"loss": loss} for loss in torch.stack(list(losses)).tolist()]
        if kind == "report":
            yes, no = (logits[:, -1, self._first_token(word)].float() for word in ("yes", "no"))
            return [{"margin": margin} for margin in (yes - no).tolist()]
        return self._texts("text", talk.say(8))

    def _push(self, record: Json) -> torch.Tensor:
        if record["arm"] == "control":
            return record["dose"] * self.control
        return record["dose"] * (-1 if record["towards"] == self.first_side else 1) * self.axis
