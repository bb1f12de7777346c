"""Progress bars with the time left."""

import sys

from tqdm.auto import tqdm


def progress_bar(label: str, total: int, unit: str, *, initial: int = 0, show: bool = True) -> tqdm:
    """Appears only if the work takes a while, and writes seldom when it goes to a log."""
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        disable=not show,
        delay=3,
        mininterval=interval,
        smoothing=0.1,
    )
