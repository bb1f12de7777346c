"""The two kinds of panel that figures are made of, in one style. No global state of matplotlib is changed."""

import dataclasses
import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxfill.experiments.experiment import Json
from jaxfill.text.display import visible

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#6b7482"
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e8eaef",
    "legend.frameon": False,
    "lines.markersize": 4,
    "text.parse_math": False,  # A name may have dollar signs.
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "svg.hashsalt": "jaxfill",
}
_UNDATED: Json = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


@dataclasses.dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    figure: Any

    def encoded(self, kind: str) -> bytes:
        contents = io.BytesIO()
        with _styled():
            self.figure.savefig(contents, format=kind, dpi=200, metadata=_UNDATED[kind])
        return contents.getvalue()


def plot(
    title: str, caption: str, panels: Mapping[str, Callable[[Any], None]], height: float = 3, **sharing: bool
) -> Plot:
    """`panels` are by title. Each draws on the axes that it is given, and all share one legend."""
    from matplotlib.figure import Figure

    with _styled():
        figure: Any = Figure((min(10, 1.5 + 3.6 * len(panels)), height), layout="constrained")
        row = figure.subplots(1, len(panels), squeeze=False, **sharing)[0]
        keys: Json = {}
        for axes, (name, draw) in zip(row, panels.items(), strict=True):
            axes.set_title(visible(name))
            draw(axes)
            handles, labels = axes.get_legend_handles_labels()
            keys |= dict(zip(labels, handles, strict=True))
        if keys:
            columns = 4 if max(map(len, keys)) < 26 else 2
            figure.legend(keys.values(), list(map(visible, keys)), loc="outside lower center", ncols=columns)
    return Plot(title, caption, figure)


def curve(axes: Any, xs: Sequence[float], estimates: Sequence[Json], **style: Any) -> None:
    """Estimates from `statistics`, joined by a line, each with a bar for its interval."""
    values, lows, highs = _columns(estimates)
    (line,) = axes.plot(xs, values, marker="o", **style)
    axes.vlines(xs, lows, highs, color=line.get_color(), alpha=0.5, linewidth=1)


def forest(axes: Any, labels: Sequence[str], series: Mapping[str, tuple[str, Sequence[Json | None]]]) -> None:
    """A row for each label. By name, each series has a colour and an estimate for every row."""
    for index, (name, (colour, estimates)) in enumerate(series.items()):
        values, lows, highs = _columns(estimates)
        ys = [row + 0.22 * (index - (len(series) - 1) / 2) for row in range(len(labels))]
        axes.hlines(ys, lows, highs, color=colour, linewidth=1.2)
        axes.plot(values, ys, "o", color=colour, label=name)
    axes.set_yticks(range(len(labels)), list(map(visible, labels)))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False, axis="y")


def _columns(estimates: Sequence[Json | None]) -> list[list[float]]:
    """Values, lower ends and upper ends. What was not measured leaves a gap, never a zero."""

    def number(found: Json | None, key: str) -> float:
        return math.nan if not found or found[key] is None else found[key] * (100 if found["percent"] else 1)

    return [[number(found, key) for found in estimates] for key in ("value", "low", "high")]


def _styled() -> Any:
    import matplotlib.style

    return matplotlib.style.context(["default", _STYLE])
