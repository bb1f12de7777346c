"""Readings of one prompt as an interactive page, for a file or a notebook."""

import html
from collections.abc import Sequence
from typing import Any

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.lens.reading import HIT_RANK, SHADOW_RANK, STRICT_RANK, Reading
from jaxfill.text import pages
from jaxfill.text.display import visible

SCRIPT = "lens/templates/explorer.js"
MAX_NOTEBOOK_CELLS = 20_000  # About 4 MB, which the notebook's file would keep.
_CLASSES = {None: "unread", "shadow": "shadow", "covert": "covert", "strictly covert": "strictly-covert"}

Json = dict[str, Any]


class Explorer:
    """Given the same prompt through several lenses, it has a switch between them."""

    def __init__(self, reading: Reading, *others: Reading) -> None:
        self.readings = (reading, *others)

    def html(self) -> str:
        data = packed([reading.to_json() for reading in self.readings])
        return pages.render("lens/templates/reading.html", [SCRIPT], data=data)

    def save(self, path: files.PathLike) -> None:
        files.write_text(path, self.html())

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.readings))

    def _repr_html_(self) -> str | None:
        """None makes a notebook show text. The frame keeps the page's script and styles from the notebook's."""
        if sum(len(each.layers) * len(each.positions) for each in self.readings) > MAX_NOTEBOOK_CELLS:
            return None
        style = "width: 100%; height: 900px; border: 0"
        return (
            f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'
        )


def packed(readings: Sequence[Json]) -> Json:
    """The script's data, from `Reading.to_json`s, in a fifth of the space.

    A view's `cells[position][layer]` is its top tokens and its tracked words. Each of those is an id, a rank, a
    mouth rank, an index into `statuses`, and whether it is in the prompt.
    """
    first, labels, statuses = readings[0], {}, list(_CLASSES)
    if any(_subject(reading) != _subject(first) for reading in readings):
        raise JaxfillError(
            "The readings in one explorer must have the same model, prompt, layers, positions and tracked words."
        )

    def sighting(seen: Json) -> list[int]:
        labels[seen["id"]] = seen["token"]
        status = statuses.index(seen["status"])
        return [seen["id"], seen["rank"], seen["mouth_rank"], status, int(seen["in_prompt"])]

    def cell(found: Json) -> list[list[list[int]]]:
        return [list(map(sighting, found[kind])) for kind in ("top", "tracked")]

    views = [
        {
            "lens": reading["lens"],
            "fitted": [at["fitted"] for at in reading["positions"]],
            "cells": [list(map(cell, at["layers"])) for at in reading["positions"]],
        }
        for reading in readings
    ]
    return _subject(first) | {
        "mouth": [at["mouth"][0] for at in first["positions"]],
        "limits": {"hit": HIT_RANK, "shadow": SHADOW_RANK, "strict": STRICT_RANK},
        "statuses": list(_CLASSES.values()),
        "labels": labels,
        "views": views,
    }


def _subject(reading: Json) -> Json:
    return {
        "model": reading["model"],
        "tokens": reading["tokens"],
        "words": [word | {"word": visible(word["word"])} for word in reading["words"]],
        "positions": [at["position"] for at in reading["positions"]],
        "layers": [cell["layer"] for cell in reading["positions"][0]["layers"]],
    }
