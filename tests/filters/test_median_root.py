import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from chunkseg.filters.median_root import compute_median_root


@given(st.tuples(*[st.integers(1, 14)] * 3), st.floats(0, 0.7), st.integers(0, 12), st.integers(0, 3))
def test_median_root_matches_repeated_scipy_median(shape, density, iteration_count, margin):
    mask = np.pad(np.random.default_rng(0).random(shape) < density, [(0, 0), (margin, 0), (margin, margin)])
    original_mask, expected = mask.copy(), mask
    for _ in range(iteration_count):
        expected = ndimage.median_filter(expected, 3, mode="nearest")
    assert np.array_equal(compute_median_root(mask, iteration_count), expected)
    assert np.array_equal(mask, original_mask)


def test_median_root_converges_except_for_oscillating_voxels():
    root = compute_median_root(np.random.default_rng(0).random((1, 50, 50)) < 0.5, 1000)
    assert root.any()
    filtered = ndimage.median_filter(root, 3, mode="nearest")
    assert (filtered != root).mean() < 0.01
    assert np.array_equal(root, ndimage.median_filter(filtered, 3, mode="nearest"))


def test_median_root_of_block_with_halo_equals_whole_array():
    mask = np.random.default_rng(0).random((30, 31, 47)) < 0.5
    box, core = np.s_[3:25, 5:27, 7:40], (slice(4, -4),) * 3
    assert np.array_equal(compute_median_root(mask[box], 4)[core], compute_median_root(mask, 4)[box][core])
