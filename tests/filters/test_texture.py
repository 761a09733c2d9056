import numpy as np
import pytest
from scipy import ndimage

from chunkseg.filters.texture import (
    MR8_HALO_MM,
    MR8_NAMES,
    SIGMAS_MM,
    compute_mr8_responses,
    create_isotropic_filters,
    create_oriented_filters,
)


@pytest.mark.parametrize(("shape", "spacing"), [((2, 21, 30), (5, 2.0, 3.0)), ((9, 1, 25), (2.0, 2.0, 2.0))])
def test_mr8_responses_match_scipy_correlation(shape, spacing):
    array = np.random.default_rng(0).random(shape, np.float32)

    def correlate_filters(filters):
        return [ndimage.correlate(array, taps[None], mode="nearest") for taps in filters]

    angles = np.arange(6) * np.pi / 6
    oriented_responses = [
        [correlate_filters(create_oriented_filters(sigma_mm, angle, *spacing[1:])) for angle in angles]
        for sigma_mm in SIGMAS_MM
    ]
    edges, bars = np.abs(oriented_responses).max(axis=1).swapaxes(0, 1)
    expected = [*edges, *bars, *correlate_filters(create_isotropic_filters(*spacing[1:]))]
    np.testing.assert_allclose(compute_mr8_responses(array, spacing), expected, atol=1e-5)


def test_mr8_edge_response_is_rotation_invariant_and_bar_response_is_zero():
    y, x = np.mgrid[-40:41, -40:41]
    edges = [np.tanh(x * np.cos(angle) + y * np.sin(angle)) for angle in np.radians([0, 30, 90, 120])]
    responses = compute_mr8_responses(np.array(edges), 1.0)[:, :, 40, 40]
    np.testing.assert_allclose(responses[MR8_NAMES.index("edge 4 mm")], 0.98, atol=0.02)
    assert responses[MR8_NAMES.index("bar 4 mm")].max() < 1e-4


def test_mr8_responses_to_constant_are_zero_except_gaussian():
    responses = compute_mr8_responses(np.full((1, 4, 4), 5.0), 2.0)[:, 0, 2, 2]
    np.testing.assert_allclose(responses, [0, 0, 0, 0, 0, 0, 5, 0], atol=1e-4)


def test_mr8_responses_of_block_with_halo_equal_whole_array():
    array = np.random.default_rng(0).random((5, 60, 71), np.float32)
    halo = int(MR8_HALO_MM / 2)
    box, core = np.s_[..., 1:4, 5:52, 7:60], np.s_[..., halo:-halo, halo:-halo]
    expected = compute_mr8_responses(array, 2.0)[box][core]
    assert np.array_equal(compute_mr8_responses(array[box], 2.0)[core], expected)
