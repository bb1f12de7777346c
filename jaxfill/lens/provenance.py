"""How a lens was made. Lens files store it as JSON."""

from typing import Literal

import pydantic

from jaxfill.lens.recipe import SKIP_FIRST
from jaxfill.models.fingerprint import Fingerprint

# The published lenses use 128 tokens. Much shorter prompts cut the sum over later positions short.
QUICK_BELOW_TOKENS = 96


class Estimator(pydantic.BaseModel, frozen=True):
    """What two fits must share to be one fit."""

    rule: Literal["j", "tuned"] = "j"
    max_tokens: int
    skip_first: int
    dtype: str
    quantized: str | None = None  # By `jaxfill convert`, which leaves the model's fingerprint as it was.


class Tuning(pydantic.BaseModel, frozen=True):
    """How a tuned lens was trained, and each layer's mean KL from the model's output on held-out prompts."""

    epochs: int
    steps: int
    learning_rate: float
    seed: int
    held_out_hashes: tuple[str, ...]
    logit_lens_kl: dict[int, float]  # Where training began.
    held_out_kl: dict[int, float]


class Provenance(pydantic.BaseModel, frozen=True):
    """Published lenses record little of this, and leave the rest None or empty."""

    model: str | None = None
    fingerprint: Fingerprint | None = None
    estimator: Estimator | None = None
    corpus: str | None = None
    prompts: int | None = None
    skip_first: int = SKIP_FIRST
    prompt_hashes: tuple[str, ...] = ()  # Of each prompt's token ids, in the order fitted.
    tokens: int | None = None  # Over all prompts.
    first_half: int = 0  # How many prompts are in the first of the two halves that are compared.
    changes: tuple[float, ...] = ()  # How far each prompt after the first moved the mean, relative to it.
    converged: bool = False
    finished: bool = True
    check_error: float | None = None  # The worst relative difference from an independent JVP.
    software: dict[str, str] = {}
    tuning: Tuning | None = None
