"""One stored tensor: slices, and damage."""

import zlib

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorstore

from jaxfill.checkpoints import slabs, zarr_arrays
from jaxfill.errors import JaxfillError
from jaxfill.models.host import Deferred

EXPERTS = np.arange(6 * 16 * 8, dtype=np.int32).reshape(6, 16, 8)


def stored(folder, array, by_columns=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zarr_arrays, "CHUNK_BYTES", 256)
        patch.setattr(zarr_arrays, "SLAB_BYTES", 2048)
        crc32, files = slabs.write_arrays(folder.parent, {folder.name: array}, lambda _: by_columns)[
            folder.name
        ]
    assert isinstance(array, Deferred) or crc32 == zlib.crc32(array.tobytes())
    return zarr_arrays.open_array(folder, array.shape, array.dtype, files)


def spec(folder):
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder}/"}}


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("shape", [(3,), (1001,), (101, 13), (3, 700), (7, 21, 9)])
def test_slices_equal_numpys_and_tensorstore_agrees_both_ways(shape, by_columns, tmp_path):
    """The first release wrote through tensorstore, and recorded no checksums of chunks."""
    array = np.random.default_rng(0).standard_normal(shape).astype(ml_dtypes.bfloat16)
    ours = stored(tmp_path / "ours", array, by_columns)
    opened = tensorstore.open(spec(tmp_path / "ours")).result()
    np.testing.assert_array_equal(opened.read().result(), array)
    copy = spec(tmp_path / "theirs") | {"metadata": opened.spec().to_json()["metadata"]}
    tensorstore.open(copy, create=True).result().write(array).result()
    files = {
        file.name: zarr_arrays.StoredFile(file.stat().st_size) for file in (tmp_path / "theirs").iterdir()
    }
    for each in (ours, zarr_arrays.open_array(tmp_path / "theirs", shape, array.dtype, files)):
        for part in (slice(None), slice(1), slice(1, -1), slice(-2, 5000), slice(2, 2)):
            np.testing.assert_array_equal(each[(part,) * len(shape)], array[(part,) * len(shape)])


def test_a_sound_file_of_another_tensor_is_an_error(tmp_path):
    opened = stored(tmp_path / "ours", EXPERTS)
    stored(tmp_path / "other", EXPERTS + 1)
    (tmp_path / "other" / "c.1.0.0").replace(tmp_path / "ours" / "c.1.0.0")
    with pytest.raises(JaxfillError, match="another tensor or checkpoint"):
        opened[np.s_[5:, :1]]


def test_stored_zeros_are_read_and_lost_zeros_are_an_error(tmp_path):
    opened = stored(tmp_path, np.zeros_like(EXPERTS))
    assert not opened[()].any()
    (tmp_path / "c.1.0.0").unlink()
    with pytest.raises(JaxfillError, match="damaged"):
        opened[()]


@pytest.mark.parametrize("size", [0, 1000, -1])
def test_a_truncated_file_is_an_error(size, tmp_path):
    opened, file = stored(tmp_path, EXPERTS), tmp_path / "c.0.0.0"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(JaxfillError, match="damaged"):
        opened[()]


@pytest.mark.parametrize(("by_columns", "own"), [(False, np.s_[:, :8]), (True, np.s_[:, :, :4])])
def test_a_flipped_bit_is_caught_by_just_the_reads_that_need_its_chunk(by_columns, own, tmp_path):
    opened, file = stored(tmp_path, EXPERTS, by_columns), tmp_path / "c.0.0.0"
    content = bytearray(file.read_bytes())
    content[content.index(EXPERTS[1, -1, -2:].tobytes())] ^= 1
    file.write_bytes(content)
    for index in (np.s_[2:3,], own):
        np.testing.assert_array_equal(opened[index], EXPERTS[index])
    with pytest.raises(JaxfillError, match="damaged.*[Cc]hecksum|damaged.*[Dd]igest"):
        opened[np.s_[1:2,]]


def test_writing_reads_its_source_a_slab_at_a_time(tmp_path):
    sizes = []

    def read(index):
        sizes.append(EXPERTS[index].nbytes)
        return EXPERTS[index]

    np.testing.assert_array_equal(stored(tmp_path, Deferred(EXPERTS.shape, EXPERTS.dtype, read))[()], EXPERTS)
    assert sorted(sizes) == [1024, 2048]


def test_real_chunks_follow_an_eight_way_split_of_kimis_experts():
    gate, down = (jax.ShapeDtypeStruct((384, *shape), np.int32) for shape in ((2048, 896), (7168, 256)))
    assert zarr_arrays.chunk_shape(gate, by_columns=False) == [1, 2048 // 8, 896]
    assert zarr_arrays.chunk_shape(down, by_columns=True) == [1, 7168, 256 // 8]
