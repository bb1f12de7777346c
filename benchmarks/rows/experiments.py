"""The capture, language and typo experiments, beside hooks that run one trial at a time or a batch."""

import dataclasses
import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxfill
from benchmarks.measure import once, sample, warm
from benchmarks.row import Agreement, Conditions, Timing
from benchmarks.subjects import DATA, LensRow

Json = dict[str, Any]

_PEER_BATCH = 280


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment(LensRow):
    """Named for its experiment."""

    speedup: float
    batched_speedup: float | None = None  # With None, there is no batched peer.
    items: int | None = None
    pairs: int | None = None  # Of sentences, for the axis. To be cut in step with the items, to keep the mix.
    sampled: int = 10  # Trials of each kind that the unbatched peer runs.

    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        model, lens = self.load(conditions)
        choices = {"domains": "capitals"} if self.name == "capture" else {"sets": self._sets(conditions)}
        timing = warm(
            "", lambda: jaxfill.run(self.name, model, lens, protocol="published", items=self.items, **choices)
        )
        records = list(timing.answer.records)
        timing.name = f"{self.name.capitalize()} experiment, {self.subject.title}, {len(records):,} trials"
        timing.answer = records, timing.answer.summary["layers"]
        yield timing

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        from benchmarks.peers import experiments, models
        from benchmarks.work import Costs
        from jaxfill.text.tokenizer import Tokenizer

        (records, band), folder = ours[0].answer, self.subject.folder(conditions)
        model, jacobians = (
            models.load(folder, conditions),
            models.jacobians(self.subject.lens_path(conditions), conditions),
        )
        make = experiments.Capture if self.name == "capture" else experiments.Register
        peer, costs = make(model, Tokenizer.load(folder), band, jacobians), Costs(folder)
        kinds: dict[str, list[Json]] = {}
        for record in records:
            # Capture's half-band arms skip the lens.
            kinds.setdefault(record.get("kind") or f"read: {bool(record['lens'])}", []).append(record)

        def run(name: str, groups: Sequence[list[Json]], batch: int, most: int, speedup: float) -> Timing:
            timing, verdicts, ran = Timing(name, 0.0, speedup=speedup), [], 0

            def add(work: Any, scale: float) -> Any:
                peer.counts.clear()
                seconds, found = once(lambda: models.finished(work()))
                timing.seconds += seconds * scale
                timing.operations += costs.operations(**{"tokens": 0, "unembedded": 0} | peer.counts) * scale
                return found

            add(lambda: peer.set_up(records, batch), 1)
            for group in groups:
                chosen = [group[index] for index in sample(len(group), most)]
                chosen.sort(key=lambda record: len(record.get("prompt", "")))
                for start in range(0, len(chosen), batch):
                    members = chosen[start : start + batch]
                    found = add(lambda: peer.trials(members), len(group) / len(chosen))  # noqa: B023
                    verdicts += itertools.chain(*map(_verdicts, members, found, itertools.repeat(conditions)))
                ran += len(chosen)
            timing.agreement = Agreement(1 - float(np.mean(verdicts)), conditions.tolerance(0.02, 0.35))
            timing.notes += [f"the peer's time is extrapolated from {ran} trials"] * (ran < len(records))
            timing.notes.append(f"{verdicts.count(False)} of {len(verdicts)} texts and numbers differ")
            return timing

        with models.torch.inference_mode():
            models.warm_up(model)
            most = len(records) if conditions.full else self.sampled
            alone = run("PyTorch hooks, a trial at a time", list(kinds.values()), 1, most, self.speedup)
            yield alone
            if self.batched_speedup:
                groups = [records] if self.name == "capture" else list(kinds.values())
                name = f"PyTorch hooks, {_PEER_BATCH} trials at a time"
                runs = [run(name, groups, _PEER_BATCH, len(records), self.batched_speedup) for _ in range(2)]
                yield dataclasses.replace(runs[-1], operations=0)  # Its count has padding in it.

    def _sets(self, conditions: Conditions) -> Path:
        folder = conditions.scratch / f"{self.name}-sets"
        for part in ("experiments", "sets"):
            shutil.copytree(DATA / part, folder, dirs_exist_ok=True)
        sentences = folder / f"{self.name}-sentences.jsonl"
        sentences.write_bytes(b"\n".join(sentences.read_bytes().splitlines()[: self.pairs]))
        return folder


def _verdicts(record: Json, found: Json, conditions: Conditions) -> Iterator[bool]:
    """In bfloat16 greedy texts soon part, so only a trial's first token is compared, and nothing that follows."""
    exact = conditions.dtype == "float32"
    for field, theirs in found.items():
        if field in ("loss", "margin"):
            yield bool(np.isclose(record[field], theirs, *[conditions.tolerance(2e-3, 0.1)] * 2))
        elif field == "ranks" and exact:
            ours = [[ranks["a"], ranks["b"]] for ranks in record["lens"]["ranks"].values()]
            yield bool(np.allclose(ours, theirs, rtol=5e-3, atol=2))
        elif exact:
            yield record[field] == theirs[1]
        elif field in ("answer", "text"):
            yield record[field].startswith(theirs[0].rstrip("\ufffd"))
