import itertools

import numpy as np
import pytest

from chunkseg.filters.denoise import (
    CENTRE_WEIGHT,
    SUSAN_HALO_VOXELS,
    apply_susan_filter,
    estimate_noise_level,
)
from chunkseg.phantoms import create_phantom


@pytest.fixture(scope="module")
def phantom():
    return create_phantom(0, noise=0, bias=0)


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def test_simulated_noise_is_estimated_and_reduced(phantom):
    clean, brain_mask = phantom.scans["t1"], phantom.brain.array
    sigma = 0.06 * np.median(clean.array[brain_mask])
    noisy = clean.with_array(clean.array + np.random.default_rng(0).normal(0, sigma, brain_mask.shape))
    noise_level = estimate_noise_level(noisy)
    assert noise_level == pytest.approx(sigma, rel=0.3)
    errors = apply_susan_filter(noisy.array, 2.0, 3 * noise_level) - clean.array
    assert compute_rms(errors[brain_mask]) < 0.75 * sigma


def test_susan_filter_preserves_noiseless_scan(phantom):
    clean, brain_mask = phantom.scans["t1"], phantom.brain.array
    change = apply_susan_filter(clean.array, 2.0, 3 * estimate_noise_level(clean)) - clean.array
    assert compute_rms(change[brain_mask]) < 0.02 * np.median(clean.array[brain_mask])


def test_susan_filter_matches_definition():
    array = np.random.default_rng(0).uniform(10, 12, (6, 7, 8)).astype(np.float32)
    padded, value_sums, weight_sums = np.pad(array, 1, "edge"), CENTRE_WEIGHT * array, CENTRE_WEIGHT
    for z, y, x in set(itertools.product(range(3), repeat=3)) - {(1, 1, 1)}:
        neighbours = padded[z : z + 6, y : y + 7, x : x + 8]
        squared_distance = (z - 1) ** 2 + (y - 1) ** 2 + (x - 1) ** 2
        weights = np.exp(-squared_distance / 2 - (neighbours - array) ** 2)
        value_sums, weight_sums = value_sums + weights * neighbours, weight_sums + weights
    # The tolerance allows for the kernel's approximation of exp.
    np.testing.assert_allclose(apply_susan_filter(array, 1.0, 1.0), value_sums / weight_sums, atol=0.05)


def test_susan_filter_removes_impulse_and_preserves_edge_and_zero_background():
    clean = np.zeros((8, 8, 12), np.float32)
    clean[..., 3:], clean[..., 8:] = 2, 100
    noisy = clean.copy()
    noisy[4, 4, 5] = 500
    np.testing.assert_allclose(apply_susan_filter(noisy, 1.0, 5.0), clean, rtol=1e-5)


def test_susan_filter_processes_thick_slices_independently():
    array = np.random.default_rng(0).uniform(1, 2, (3, 9, 9))
    expected = apply_susan_filter(array[1:2], (0.1, 0.9, 0.9), 0.5)
    assert np.array_equal(apply_susan_filter(array, (5.5, 0.9, 0.9), 0.5)[1:2], expected)


def test_susan_filter_of_block_with_halo_equals_whole_array():
    array = np.random.default_rng(0).normal(size=(20, 31, 47)).clip(0)
    box, core = np.s_[3:15, 5:22, 7:40], (slice(SUSAN_HALO_VOXELS, -SUSAN_HALO_VOXELS),) * 3
    expected = apply_susan_filter(array, 1.0, 0.1)[box][core]
    assert np.array_equal(apply_susan_filter(array[box], 1.0, 0.1)[core], expected)
