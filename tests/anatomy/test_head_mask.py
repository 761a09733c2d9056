import numpy as np
import pytest
from scipy import ndimage

from chunkseg.anatomy.head_mask import (
    compute_head_mask,
    compute_patient_mask,
    compute_signed_depth,
    is_skull_stripped,
)
from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid, Image
from chunkseg.phantoms import create_phantom

GRID = Grid.from_spacing((88, 100, 100), 2.0, (-99, -99, -87))
POINTS = GRID.compute_voxel_centres()
RADII_MM = np.linalg.norm(POINTS, axis=-1)
SCALP_RADIUS_MM = 82  # 5 mm from the top of the image


def create_spherical_head(noise=0.03, bias=0.0):
    """Return concentric brain, skull (as dark as air) and scalp, with Rician noise."""
    tissue_mask = (RADII_MM < 67) | ((RADII_MM > 76) & (RADII_MM < SCALP_RADIUS_MM))
    signal = tissue_mask * np.exp(bias * POINTS[..., 0] / SCALP_RADIUS_MM)
    real, imaginary = np.random.default_rng(0).normal(0, noise, (2, *GRID.shape))
    return Image(np.hypot(signal + real, imaginary).astype(np.float32), GRID)


def assert_matches_sphere(mask, box=GRID.full_box):
    assert mask[RADII_MM[box] < SCALP_RADIUS_MM - 3].all()
    assert not mask[RADII_MM[box] > SCALP_RADIUS_MM + 3].any()


@pytest.fixture(scope="module")
def phantom():
    return create_phantom(0)


@pytest.mark.parametrize(("noise", "bias"), [(0, 0), (0.08, 0), (0.03, 0.6)])
def test_head_mask_is_robust_to_noise_and_bias(noise, bias):
    assert_matches_sphere(compute_head_mask(create_spherical_head(noise, bias)))


@pytest.mark.parametrize(
    "bounds_by_axis", [{0: (30, 88)}, {0: (30, 55)}, {0: (44, 45)}, {1: (50, 51), 0: (30, 88)}, {2: (50, 51)}]
)
def test_head_mask_includes_skull_of_truncated_head_or_slice(bounds_by_axis):
    box = tuple(slice(*bounds_by_axis.get(axis, (0, length))) for axis, length in enumerate(GRID.shape))
    assert_matches_sphere(compute_head_mask(create_spherical_head().crop(box)), box)


def test_head_mask_excludes_frame_markers():
    image = create_spherical_head()
    image.array[10:80, 49:51, 95:97] = 2
    assert_matches_sphere(compute_head_mask(image))


def test_head_mask_includes_skull_of_defaced_head():
    image = create_spherical_head()
    face_mask = (POINTS[..., 1] < -40) & (POINTS[..., 2] < -10)
    image.array[face_mask] = 0
    expected_mask = (RADII_MM < SCALP_RADIUS_MM - 3) & ~ndimage.binary_dilation(face_mask, iterations=3)
    assert compute_head_mask(image)[expected_mask].all()


def test_head_mask_rejects_blank_and_tiny_scans():
    with pytest.raises(SubjectError, match="blank"):
        compute_head_mask(Image(np.zeros(GRID.shape, np.float32), GRID))
    small_cube = np.pad(np.ones((4, 4, 4), np.float32), 5)
    with pytest.raises(SubjectError, match="voxel size"):
        compute_head_mask(Image(small_cube, Grid.from_spacing(small_cube.shape, 2.0)))


@pytest.mark.parametrize("box", [GRID.full_box, np.s_[44:88, 0:100, 0:100], np.s_[0:88, 50:51, 0:100]])
def test_signed_depth_has_subvoxel_accuracy_and_ignores_image_edge(box):
    actual = compute_signed_depth(Image(RADII_MM < SCALP_RADIUS_MM, GRID).crop(box))
    expected = SCALP_RADIUS_MM - RADII_MM[box]
    errors_mm = (actual - expected)[np.abs(expected) < 30]
    assert np.sqrt(np.mean(errors_mm**2)) < 0.45
    assert np.abs(errors_mm).max() < 1.5


@pytest.mark.parametrize("modality", ["t1", "t2", "flair"])
def test_is_skull_stripped_distinguishes_brain_from_head_with_zeroed_background(phantom, modality):
    scan = phantom.scans[modality]
    masks = phantom.brain.array, 1, compute_head_mask(scan)
    images = [scan.with_array(scan.array * mask) for mask in masks]
    assert [is_skull_stripped(image, compute_head_mask(image)) for image in images] == [True, False, False]


def test_patient_mask_includes_patient_and_excludes_equipment():
    hu = np.where(RADII_MM < 60, 30, -1000)
    hu[(RADII_MM > 48) & (RADII_MM < 55)] = 1200
    hu[np.linalg.norm(POINTS - (0, -30, 0), axis=-1) < 10] = -1000  # a sinus
    hu[(RADII_MM >= 60) & (RADII_MM < 64) & (POINTS[..., 1] > 30)] = 400  # a head rest that touches the scalp
    hu[:, 90:97] = 500  # the couch
    hu[43:45, 49:51, 78:] = hu[:, 45:55, 93:] = 3000  # a frame's pin and post
    mask = compute_patient_mask(Image(hu, GRID))
    assert mask[RADII_MM < 59].all()
    assert not mask[RADII_MM > 70].any()


def test_head_and_patient_masks_include_phantom_skull(phantom):
    assert compute_head_mask(phantom.scans["t1"])[phantom.skull.array].mean() > 0.995
    assert compute_patient_mask(phantom.scans["ct"])[phantom.scans["ct"].array > 300].mean() > 0.99
