"""What a user waits for: whole commands, and compiling in a Python session."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import jaxfill
from benchmarks.measure import compiling, once, run_python
from benchmarks.row import Conditions, Row, Timing
from benchmarks.subjects import LensRow

_SELDOM = 8  # One call in so many.


@dataclasses.dataclass(frozen=True)
class Help(Row):
    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        for command in (["--help"], ["read", "--help"], ["run", "--help"]):
            yield _command(f"`jaxfill {' '.join(command)}`", command, 0.5)


@dataclasses.dataclass(frozen=True)
class SecondRead(LensRow):
    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        from huggingface_hub.constants import HF_HOME

        lens, prompt = self.subject.lens_path(conditions), "The capital of France is the city of"
        command = ["read", "--model", self.subject.name, "--lens", lens, "--prompt", prompt]
        with tempfile.TemporaryDirectory() as caches:
            os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": caches}
            os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
            first = run_python("-m", "jaxfill", *command).seconds
            timing = _command(f"A second `jaxfill read`, {self.subject.title}", command, 5)
        yield dataclasses.replace(timing, notes=[*timing.notes, f"the first takes {first:.1f} s"])


@dataclasses.dataclass(frozen=True)
class Recompiling(LensRow):
    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        (model, lens), ids = self.load(conditions), self.subject.prompts(conditions, 1, 40)
        vector = np.random.default_rng(0).standard_normal(model.config.embed)

        def session(length: int = 9, layer: int = 1, dose: float = 1) -> None:
            edit, prompt = jaxfill.edits.shift(vector, layers=[layer], strength=dose), ids[:, :length]
            model.run(prompt, edits=edit).logits.block_until_ready()
            model.generate(prompt, edits=edit, max_tokens=2)
            jaxfill.read(model, prompt, lens, edits=edit, positions=-1)

        session()
        for what, values, most in [
            ("length", range(10, 26), 16 // _SELDOM),
            ("layer", range(2, model.config.layers, 7), 0),
            ("dose", (0.25, -2, 3.0, 0), 0),
        ]:
            name = f"`run`, `generate` and `read` with a new {what}, {self.subject.title}"
            yield _sweep(name, lambda value: session(**{what: value}), values, most)  # noqa: B023


def _command(name: str, arguments: Sequence[object], most_seconds: float) -> Timing:
    runs = sorted((run_python("-m", "jaxfill", *arguments) for _ in range(3)), key=lambda run: run.seconds)
    targets = {f"under {most_seconds} s": runs[1].seconds < most_seconds}
    return Timing(
        name, runs[1].seconds, peak_bytes=runs[1].peak_resident, targets=targets, notes=["median of 3"]
    )


def _sweep(name: str, call: Callable[[Any], None], values: Sequence, most: int) -> Timing:
    seconds, compiles = 0.0, []
    for value in values:
        with compiling() as seen:
            seconds += once(lambda: call(value))[0]  # noqa: B023
        compiles.append(seen)
    count = sum(seen.programs > 0 for seen in compiles)
    return Timing(
        name,
        seconds / len(values),
        compile_seconds=sum(seen.seconds for seen in compiles),
        targets={f"at most {most} compile" if most else "none compiles": count <= most},
        notes=[f"{count} of {len(values)} compiled anything", "mean time, with that compiling"],
    )
