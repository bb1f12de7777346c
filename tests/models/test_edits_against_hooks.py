"""Batched edits against PyTorch hooks that follow the published formulas, one prompt at a time."""

import numpy as np
import pytest

from jaxfill import edits
from tests import oracle
from tests.tiny import random_ids, relative_error

torch = oracle.torch

PROMPTS = [random_ids(11, seed=1), random_ids(14, seed=2)]
OTHER_PROMPTS = [random_ids(12, seed=3), random_ids(14, seed=4)]
LAYERS = [[0, 2], [1, 2]]
POSITIONS = [[1, 4, 10], [0, 5, 6, 13]]
STRENGTHS = [0.7, 1.5]
A, B = np.random.default_rng(0).standard_normal((2, 3, 2, 32)).astype(np.float32)  # Each [layer, row, embed].


def unit(vector):
    return vector / np.linalg.norm(vector)


def published_delta(kind, h, a, b, strength, clean, other):
    plane = np.stack([unit(a), unit(b)], axis=1)
    if kind == "shift":
        return strength * a
    if kind == "steer":
        return strength * np.linalg.norm(clean[1:], axis=1).mean() * unit(a)
    if kind == "transfer":
        return strength * np.outer(h @ unit(a), unit(b) - unit(a))
    if kind == "swap":
        before, now = (np.linalg.lstsq(plane, x.T, rcond=None)[0] for x in (clean, h))
        return (plane @ (before + strength * (before[::-1] - before) - now)).T
    if kind == "ablate":
        basis = np.linalg.qr(plane)[0]
        return -strength * h @ basis @ basis.T
    return strength * (other[: len(h)] - h)


def hooked_generation(reference, kind, row, steps):
    clean, other = (
        [h[0].numpy() for h in oracle.run(reference, [ids[row]])[1]] for ids in (PROMPTS, OTHER_PROMPTS)
    )

    def hook(layer):
        def edit(_, __, out):
            h = out[0].numpy()
            delta = published_delta(
                kind, h, A[layer, row], B[layer, row], STRENGTHS[row], clean[layer], other[layer]
            )
            h[POSITIONS[row]] += np.broadcast_to(delta, h.shape)[POSITIONS[row]]

        return oracle.blocks(reference)[layer].register_forward_hook(edit)

    hooks = [hook(layer) for layer in LAYERS[row]]
    out = reference(torch.tensor(PROMPTS[row][None]), use_cache=True)
    for each in hooks:
        each.remove()
    logits, tokens = out.logits[0], []
    for _ in range(steps):
        tokens.append(int(out.logits[0, -1].argmax()))
        out = reference(torch.tensor([tokens[-1:]]), past_key_values=out.past_key_values)
    return logits, tokens


@pytest.mark.parametrize("kind", ["shift", "steer", "transfer", "swap", "ablate", "patch"])
def test_each_row_gets_its_own_edit(kind, tiny_folder, tiny_model):
    model, reference = tiny_model("llama"), oracle.load(tiny_folder("llama"))
    clean, other = (model.run(ids, residuals=True) for ids in (PROMPTS, OTHER_PROMPTS))
    where = {"layers": LAYERS, "positions": POSITIONS, "strength": STRENGTHS}
    edit = {
        "shift": edits.shift(A, **where),
        "steer": edits.steer(A, clean=clean, **where),
        "transfer": edits.transfer(A, B, **where),
        "swap": edits.swap(A, B, clean=clean, **where),
        "ablate": edits.ablate([A, B], **where),
        "patch": edits.patch(other, **where),
    }[kind]
    logits = np.asarray(model.run(PROMPTS, edits=edit).logits)
    tokens = model.generate(PROMPTS, edits=edit, max_tokens=6, stop=()).tokens
    for row, ids in enumerate(PROMPTS):
        expected_logits, expected_tokens = hooked_generation(reference, kind, row, 6)
        assert relative_error(np.asarray(clean.logits)[row, : len(ids)], expected_logits) > 0.01
        assert relative_error(logits[row, : len(ids)], expected_logits) < 1e-4
        assert tokens[row] == expected_tokens
