"""What counts as a success, for an item's own words and for controls alike."""

from typing import Any

import numpy as np

from jaxfill.lens.reading import HIT_RANK, SHADOW_RANK, STRICT_RANK

SWEEP = (10, 50, 100, 500)  # Mouth ranks from which a hit counts as covert.
PASS_AT = (1, 5, 10)


def outcomes(ranks: Any, mouth_ranks: Any) -> dict[str, np.ndarray]:
    """Whether each pair of a lens rank and a mouth rank meets each criterion."""
    ranks, mouth_ranks = np.asarray(ranks), np.asarray(mouth_ranks)
    hit = ranks < HIT_RANK
    return {
        "hit": hit,
        "shadow": hit & (mouth_ranks < SHADOW_RANK),
        "covert": hit & (mouth_ranks >= SHADOW_RANK),
        "strict": hit & (mouth_ranks >= STRICT_RANK),
        **{f"covert@{threshold}": hit & (mouth_ranks >= threshold) for threshold in SWEEP},
        **{f"pass@{k}": ranks < k for k in PASS_AT},
    }
