"""Progress bars with the time left."""

import sys

from tqdm import tqdm

from jaxfill import processes


class _Bar(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        """Fractional steps must not add up to more than the total."""
        return super().update(min(n or 0, self.total - self.n))


def progress_bar(label: str, total: int, unit: str, *, initial: int = 0, show: bool = True) -> tqdm:
    """Appears only if the work takes a while, and writes seldom when it goes to a log."""
    return _Bar(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        disable=not (show and processes.is_writer()),
        delay=3,
        mininterval=0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30,
        maxinterval=60,
        smoothing=0.05,
        bar_format="{desc}: {percentage:3.0f}%|{bar:24}| {n:.0f}/{total} {unit}s, {elapsed} gone, {remaining} left",
    )
