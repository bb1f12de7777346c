"""A reading as terminal tables."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from jaxfill.text.terminal import plain, table
from jaxfill.text.tokenizer import Tokenizer
from jaxfill.text.words import WordToken

if TYPE_CHECKING:
    from jaxfill.lens.reading import Reading, Sighting

_MARKS = {
    "shadow": ("s", "dim"),
    "covert": ("c", "cyan"),
    "strictly covert": ("C", "bold magenta"),
    None: ("m", ""),
}
_LEGEND = (
    "Each token has its mouth rank, from 0:  s shadow (under 10)   c covert   C strictly covert (100 or more)\n"
    "m not in the lens's top 10   = also in the prompt so far   #n a tracked word's lens rank"
)
_CELL_WIDTH = 22
MOST_SHOWN = 12  # Positions in the overview.


def describe_word(word: WordToken, tokenizer: Tokenizer) -> str:
    pieces = "" if word.whole else f", the first of {' '.join(map(tokenizer.show, word.pieces))}"
    return f"{word.word!r} is the token {tokenizer.show(word.id)}{pieces}"


def reading_tables(
    reading: "Reading", width: int, detail: Sequence[int] | None = None
) -> Iterator[RenderableType]:
    """Top tokens at each position in `detail`. By default, an overview of the last positions and then the very last."""
    yield f"{reading.model} through the {reading.lens}\n{_LEGEND}"
    for word in reading.words:
        yield describe_word(word, reading.tokenizer)
    columns = max((width - 8) // _CELL_WIDTH, 1)
    if detail is None and len(reading.positions) > 1:
        shown = reading.positions[-min(2 * columns, MOST_SHOWN) :]
        yield f"\nThe top token at {len(shown)} of {len(reading.ids)} positions"
        for start in range(0, len(shown), columns):
            yield _overview(reading, shown[start : start + columns])
    for position in reading.positions[-1:] if detail is None else detail:
        yield from _detail(reading, position, max(columns - len(reading.words), 1))


def _overview(reading: "Reading", positions: list[int]) -> RenderableType:
    def cell(layer: int, position: int) -> Text:
        return Text("\n").join(
            [_token(reading.top(layer, position)[0]), *map(_tracked, reading.tracked(layer, position))]
        )

    header = ["layer", *(_heading(reading, position).replace(" (", "\n(") for position in positions)]
    return table(
        header, ([str(layer), *(cell(layer, position) for position in positions)] for layer in reading.layers)
    )


def _detail(reading: "Reading", position: int, columns: int) -> Iterator[RenderableType]:
    mouth = reading.mouth_tokens[reading.positions.index(position)]
    yield f"\nPosition {_heading(reading, position)}. About to say: {'  '.join(map(reading.tokenizer.show, mouth[:5]))}"
    count = min(columns, len(mouth))
    rows: Iterator[list[str | Text]] = (
        [
            str(layer),
            *map(_token, reading.top(layer, position)[:count]),
            *map(_tracked, reading.tracked(layer, position)),
        ]
        for layer in reading.layers
    )
    yield table(
        ["layer", *(f"#{rank}" for rank in range(count)), *(word.word for word in reading.words)], rows
    )


def _heading(reading: "Reading", position: int) -> str:
    unfitted = " (lens not fitted here)" if position < reading.unfitted_before else ""
    return f"{position} {reading.tokenizer.show(reading.ids[position])}{unfitted}"


def _token(sighting: "Sighting", rank: str = "") -> Text:
    mark, style = _MARKS[sighting.status]
    return plain(f"{sighting.token} {rank}{mark}{sighting.mouth_rank}{'=' * sighting.in_prompt}", style)


def _tracked(sighting: "Sighting") -> Text:
    return _token(sighting, f"#{sighting.rank} ")
