"""The trial runner. An experiment lists its trials one at a time, and they run as a few large batches.

A trial's result does not depend on which others share its batch.
"""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from jaxtyping import Float

from jaxfill.experiments import journal
from jaxfill.models import edits
from jaxfill.models.batching import tokens_per_batch
from jaxfill.models.edit_map import Edit, edited_layers, fitted
from jaxfill.models.model import Model
from jaxfill.models.output import Output
from jaxfill.models.selection import bucket, per_row
from jaxfill.progress import progress_bar

Result = TypeVar("Result")

_DECODING_ROWS = 64  # With fewer, a step mostly waits for the weights.
_ROW_MULTIPLE = 8  # Matrix units work on this many rows at a time, used or not.


@dataclasses.dataclass(frozen=True)
class Trial:
    prompt: Sequence[int]  # Token ids, BOS included.
    edit: Edit | None = None  # For one row, over the prompt. Any kind but a patch.
    # If set, the trial runs a control instead: random directions, at the edit's norm per layer and position.
    control_seed: int | None = None


@dataclasses.dataclass(frozen=True)
class Batch:
    """Pass `prompts` and `edit` to `Model.run` or `Model.generate`."""

    indices: list[int]  # Each row's place in the list of trials. Some may repeat.
    prompts: list[Sequence[int]]
    edit: Edit


def item_seed(seed: int, *identity: object) -> int:
    """A seed for one item's control that stays the same when other items are added or removed."""
    return zlib.crc32(repr((seed, *identity)).encode())


def run_trials(
    model: Model,
    trials: Sequence[Trial],
    procedure: Callable[[Batch], Sequence[Result]],
    label: str = "Trials",
    width: int = 0,
) -> list[Result]:
    """Calls `procedure` on each batch, for one result a row, and returns the results in the trials' order.

    Results are plain JSON values or arrays, since a stored run keeps them and resumes from them after a kill.
    A procedure that goes on far past its prompts gives the `width`, in tokens, to size batches for.
    """
    if not trials:
        return []
    sizes = _control_sizes(model, trials)
    identity = [(np.asarray(trial.prompt).tolist(), trial.control_seed) for trial in trials]
    stage = journal.stage(label, len(trials), identity)
    # Trials on one prompt stay together, so that they can share the layers before their edits.
    order = sorted(range(len(trials)), key=lambda at: (len(trials[at].prompt), tuple(trials[at].prompt)))
    rows = _batch_rows(model, len(trials), bucket(max(width, len(trials[order[-1]].prompt))))
    with progress_bar(label, len(trials), "trial", initial=len(stage.done)) as bar:
        for start in range(0, len(trials), rows):
            indices = [order[min(at, len(trials) - 1)] for at in range(start, start + rows)]
            if stage.done.keys() >= set(indices):
                continue
            members = [_with_control_drawn(model, trials[index], sizes.get(index)) for index in indices]
            batch = Batch(indices, [trial.prompt for trial in members], _stacked(model, members))
            stage.add(dict(zip(indices, procedure(batch), strict=True)))
            bar.update(rows)
    return [stage.done[index] for index in range(len(trials))]


def continuations(model: Model, trials: Sequence[Trial], tokens: int, label: str = "Trials") -> list[str]:
    """Greedy, for a fixed number of tokens, whether or not the model ends its text."""

    def generate(batch: Batch) -> list[str]:
        return model.generate(batch.prompts, edits=batch.edit, max_tokens=tokens, stop=(), cache=False).texts

    return run_trials(model, trials, generate, label)


def final_residuals(
    model: Model, trials: Sequence[Trial], label: str = "Trials"
) -> Float[np.ndarray, "trial embed"]:
    """The last block's output at each prompt's last token. `readout.score` turns it into mouth ranks."""

    def read(batch: Batch) -> Any:
        out = model.run(
            batch.prompts,
            edits=batch.edit,
            layers=-1,
            positions=-1,
            residuals=True,
            logits=False,
            cache=False,
        )
        return np.asarray(out.residuals, np.float32)[0, :, 0]

    return np.array(run_trials(model, trials, read, label)).reshape(len(trials), model.config.embed)


def _batch_rows(model: Model, trials: int, width: int) -> int:
    """All batches have as many rows, so that they share compiled programs."""
    most = max(tokens_per_batch(model, width, _DECODING_ROWS) // width, 1)
    # A streamed model loads every layer again for each batch, so it must have as few as can be.
    multiple = 1 if model.streamed or not _ROW_MULTIPLE <= most < trials else _ROW_MULTIPLE
    count = -(-trials // (most - most % multiple))
    return -(-trials // (count * multiple)) * multiple


def _control_sizes(model: Model, trials: Sequence[Trial]) -> dict[int, Float[np.ndarray, "layer position"]]:
    """For each control, how far the edit that it stands in for moves the residuals."""
    controls = {index: trial for index, trial in enumerate(trials) if trial.control_seed is not None}

    def key(trial: Trial) -> tuple:
        return tuple(trial.prompt), id(trial.edit)

    def measure(batch: Batch) -> list[np.ndarray]:
        out = model.run(batch.prompts, edits=batch.edit, edit_norms=True, logits=False, cache=False)
        norms = out.whole("edit_norms")
        return [norms[:, row, :length].copy() for row, length in enumerate(out.lengths)]

    # Seeds and conditions repeat an edit, which needs measuring once.
    real = {key(trial): Trial(trial.prompt, trial.edit) for trial in controls.values()}
    sizes = dict(zip(real, run_trials(model, list(real.values()), measure, "Sizing controls"), strict=True))
    return {index: sizes[key(trial)] for index, trial in controls.items()}


def _with_control_drawn(model: Model, trial: Trial, sizes: np.ndarray | None) -> Trial:
    if sizes is None or trial.control_seed is None:
        return trial
    depth, embed, norms = model.config.layers, model.config.embed, cast(Any, sizes[:, None])
    run = Output((len(trial.prompt),), tuple(range(depth)), depth, embed, True, True, edit_norms=norms)
    return Trial(trial.prompt, edits.matched_control(run, seed=trial.control_seed))


def _stacked(model: Model, trials: Sequence[Trial]) -> Edit:
    """One edit for the whole batch, of one form whatever its rows hold. A row with no edit has strength 0."""
    depth, embed, lengths = model.config.layers, model.config.embed, [len(trial.prompt) for trial in trials]
    rank = max((trial.edit.write.shape[2] for trial in trials if trial.edit), default=1)
    strength = np.zeros((depth, len(trials)), np.float32)
    target = np.zeros((depth, len(trials), max(lengths), rank), np.float32)
    read, write = np.zeros((2, depth, len(trials), rank, embed), np.float32)
    positions: list[Any] = [slice(0, length) for length in lengths]
    for row, (edit, length) in enumerate(zip((trial.edit for trial in trials), lengths, strict=True)):
        if edit is None:
            continue
        layers, own_rank = list(edited_layers(edit.layers, depth)), edit.write.shape[2]
        own = [
            fitted(part, (len(layers), 1), "values")[:, 0]
            for part in (edit.strength, edit.target, edit.read, edit.write)
        ]
        # A swap built from a padded run has values past the prompt's end.
        strength[layers, row], target[layers, row, :length, :own_rank] = own[0], own[1][:, :length]
        read[layers, row, :own_rank], write[layers, row, :own_rank] = own[2:]
        if edit.positions is not None:
            (positions[row],) = per_row(edit.positions, 1, "positions")
    positions = [each if isinstance(each, slice) else np.atleast_1d(each) for each in positions]
    acts = (strength != 0) & (target.any((2, 3)) | read.any((2, 3)))
    first = min(np.flatnonzero(acts.any(1)), default=depth - 1)
    strength, target, read, write = (part[first:] for part in (strength, target, read, write))
    return Edit(range(first, depth), positions, strength, target, read, write, lengths)
