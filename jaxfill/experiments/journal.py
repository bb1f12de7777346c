"""Trials' results, kept as they come, so that a killed experiment goes on from its last batch.

A resumed `measure` runs again from its first line, and each `stage` hands back what it had found:

    stage = journal.stage(label, len(trials), [(trial.prompt, trial.control_seed) for trial in trials])
    for batch in batches:
        if not stage.done.keys() >= set(batch.indices):
            stage.add(dict(zip(batch.indices, procedure(batch))))
    return [stage.done[index] for index in range(len(trials))]

A result is JSON values, tuples, and NumPy arrays or scalars, nested, and it comes back with the same types.
The journal is a folder of files that are each written once and named after their checksum. So nothing is appended,
which a bucket cannot do, and a torn or damaged file costs only its own trials.
"""

import base64
import contextlib
import contextvars
import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxfill import files, processes, stopping
from jaxfill.errors import JaxfillError

logger = logging.getLogger(__name__)

_SAVING_SHARE = (
    0.02  # Batches wait in memory for as long as it takes to keep writing to this share of the time.
)
_PLAIN = (str, int, float, bool, type(None))


class Stage:
    """`done` maps a trial's index to its result: from earlier attempts at first, and then from `add` too."""

    def __init__(self, journal: "_Journal | None", count: int, done: dict[int, Any]) -> None:
        self._journal, self._count, self.done = journal, count, done

    def add(self, results: Mapping[int, Any]) -> None:
        """Call it after each batch, in every process. It is also where SIGTERM stops a job of several."""
        fresh = {int(index): result for index, result in results.items() if index not in self.done}
        self.done.update(fresh)
        if self._journal:
            self._journal.add(fresh, completes=len(self.done) == self._count)
        stopping.check()


def stage(label: str, count: int, identity: Any = None) -> Stage:
    """The next `count` trials. Every process must begin the same stages in the same order.

    Results are reused only at the same place in that order, with the same `label`, `count` and `identity`, in a run
    of the same settings and code. `identity` has a result's types and is kept as a digest: pass the trials' token
    ids and seeds. Leave out the edits, which are large and follow from the rest.
    """
    journal = _current.get()
    return Stage(journal, count, journal.begin(label, count, identity) if journal else {})


@contextlib.contextmanager
def kept_in(folder: Path | None) -> Iterator[None]:
    """Stages begun inside are stored in `folder`. The caller sees to it that the run is the same, and the only one."""
    journal = None if folder is None else _Journal(folder)
    token = _current.set(journal)
    try:
        with journal.deferral if journal else contextlib.nullcontext():
            yield
    finally:
        _current.reset(token)
        if journal:
            with contextlib.suppress(
                JaxfillError, OSError
            ):  # Whatever ended the work is the thing to report.
                journal.save()


class _Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.deferral = folder, contextlib.ExitStack()
        self._stage = ""  # A digest of this stage and all before it.
        self._waiting: list[str] = []
        self._next_save = 0.0
        self._unread: list[Path] = []
        processes.by_writer(self._list_files)

    def begin(self, label: str, count: int, identity: Any) -> dict[int, Any]:
        def read() -> list[Any]:
            self.save()
            self._stage = _checksum(json.dumps([self._stage, label, count, _encoded(identity)]).encode())
            return [entry for path in self._own_files() for entry in _entries(path)]

        done = {index: _decoded(result) for index, result in processes.by_writer(read)}
        if done:
            logger.info("%s: %d of %d trials were done by an earlier attempt.", label, len(done), count)
        # A process that stopped alone in a batch would leave the rest waiting for it.
        if processes.count() > 1 and len(done) < count:
            self.deferral.enter_context(stopping.deferred())
        return done

    def add(self, results: Mapping[int, Any], completes: bool) -> None:
        def keep() -> None:
            # As text at once, since the caller may change a result later.
            self._waiting += [json.dumps([index, _encoded(result)]) for index, result in results.items()]
            if completes or time.monotonic() >= self._next_save:
                self.save()

        processes.by_writer(keep)
        if completes:
            stopping.check()
            self.deferral.close()

    def save(self) -> None:
        if not self._waiting:
            return
        start, text = time.monotonic(), f"[{','.join(self._waiting)}]"
        with stopping.deferred():
            # An earlier attempt's later stages may rest on results that have now been measured anew.
            while self._unread:
                files.remove(self._unread.pop())
            files.write_text(self.folder / f"{self._stage}-{_checksum(text.encode())}.json", text)
            self._waiting = []
        self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE

    def _list_files(self) -> None:
        if self.folder.exists():
            self._unread = sorted(self.folder.iterdir())

    def _own_files(self) -> list[Path]:
        own = [path for path in self._unread if path.name.startswith(self._stage)]
        self._unread = [path for path in self._unread if not path.name.startswith(self._stage)]
        return own


_current: contextvars.ContextVar[_Journal | None] = contextvars.ContextVar("journal", default=None)


def _entries(path: Path) -> list[Any]:
    contents = path.read_bytes()
    if path.stem.endswith(_checksum(contents)):
        return json.loads(contents)
    logger.warning("%s is damaged, so its trials are run again.", path)
    path.unlink()
    return []


def _checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:20]


def _encoded(value: Any) -> Any:
    """In JSON, where every object is a tag for a type that JSON lacks. A dict is one, since its keys may be numbers."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [each if type(each) in _PLAIN else _encoded(each) for each in value]
    if kind is tuple:
        return {"tuple": _encoded(list(value))}
    if kind is dict:
        return {"dict": [_encoded(list(value)), _encoded(list(value.values()))]}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        # Text has a width, which only `str` holds. bfloat16 has only a name.
        dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [dtype, value.shape, base64.b64encode(value.tobytes()).decode()]}
    raise TypeError(f"The journal keeps JSON values, tuples and NumPy arrays, not a {kind.__name__}.")


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    ((tag, parts),) = value.items()
    if tag == "tuple":
        return tuple(_decoded(parts))
    if tag == "dict":
        return dict(zip(*_decoded(parts), strict=True))
    dtype, shape, contents = parts
    array = np.frombuffer(base64.b64decode(contents), dtype).reshape(shape).copy()
    return array if tag == "array" else array[()]
