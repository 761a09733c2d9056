import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from chunkseg.filters.patches import compute_nearest_patch_distance


@given(st.tuples(*[st.integers(1, 9)] * 3), st.integers(0, 3), st.integers(0, 2))
def test_patch_distance_is_minimum_rms_over_normals_and_shifts(shape, patch_radius, search_radius):
    subject, *normals = np.random.default_rng(0).random((3, 2, *shape), np.float32)
    halo = patch_radius + search_radius
    padded_subject, *padded_normals = np.pad([subject, *normals], [(0, 0)] * 3 + [(halo, halo)] * 2, "edge")
    mean_squares = []
    for normal in padded_normals:
        for shift in itertools.product(range(-search_radius, search_radius + 1), repeat=2):
            squared_errors = ((padded_subject - np.roll(normal, shift, (2, 3))) ** 2).mean(axis=0)
            mean_squares.append(ndimage.uniform_filter(squared_errors, 2 * patch_radius + 1, axes=(1, 2)))
    expected = np.sqrt(np.min(mean_squares, axis=0))[:, halo : halo + shape[1], halo : halo + shape[2]]
    actual = compute_nearest_patch_distance(subject, np.array(normals), patch_radius, search_radius)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_patch_distance_to_shifted_normal_is_zero_except_at_lesion():
    normal = np.random.default_rng(0).random((1, 2, 30, 30))
    subject = np.roll(normal, 1, axis=3)
    subject[..., 10:15, 10:15] += 3
    distances = compute_nearest_patch_distance(subject, normal[None], 1, 1)
    assert distances[:, 11:14, 11:14].min() > 2
    assert distances[:, 17:27, 3:27].max() == 0


def test_patch_distance_ignores_patches_with_nan():
    subject = np.ones((1, 1, 9, 9))
    normals = np.array([subject, subject + 2])
    normals[0, ..., 4, 4] = np.nan
    central_row = compute_nearest_patch_distance(subject, normals, 1, 0)[0, 4]
    assert central_row.tolist() == [0, 0, 0, 2, 2, 2, 0, 0, 0]
    assert np.isnan(compute_nearest_patch_distance(subject, normals[:1], 1, 0)).sum() == 9


def test_patch_distance_rejects_normals_of_different_shape():
    with pytest.raises(ValueError, match="must have the subject's shape"):
        compute_nearest_patch_distance(np.ones((2, 3, 4, 5)), np.ones((6, 1, 3, 4, 5)), 1, 1)


def test_patch_distance_of_block_with_halo_equals_whole_array():
    scans = np.random.default_rng(0).random((4, 2, 5, 30, 41), np.float32)
    box, core = np.s_[..., 1:4, 5:22, 7:36], np.s_[..., 3:-3, 3:-3]
    expected = compute_nearest_patch_distance(scans[0], scans[1:], 2, 1)[box][core]
    assert np.array_equal(compute_nearest_patch_distance(scans[0][box], scans[1:][box], 2, 1)[core], expected)
