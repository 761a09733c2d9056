import numpy as np
import pytest

from chunkseg.anatomy.head_mask import compute_head_mask
from chunkseg.errors import SubjectError
from chunkseg.filters.bias import estimate_bias_field
from chunkseg.geometry.resample import bin_image, resample_to_array
from chunkseg.phantoms import create_phantom

VIEWS = {
    "volume": lambda image: image,
    "thick slices": lambda image: bin_image(image, (3, 1, 1)),
    "axial slice": lambda image: image.crop(np.s_[70:71, 0:128, 0:96]),
    "sagittal slice": lambda image: image.crop(np.s_[0:112, 0:128, 36:37]),
}


@pytest.fixture(scope="module")
def phantom():
    return create_phantom(0, bias=0)


def estimate_log_field(image, mask):
    return np.log(resample_to_array(estimate_bias_field(image, mask), image.grid, fill_value=None))


def simulate_log_field(grid):
    x, y, z = np.moveaxis(grid.compute_voxel_centres(), -1, 0)
    return 0.15 * (np.sin(x / 60) + np.cos(y / 55 + 1) + np.sin(z / 70))


@pytest.mark.parametrize("view", VIEWS)
def test_bias_field_recovers_simulated_field_in_brain(phantom, view):
    image, brain_mask = VIEWS[view](phantom.scans["t1"]), VIEWS[view](phantom.brain).array > 0.5
    expected = simulate_log_field(image.grid)
    actual = estimate_log_field(image.with_array(image.array * np.exp(expected)), brain_mask)
    assert (actual - expected)[brain_mask].std() < 0.3 * expected[brain_mask].std()
    assert abs(actual[brain_mask].mean()) < 0.005


def test_bias_field_recovers_simulated_field_from_head_mask(phantom):
    expected, brain_mask = simulate_log_field(phantom.brain.grid), phantom.brain.array
    image = phantom.brain.with_array(phantom.scans["t1"].array * np.exp(expected))
    actual = estimate_log_field(image, compute_head_mask(image))
    assert (actual - expected)[brain_mask].std() < 0.25 * expected[brain_mask].std()


@pytest.mark.parametrize("modality", ["t1", "t2", "flair"])
def test_bias_field_of_unbiased_scan_is_flat_inside_and_outside_mask(phantom, modality):
    log_field = estimate_log_field(phantom.scans[modality], phantom.brain.array)
    assert log_field[phantom.brain.array].std() < 0.025
    assert np.abs(log_field).max() < 0.1


def test_bias_field_preserves_contrast_of_large_diffuse_tumour(phantom):
    image, brain_mask = phantom.scans["flair"], phantom.brain.array
    distances_mm = np.linalg.norm(image.grid.compute_voxel_centres() - (-25, 0, 25), axis=-1)
    log_contrast = 0.5 * np.clip((45 - distances_mm) / 15, 0, 1)
    tumour_image = image.with_array(image.array * np.exp(log_contrast))
    change = estimate_log_field(tumour_image, brain_mask) - estimate_log_field(image, brain_mask)
    tumour_mask, healthy_mask = brain_mask & (log_contrast > 0.25), brain_mask & (log_contrast == 0)
    assert change[tumour_mask].mean() - change[healthy_mask].mean() < 0.05


def test_bias_field_is_coarse_and_invariant_to_intensity_scale(phantom):
    image = phantom.scans["t1"]
    field = estimate_bias_field(image, phantom.brain.array)
    assert field.grid.spacing.min() >= 4
    rescaled_field = estimate_bias_field(image.with_array(image.array / 1000), phantom.brain.array)
    np.testing.assert_allclose(rescaled_field.array, field.array, rtol=1e-3)


def test_bias_field_rejects_scan_without_positive_voxels(phantom):
    with pytest.raises(SubjectError, match="no positive voxel"):
        estimate_bias_field(phantom.brain.with_array(-phantom.scans["t1"].array), phantom.brain.array)
