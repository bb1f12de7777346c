"""A fit's output file, and the state kept beside it from which a killed fit resumes.

In a job of several processes, all call each method together. Only the writer touches the files, and it tells the
others what it found, so the hosts need share no file system.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxfill import files, processes, stopping
from jaxfill.errors import JaxfillError, StorageError
from jaxfill.lens.lens import Lens
from jaxfill.lens.lens_files import ARRAY_GROUPS, TORCH_SUFFIXES, read_lens_file
from jaxfill.lens.merging import difference
from jaxfill.lens.provenance import Provenance

logger = logging.getLogger(__name__)

_SAVING_SHARE = 0.03  # The most of a fit's time that saving its state may take.

# What shows that a stored lens is another fit's, if anything does. It is also told if that lens is the output.
Objection = Callable[[Lens, bool], str | None]


class SavedFit:
    def __init__(self, out: files.PathLike) -> None:
        self.out = files.path(out)
        if not self.out.name or self.out.suffix.lower() in TORCH_SUFFIXES:
            raise self._not_one_file()
        self.state = self.out.with_name(f"{self.out.name}.partial")
        self._next_save = 0.0

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Also shows, before hours of work, that the folder can be written to."""

        def claim() -> None:
            if self.out.is_dir():
                raise self._not_one_file()
            held.enter_context(files.exclusive(self.out, "fit"))
            files.remove_scratch(self.out.parent, self.state.name)

        with contextlib.ExitStack() as held:
            processes.by_writer(claim)
            yield

    def earlier(
        self, empty: Lens, hashes: Sequence[str], is_complete: Callable[[Lens], bool], overwrite: bool
    ) -> Lens:
        """What this same Jacobian fit has done already, or `empty`."""

        def objection(lens: Lens, is_output: bool) -> str | None:
            done = list(lens.provenance.prompt_hashes)
            if found := difference(lens, empty):
                return found
            if done != hashes[: len(done)]:
                return f"the prompts differ (it has {len(done)} from {lens.provenance.corpus})"
            if is_output and not is_complete(lens):
                return f"it stopped at {len(done)} prompts, which this one would not"
            logger.info(
                "%s already holds %d prompts of this fit.", self.out if is_output else self.state, len(done)
            )
            return None

        return self.stored(objection, overwrite) or empty

    def stored(self, objection: Objection, overwrite: bool) -> Lens | None:
        """This same fit's work, finished or not. Any other fit in its place is refused."""
        found: list[Lens | None] = []
        processes.by_writer(lambda: found.append(self._find(objection, overwrite)))
        return _as_the_writer_has(found[0] if found else None)

    def save_state(self, lens: Callable[[], Lens], *, now: bool = False) -> None:
        """Saves if it is time to, by the writer's clock. Every process calls `lens`, or none does."""
        start = time.monotonic()
        if processes.by_writer(lambda: now or start >= self._next_save):
            with stopping.deferred():
                state = lens()
                processes.by_writer(lambda: state.save(self.state))
            self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE

    def finish(self, lens: Lens) -> None:
        def save() -> None:
            lens.save(self.out)
            self.state.unlink(missing_ok=True)

        with stopping.deferred():
            processes.by_writer(save)

    def _find(self, objection: Objection, overwrite: bool) -> Lens | None:
        # The output comes first, or the state of an abandoned replacement would go on to overwrite it unasked.
        for path in (self.state,) if overwrite else (self.out, self.state):
            if not path.exists():
                continue
            try:
                lens = read_lens_file(path)
            except StorageError:  # The state may be sound, and hours of work.
                raise
            except JaxfillError as error:
                if overwrite:
                    continue
                raise JaxfillError(f"{error} Choose another output, or overwrite it.") from error
            if not (found := objection(lens, path == self.out)):
                return lens
            if not overwrite:
                raise JaxfillError(
                    f"{path} exists already, and holds another fit: {found}. Choose another output, or overwrite it."
                )
        return None

    def _not_one_file(self) -> JaxfillError:
        return JaxfillError(
            f"A fit writes one file, such as lens.safetensors, and {self.out} cannot be it. "
            "For a .pt file, use `jaxfill export` afterwards."
        )


def _as_the_writer_has(lens: Lens | None) -> Lens | None:
    """Sends it a matrix at a time, which any device has room for."""
    if processes.count() == 1:
        return lens
    from jax.experimental.multihost_utils import broadcast_one_to_all

    def outline() -> Any:
        return lens and {
            "target_layer": lens.target_layer,
            "provenance": lens.provenance.model_dump_json(),
            "arrays": [
                (group, layer, array.shape)
                for group in ARRAY_GROUPS
                for layer, array in getattr(lens, group).items()
            ],
        }

    if not (sent := processes.by_writer(outline)):
        return None
    groups: dict[str, Any] = {group: {} for group in ARRAY_GROUPS}
    for group, layer, shape in sent["arrays"]:
        own = getattr(lens, group)[layer] if lens else np.zeros(shape, np.float32)
        # As integers, since sending adds zeros, which would change a negative zero or a subnormal.
        bits = broadcast_one_to_all(own.view(np.int32))
        groups[group][layer] = own if lens else bits.view(np.float32)
    provenance = Provenance.model_validate_json(sent["provenance"])
    return Lens(target_layer=sent["target_layer"], provenance=provenance, **groups)
