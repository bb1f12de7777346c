"""A fit's output file, and the state kept beside it from which a killed fit resumes."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.lens.lens import Lens
from jaxfill.lens.lens_files import TORCH_SUFFIXES, read_lens_file
from jaxfill.lens.merging import difference

logger = logging.getLogger(__name__)

_SAVING_SHARE = 0.03  # The most of a fit's time that saving its state may take.


class SavedFit:
    def __init__(self, out: PathLike) -> None:
        self.out = Path(out).expanduser()
        self.state = self.out.with_name(f"{self.out.name}.partial")
        self._next_save = 0.0
        if self.out.is_dir() or self.out.suffix.lower() in TORCH_SUFFIXES:
            raise JaxfillError(
                f"A fit writes one file, such as lens.safetensors, and {out} cannot be it. "
                "For a .pt file, use `jaxfill export` afterwards."
            )

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Also shows, before hours of work, that the folder can be written to."""
        lock = filelock.FileLock(self.out.with_name(f".{self.out.name}.lock"), blocking=False)
        try:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise JaxfillError(f"Another fit is writing {self.out}.") from error
        except OSError as error:
            raise JaxfillError(f"Cannot write {self.out}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def earlier(
        self, empty: Lens, hashes: Sequence[str], is_complete: Callable[[Lens], bool], overwrite: bool
    ) -> Lens:
        """What this same fit has done already, finished or not. Any other fit in its place is refused."""
        for path in (self.state, self.out):
            if not path.exists() or (overwrite and path == self.out):
                continue
            try:
                lens = read_lens_file(path)
            except JaxfillError as error:
                if overwrite:
                    continue
                raise JaxfillError(f"{error} Choose another output, or overwrite it.") from error
            done = list(lens.provenance.prompt_hashes)
            found = difference(lens, empty)
            if not found and done != hashes[: len(done)]:
                found = f"the prompts differ (it has {len(done)} from {lens.provenance.corpus})"
            if not found and path == self.out and not is_complete(lens):
                found = f"it stopped at {len(done)} prompts, which this one would not"
            if found and overwrite:
                continue
            if found:
                raise JaxfillError(
                    f"{path} holds another fit: {found}. Choose another output, or overwrite it."
                )
            logger.info("%s already holds %d prompts of this fit.", path, len(done))
            return lens
        return empty

    def save_state(self, lens: Callable[[], Lens]) -> None:
        if (start := time.monotonic()) >= self._next_save:
            lens().save(self.state)
            self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE

    def finish(self, lens: Lens) -> None:
        lens.save(self.out)
        self.state.unlink(missing_ok=True)
