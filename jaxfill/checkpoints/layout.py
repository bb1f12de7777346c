"""The names in a converted checkpoint's folder. Recognising one needs none of the libraries that read it."""

from pathlib import Path

FORMAT = "jaxfill-checkpoint"
VERSION = 1

MANIFEST = "jaxfill.json"
UNFINISHED = "jaxfill.unfinished.json"  # The manifest so far.
ENDS = "ends"


def part_of(weight_name: str) -> str:
    """The Orbax checkpoint that holds a weight."""
    first, _, rest = weight_name.partition(".")
    return f"layer_{int(rest.partition('.')[0]):03d}" if first == "layers" else ENDS


def is_converted(folder: Path) -> bool:
    """Whole or not."""
    return any((folder / name).exists() for name in (MANIFEST, UNFINISHED, f"{ENDS}/_METADATA"))
