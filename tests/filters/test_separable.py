import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from chunkseg.filters.separable import apply_gaussian_filter, compute_gaussian_radius


@given(st.tuples(*[st.integers(1, 30)] * 3), st.floats(0.3, 5))
def test_gaussian_filter_matches_scipy(shape, sigma):
    array = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.gaussian_filter(array, sigma, mode="nearest", radius=compute_gaussian_radius(sigma))
    np.testing.assert_allclose(apply_gaussian_filter(array, sigma), expected, atol=1e-5)


def test_gaussian_filter_of_block_with_halo_equals_whole_array():
    array = np.random.default_rng(0).random((40, 41, 77), np.float32)
    halo = compute_gaussian_radius(2.0)
    box, core = np.s_[3:30, 5:33, 7:50], (slice(halo, -halo),) * 3
    expected = apply_gaussian_filter(array, 2.0)[box][core]
    assert np.array_equal(apply_gaussian_filter(array[box], 2.0)[core], expected)
