"""From users' prompts to padded, checked token ids."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfill.errors import JaxfillError
from jaxfill.models.selection import is_per_row, whole_numbers

# A text, a list of texts, a list of token ids, or a list (or 2-D array) of such lists.
Prompts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int] | np.ndarray] | np.ndarray


def token_rows(
    prompts: Prompts, encode: Callable[[str], list[int]], vocab: int, *, allow_empty: bool
) -> list[np.ndarray]:
    given: Any = np.asarray(prompts) if hasattr(prompts, "__array__") else prompts
    if not isinstance(given, str | Sequence | np.ndarray) or not (
        len(given) or isinstance(given, str) or allow_empty
    ):
        raise JaxfillError(f"Expected texts or token ids, but got {prompts!r}.")
    rows = []
    for number, prompt in enumerate(given if is_per_row(given) and not isinstance(given, str) else [given]):
        ids = whole_numbers(encode(prompt) if isinstance(prompt, str) else prompt, "token ids")
        if not len(prompt) and not allow_empty:
            raise JaxfillError(f"Prompt {number} is empty.")
        if (outside := ids[(ids < 0) | (ids >= vocab)]).size:
            raise JaxfillError(
                f"Prompt {number} has token {outside[0]}, but the model's ids run from 0 to {vocab - 1}."
            )
        rows.append(ids)
    return rows


def padded(rows: Sequence[Any], width: int, fill: int = 0) -> np.ndarray:
    array = np.full((len(rows), width), fill, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
