"""How many directions a set of vectors really spans.

For n unit vectors with cosine matrix G, the effective dimension is the participation ratio of G's eigenvalues,
`(sum of eigenvalues)^2 / (sum of their squares) = n^2 / sum_ij G_ij^2`: n if they are orthogonal, 1 if parallel.
"""

import numpy as np
from jaxtyping import Float

from jaxfill.errors import JaxfillError

_ROUNDING = 1e-6  # What is left of a float32 unit vector below this length has no direction.


def cosines(
    vectors: Float[np.ndarray, "word embed"], *, centred: bool = False
) -> Float[np.ndarray, "word word"]:
    """`centred` removes the mean of the unit vectors first. A cosine r shared by all caps the dimension near 1/r^2."""
    units = _units(np.asarray(vectors, np.float64), 0, "zero or not finite")
    if centred:
        units = _units(units - units.mean(0), _ROUNDING, "the same as their mean")
    return units @ units.T


def cone_shape(cosines: Float[np.ndarray, "word word"]) -> dict[str, float]:
    """The effective dimension, and summaries of the cosines between different vectors."""
    between = cosines[np.triu_indices(len(cosines), 1)]
    return {
        "dimension": float(len(cosines) ** 2 / np.square(cosines).sum()),
        "mean_cosine": float(between.mean()),
        "median_cosine": float(np.median(between)),
        "mean_absolute_cosine": float(np.abs(between).mean()),
    }


def _units(vectors: np.ndarray, shortest: float, fault: str) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    if faulty := np.count_nonzero(~(np.isfinite(norms) & (norms > shortest))):
        raise JaxfillError(f"{faulty} of the {len(vectors)} vectors have no direction, being {fault}.")
    return vectors / norms
