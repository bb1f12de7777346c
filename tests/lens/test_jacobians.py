"""The composed Jacobians against PyTorch autograd."""

import numpy as np
import pytest

import jaxfill
from tests import oracle
from tests.tiny import CONFIGS, random_ids, relative_error


@pytest.mark.parametrize("family", CONFIGS)
def test_jacobians_match_autograd(family, tiny_folder, tiny_model):
    prompts = [random_ids(24, seed=1), random_ids(22, seed=2)]
    lens = jaxfill.fit(tiny_model(family), prompts, skip_first=4)
    reference = oracle.load(tiny_folder(family))
    expected = np.mean([oracle.jacobians(reference, ids, skip_first=4) for ids in prompts], axis=0)
    assert lens.layers == [0, 1, 2]
    for layer in lens.layers:
        assert relative_error(lens.jacobians[layer], expected[layer]) < 1e-4
