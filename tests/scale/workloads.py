"""What every mesh, and streaming, must reproduce. Three uneven rows, which no mesh axis divides."""

import functools

import jax
import numpy as np

import jaxfill
from jaxfill.models import edits
from tests.tiny import random_ids, relative_error

PROMPTS = [random_ids(length, seed=length) for length in (24, 22, 23)]
_VECTORS = np.random.default_rng(0).standard_normal((2, 3, 32)).astype(np.float32)
EDIT = edits.transfer(*_VECTORS[:, None], layers=[1], positions=slice(3, None), strength=[1.0, 2.0, -1.0])


@functools.cache
def outputs(model):
    taps = {"residuals": True, "attention": True, "edit_norms": True, "experts": model.config.moe is not None}
    return model.run(PROMPTS, edits=EDIT, **taps)


@functools.cache
def generation(model):
    return model.generate(PROMPTS, max_tokens=4, edits=EDIT, stop=(), temperature=0.7)


@functools.cache
def lens(model):
    return jaxfill.fit(model, PROMPTS, skip_first=4)


def assert_same_arrays(actual, expected):
    """Equal up to float32 rounding, with padding in the same places."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.leaves(expected)
    for ours, theirs in zip(
        *(map(np.asarray, jax.tree.leaves(each)) for each in (actual, expected)), strict=True
    ):
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
        assert relative_error(np.nan_to_num(ours), np.nan_to_num(theirs)) < 2e-5


def assert_same_generation(model, reference):
    assert generation(model).tokens == generation(reference).tokens
    assert_same_arrays(generation(model).cache, generation(reference).cache)


def assert_same_lens(model, reference):
    ours, theirs = lens(model), lens(reference)
    assert ours.provenance.prompt_hashes == theirs.provenance.prompt_hashes
    assert_same_arrays(
        (dict(ours.jacobians), dict(ours.contrasts)), (dict(theirs.jacobians), dict(theirs.contrasts))
    )
