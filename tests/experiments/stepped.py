"""An experiment with no model, which works in batches through the journal and can be interrupted at any of them.

As a command, it sends itself SIGTERM at the batch that STOP_AT_BATCH names, and lists its batches in batches.txt.
"""

import dataclasses
import os
import signal
import types
from pathlib import Path

import numpy as np

from jaxfill import files, processes
from jaxfill.experiments import journal
from tests.experiments import toy

ITEMS, ROWS = 12, 4
BATCHES = 2 * ITEMS // ROWS
NOTE = "note.txt"


class Stepped:
    def __init__(self, name="stepped", before_batch=lambda number: None):
        self.batches, self.before_batch = [], before_batch
        self.experiment = dataclasses.replace(
            toy.EXPERIMENT,
            name=name,
            measure=lambda context, items: self.measure(context, items[:ITEMS]),
            load_ends=lambda model, lens: (
                types.SimpleNamespace(name=getattr(model, "name", model), digest=[1]),
                None,
            ),
            lens="unused",
            layers=None,
        )

    def failing(self, at, error):
        """Raises `error` in the batch that comes after `at` more."""
        fails_at = len(self.batches) + at

        def fail(number):
            if number == fails_at:
                self.before_batch = lambda number: None
                raise error

        self.before_batch = fail
        return self.experiment

    def measure(self, context, items):
        records = []
        for arm in ("edit", "control"):
            stage = journal.stage(arm, len(items), items)
            for start in range(0, len(items), ROWS):
                if start not in stage.done:
                    self.before_batch(len(self.batches))
                    self.batches.append((arm, start))
                    stage.add({row: result(arm, row, context) for row in range(start, start + ROWS)})
            for row, item in enumerate(items):
                text, margin, bulk = stage.done[row]
                records.append({"item": item, "arm": arm, "text": text, "margin": margin, "bulk": bulk})
        if context.folder:
            processes.by_writer(lambda: files.write_text(context.folder / NOTE, str(context.seed)))
        return records


def result(arm, row, context):
    text = "four" if arm == "edit" and row % 4 else "none"
    return text, np.float32(row + context.seed) / 7, "." * context.options["steps"]


def contents(folder):
    """Of every file but the locks."""
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def _note_or_stop(number):
    with Path("batches.txt").open("a") as file:
        file.write("batch\n")
    if os.environ.get("STOP_AT_BATCH") == str(number):
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    Stepped(before_batch=_note_or_stop).experiment.main()
