"""What a study that replaces things must remember, so that its restart does not replace them again."""

import dataclasses
import uuid
from pathlib import Path
from typing import Self

from jaxfill import processes
from jaxfill.experiments import identity, runs
from jaxfill.experiments.runs import Json

FILE = "study.partial.json"


@dataclasses.dataclass
class StudyJob:
    path: Path
    name: str  # Recorded in each run that the study makes.
    command: str  # A digest of the flags and the code.
    refitted: list[str]  # The models whose lens has been replaced.

    @classmethod
    def find(cls, out: Path, flags: Json) -> Self:
        """The unfinished job of the same command, or else a new one. Hold the folder's lock."""
        path, command = out / FILE, runs.checksum([flags, identity.code_digest()])

        def state() -> Json:
            earlier = runs.read_if_sound(path)
            if earlier and earlier["command"] == command:
                return earlier
            return {"name": uuid.uuid4().hex, "command": command, "refitted": []}

        return cls(path, **processes.by_writer(state))

    def save(self) -> None:
        state = {"name": self.name, "command": self.command, "refitted": self.refitted}
        processes.by_writer(lambda: runs.write_checked(self.path, state))

    def end(self) -> None:
        processes.by_writer(lambda: self.path.unlink(missing_ok=True))
