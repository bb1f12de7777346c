"""Tables for the terminal, in which no text is ever taken for markup or an escape sequence."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from jaxfill.text.display import visible

LOG_WIDTH = 140


def plain(text: str | Text, style: str = "") -> Text:
    return text if isinstance(text, Text) else Text(visible(text, keep_newlines=True), style)


def table(header: Iterable[str | Text], rows: Iterable[Iterable[str | Text]]) -> Table:
    """Cells that do not fit are folded, never cut."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in header:
        result.add_column(plain(title), overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def console() -> Console:
    terminal = Console()
    return terminal if terminal.is_terminal else Console(width=LOG_WIDTH)


def show(*parts: RenderableType) -> None:
    _print(console(), parts)


def as_text(*parts: RenderableType) -> str:
    buffer = io.StringIO()
    _print(Console(file=buffer, width=LOG_WIDTH, force_jupyter=False, color_system=None), parts)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _print(target: Console, parts: Iterable[RenderableType]) -> None:
    for part in parts:
        target.print(plain(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))
