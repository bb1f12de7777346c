"""Converting and loading a checkpoint, beside reading its bytes. Every run starts with nothing in the page cache."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxfill
from benchmarks.measure import best, compiling, relative_errors
from benchmarks.row import Agreement, Conditions, Timing
from benchmarks.subjects import ModelRow

_SPEEDUP = 0.5  # Within twice the time.
_READ_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Storage(ModelRow):
    def ours(self, conditions: Conditions) -> Iterator[Timing]:
        import jax

        source, converted = self.subject.folder(conditions), conditions.scratch / "converted"
        size = sum(path.stat().st_size for path in _files(source))
        about, ids = f"{self.subject.title}, {size / 1e9:.2f} GB", self.subject.prompts(conditions, 1, 4)

        def timed(name: str, work: Callable[[], Any], before: Callable[[], Any]) -> tuple[Timing, Any]:
            before()
            with compiling() as first:
                work()
            seconds, answer = best(work, before)
            return Timing(f"{name}, {about}", seconds, None, first.seconds), answer

        def load(folder: Path) -> Any:
            model = jaxfill.load(folder, dtype=conditions.dtype, mesh="data=1")
            jax.block_until_ready(model.decoder)
            return model

        yield timed(
            "Converting", lambda: jaxfill.convert(source, converted), lambda: _reset(source, converted)
        )[0]
        timing, model = timed("Loading", lambda: load(source), lambda: _evict(source))
        expected = np.asarray(model.run(ids, cache=False).logits)
        del model
        yield timing
        timing, model = timed("Loading, converted", lambda: load(converted), lambda: _evict(converted))
        timing.agreement = Agreement(
            float(relative_errors(model.run(ids, cache=False).logits, expected).max()), 0
        )
        shutil.rmtree(converted)
        yield timing

    def peers(self, conditions: Conditions, ours: Sequence[Timing]) -> Iterator[Timing]:
        source, copied = self.subject.folder(conditions), conditions.scratch / "copied"

        def read() -> None:
            buffer = bytearray(_READ_BYTES)
            for path in _files(source):
                with path.open("rb", buffering=0) as file:
                    while file.readinto(buffer):
                        pass

        def hold() -> list[np.ndarray]:
            return [np.fromfile(path, np.uint8) for path in _files(source)]

        def copy() -> None:
            _evict(shutil.copytree(source, copied))

        copying, reading, holding = (
            best(work, lambda: _reset(source, copied))[0] for work in (copy, read, hold)
        )
        yield Timing("reading the bytes", reading, speedup=_SPEEDUP)
        yield Timing("copying the files to the disk", copying)
        for index in range(1, len(ours)):
            yield Timing("reading the bytes into memory", holding, speedup=_SPEEDUP, rival=index)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _evict(folder: Path) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _reset(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    _evict(source)
