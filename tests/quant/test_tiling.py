import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxfill.quant.device import TRIALS
from jaxfill.quant.tiling import choose_tiles, schedule_blocks

ROWS, GROUPS = 203, 9
schedule = jax.jit(schedule_blocks, static_argnums=(1, 2))


@pytest.mark.parametrize("height", [16, 128])
@given(st.lists(st.integers(0, ROWS), min_size=GROUPS, max_size=GROUPS).map(sorted))
@example([0] * GROUPS)
@example([ROWS] * GROUPS)
@example([7, 17, 39, 49, 71, 81, 103, 113, ROWS])
def test_every_row_is_found_in_a_block_of_its_own_group(height, ends):
    sizes = np.diff(ends, prepend=0)
    group, top, slot, padded_rows = jax.device_get(schedule(sizes, ROWS, height))
    block, lane = np.divmod(slot[: ends[-1]], height)
    np.testing.assert_array_equal(group[block], np.repeat(np.arange(GROUPS), sizes))
    np.testing.assert_array_equal(top[block] + lane, np.arange(ends[-1]))
    assert set(np.flatnonzero(group >= 0)) == set(block)
    assert np.all(slot[ends[-1] :] >= len(group) * height)
    assert np.all((top[block] >= 0) & (top[block] % 8 == 0) & (top[block] + height <= padded_rows))


def test_the_check_on_a_device_reaches_every_variant_of_the_kernel():
    def variants(cases):
        return {(t, choose_tiles(rows, width, transposed=t)) for rows, width in cases for t in (False, True)}

    tried = variants((trial.rows / len(trial.sizes), trial.in_width) for trial in TRIALS)
    assert tried == variants((rows, width) for rows in range(2000) for width in range(128, 1024, 128))
