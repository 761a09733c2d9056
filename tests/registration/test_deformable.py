import numpy as np
import pytest

from chunkseg.errors import UsageError
from chunkseg.geometry import IDENTITY, Grid, Image, Transform
from chunkseg.geometry.resample import resample_to_image
from chunkseg.registration import compute_similarity, register_deformable

INITIAL_TRANSFORM = Transform(np.array([[1.05, 0.1, 0, 2], [-0.1, 1, 0, -3], [0, 0, 1, 0], [0, 0, 0, 1]]))


def sample_foreground_points(image):
    return image.grid.index_to_world(np.argwhere(image.array > 0.3)[::5])


def create_sinusoidal_transform(grid, amplitudes_mm=(3, 3, 3)):
    x, y, z = np.moveaxis(grid.compute_voxel_centres(), -1, 0)
    sinusoids = np.stack([np.sin(y / 22), np.sin((x + z) / 26), np.cos(x / 24)])
    return Transform(
        INITIAL_TRANSFORM.matrix, Image(sinusoids * np.reshape(amplitudes_mm, (3, 1, 1, 1)), grid)
    )


def compute_relative_error(actual, expected, points):
    """Return the mean error of `actual` at `points`, as a fraction of that of `INITIAL_TRANSFORM`."""
    error_mm, initial_error_mm = (
        np.linalg.norm(transform(points) - expected(points), axis=1).mean()
        for transform in (actual, INITIAL_TRANSFORM)
    )
    return error_mm / initial_error_mm


def compute_warp_jacobians(transform, points):
    columns = [transform(points + step) - transform(points - step) for step in np.eye(3) * 0.05]
    return np.linalg.det(np.stack(columns, axis=-1) / 0.1) / np.linalg.det(transform.matrix)


def test_known_warp_is_recovered_under_bias_field_and_is_invertible_and_reproducible(phantom_image):
    expected = create_sinusoidal_transform(phantom_image.grid)
    fixed = resample_to_image(phantom_image, phantom_image.grid, expected)
    points = sample_foreground_points(fixed)
    fixed = fixed.with_array(fixed.array * np.linspace(70, 130, 72))
    result = register_deformable(fixed, phantom_image, INITIAL_TRANSFORM, stiffness=0.3)
    assert compute_relative_error(result.transform, expected, points) < 0.25
    assert result.similarity == compute_similarity(fixed, phantom_image, result.transform)
    assert result.similarity > compute_similarity(fixed, phantom_image, INITIAL_TRANSFORM)
    assert np.abs(result.transform.inverse()(result.transform(points)) - points).max() < 0.4
    repeated_result = register_deformable(fixed, phantom_image, INITIAL_TRANSFORM, stiffness=0.3)
    np.testing.assert_array_equal(repeated_result.transform.warp.array, result.transform.warp.array)


def test_three_slices_register_to_volume(phantom_image):
    expected = create_sinusoidal_transform(phantom_image.grid)
    fixed = resample_to_image(phantom_image, phantom_image.grid, expected)
    full_box = fixed.grid.full_box
    slices = [fixed.crop((*full_box[:axis], slice(36, 37), *full_box[axis + 1 :])) for axis in range(3)]
    points = np.concatenate([sample_foreground_points(image) for image in slices])
    actual = register_deformable(slices, phantom_image, INITIAL_TRANSFORM).transform
    assert compute_relative_error(actual, expected, points) < 0.6


def test_slice_is_warped_within_plane_of_moving_slice(phantom_image):
    axial_slice = phantom_image.crop((slice(36, 37), *phantom_image.grid.full_box[1:]))
    expected = create_sinusoidal_transform(axial_slice.grid, (3, 3, 0))
    fixed = resample_to_image(axial_slice, axial_slice.grid, expected)
    offset_mm = np.array([0, 0, 40])
    moving_grid = Grid.from_spacing(axial_slice.grid.shape, 2.0, axial_slice.grid.origin + offset_mm)
    actual = register_deformable(fixed, Image(axial_slice.array, moving_grid), INITIAL_TRANSFORM).transform
    points = sample_foreground_points(fixed)
    assert compute_relative_error(lambda points: actual(points) - offset_mm, expected, points) < 0.4
    np.testing.assert_allclose(actual(points)[:, 2], moving_grid.origin[2], atol=1e-4)


def test_high_stiffness_preserves_lesion_volume_and_low_stiffness_compresses_it(phantom_image):
    distances_mm = np.linalg.norm(phantom_image.grid.compute_voxel_centres() - (15, 10, 5), axis=-1)
    fixed, moving = (
        phantom_image.with_array(np.where(distances_mm < radius_mm, 0.1, phantom_image.array))
        for radius_mm in (18, 14)
    )
    lesion_points = phantom_image.grid.index_to_world(np.argwhere(distances_mm < 18))
    stiff_transform = register_deformable(fixed, moving, IDENTITY, stiffness=20).transform
    flexible_transform = register_deformable(fixed, moving, IDENTITY, stiffness=0.2).transform
    assert compute_warp_jacobians(stiff_transform, lesion_points).mean() == pytest.approx(1, abs=0.04)
    assert compute_warp_jacobians(flexible_transform, lesion_points).mean() < 0.85


def test_warp_between_dissimilar_images_does_not_fold_at_minimal_stiffness(phantom_image):
    flipped = phantom_image.with_array(phantom_image.array[::-1, ::-1])
    transform = register_deformable(flipped, phantom_image, INITIAL_TRANSFORM, stiffness=1e-4).transform
    points = phantom_image.grid.compute_voxel_centres().reshape(-1, 3)[::3]
    assert 0 < compute_warp_jacobians(transform, points).min() < 0.5


def test_initial_transform_without_overlap_is_returned_without_warp(phantom_image):
    matrix = np.eye(4)
    matrix[2, 3] = 800
    result = register_deformable(phantom_image, phantom_image, Transform(matrix))
    assert result.overlap == 0
    assert result.transform.warp is None


@pytest.mark.parametrize("options", [{"stiffness": 0}, {"stiffness": np.nan}, {"finest_mm": -1}])
def test_register_deformable_rejects_invalid_options(phantom_image, options):
    with pytest.raises(UsageError, match="positive"):
        register_deformable(phantom_image, phantom_image, IDENTITY, **options)
