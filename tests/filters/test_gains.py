import numpy as np
import pytest

from chunkseg.errors import SubjectError
from chunkseg.filters.gains import estimate_slice_gains, estimate_symmetric_gain
from chunkseg.geometry.resample import bin_image
from chunkseg.phantoms import create_phantom


@pytest.fixture(scope="module")
def phantom():
    return create_phantom(0, random_pose=False)


def compute_residual_log_gains(image, axis, gains):
    """Apply `gains`, correct them, and return what remains in the central half of the slices."""
    in_plane_axes = [other_axis for other_axis in range(3) if other_axis != axis]
    corrupted = image.with_array(image.array * np.expand_dims(gains, in_plane_axes))
    return np.log(gains * estimate_slice_gains(corrupted, axis))[len(gains) // 4 : -len(gains) // 4]


@pytest.mark.parametrize(("axis", "factors"), [(0, 1), (0, (3, 1, 1)), (1, 1), (2, 1)])
def test_slice_gains_correct_alternation_and_preserve_clean_scan(phantom, axis, factors):
    image = bin_image(phantom.scans["t1"], factors)
    slice_count = image.grid.shape[axis]
    assert np.abs(compute_residual_log_gains(image, axis, np.ones(slice_count))).max() < 0.025
    alternating_gains = 1 + 0.1 * (-1) ** np.arange(slice_count)
    assert np.abs(compute_residual_log_gains(image, axis, alternating_gains)).max() < 0.03


def test_slice_gains_correct_single_bright_slice(phantom):
    gains = np.ones(phantom.brain.grid.shape[0])
    gains[70] = 1.3
    assert np.abs(compute_residual_log_gains(phantom.scans["t2"], 0, gains)).max() < 0.06


def test_slice_gains_preserve_slow_trend(phantom):
    trend = np.linspace(-0.3, 0.3, phantom.brain.grid.shape[0])
    residuals = compute_residual_log_gains(phantom.scans["t1"], 0, np.exp(trend))
    np.testing.assert_allclose(residuals, trend[28:-28], atol=0.015)


def test_slice_gains_are_one_for_single_slice_and_blank_scan(phantom):
    scan = phantom.scans["t1"]
    assert estimate_slice_gains(scan.crop(np.s_[60:61, 0:128, 0:96]), 0).tolist() == [1]
    assert (estimate_slice_gains(scan.with_array(0 * scan.array), 0) == 1).all()


def test_symmetric_gain_is_robust_to_bright_unilateral_lesion():
    healthy = create_phantom(1, random_pose=False, tumour=False, bias=0)
    template, brain_mask = healthy.scans["flair"].array, healthy.brain.array
    assert estimate_symmetric_gain(template, template, brain_mask) == pytest.approx(1)
    subject = 3 * template
    subject[55:85, 40:90, 55:] *= 1.8
    least_squares_gain = (subject * template)[brain_mask].sum() / (subject * subject)[brain_mask].sum()
    assert least_squares_gain < 0.9 / 3
    assert estimate_symmetric_gain(subject, template, brain_mask) == pytest.approx(1 / 3, rel=0.01)


def test_symmetric_gain_rejects_scan_that_is_blank_in_mask(phantom):
    template = phantom.scans["t1"].array
    with pytest.raises(SubjectError, match="blank"):
        estimate_symmetric_gain(0 * template, template, phantom.brain.array)
