import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from chunkseg.filters.separable import compute_spline_coefficients
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.resample import bin_image, resample_to_array

seeds = st.integers(0, 2**16)


def draw_rigid_matrix(rng, max_degrees=20.0):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(rng.uniform(-max_degrees, max_degrees, 3), degrees=True).as_matrix()
    matrix[:3, 3] = rng.uniform(-3, 3, 3)
    return matrix


def draw_deformable_transform(rng):
    grid = Grid.from_spacing((8, 8, 8), 4.0, -4.0)
    field = ndimage.gaussian_filter(rng.normal(0, 8, (3, 8, 8, 8)), (0, 1.5, 1.5, 1.5))
    return Transform(draw_rigid_matrix(rng), Image(field.astype(np.float32), grid))


def draw_image(rng, shape=(18, 20, 22)):
    return Image(rng.random(shape, np.float32), Grid.from_spacing(shape, (1.2, 1.0, 0.9)))


@pytest.mark.parametrize("order", [0, 1, 3])
def test_resample_matches_scipy(order):
    rng = np.random.default_rng(0)
    image, transform = draw_image(rng), draw_deformable_transform(rng)
    grid = Grid.from_spacing((6, 7, 8), 1.5, 5.0)
    indices = image.grid.world_to_index(transform(grid.compute_voxel_centres().reshape(-1, 3)))
    is_interior = ((indices > 3) & (indices < np.array(image.grid.shape) - 4)).all(axis=1)
    expected = ndimage.map_coordinates(image.array, indices.T, order=order, mode="nearest")
    source = image.with_array(compute_spline_coefficients(image.array)) if order == 3 else image
    actual = resample_to_array(source, grid, transform, order=order).ravel()
    assert is_interior.sum() > 100
    np.testing.assert_allclose(actual[is_interior], expected[is_interior], atol=2e-3)


@given(seeds, st.sampled_from([0, 1, 3]))
def test_resample_of_box_equals_whole_grid(seed, order):
    rng = np.random.default_rng(seed)
    image, transform = draw_image(rng), draw_deformable_transform(rng)
    grid = Grid.from_spacing((20, 20, 20), 1.3, -3.0)
    box = tuple(slice(start, start + 5) for start in rng.integers(0, 15, 3))
    expected = resample_to_array(image, grid, transform, order=order)[box]
    assert np.array_equal(resample_to_array(image, grid, transform, order=order, box=box), expected)


@given(seeds)
def test_inverse_undoes_composed_transform(seed):
    rng = np.random.default_rng(seed)
    transform = Transform(draw_rigid_matrix(rng)).append_transform(draw_deformable_transform(rng))
    transform = transform.append_transform(Transform(draw_rigid_matrix(rng)))
    points = rng.uniform(5, 15, (50, 3))
    assert np.abs(transform.inverse()(transform(points)) - points).max() < 0.4  # a tenth of the node spacing


@given(seeds)
def test_to_canonical_preserves_voxel_positions(seed):
    rng = np.random.default_rng(seed)
    image = draw_image(rng, (4, 5, 6))
    rotated = Image(image.array, Grid(image.grid.shape, draw_rigid_matrix(rng, 180) @ image.grid.affine))
    canonical_grid = rotated.grid.to_canonical()
    canonical = Image(resample_to_array(rotated, canonical_grid), canonical_grid)
    np.testing.assert_allclose(resample_to_array(canonical, rotated.grid), image.array, atol=1e-5)
    assert (np.diag(canonical_grid.direction[::-1]) > 0).all()


def test_resample_uses_fill_value_outside_source():
    image = Image(np.ones((2, 2, 2)), Grid.from_spacing((2, 2, 2)))
    row = resample_to_array(image, Grid.from_spacing((1, 1, 4)), fill_value=-1000)
    assert row.ravel().tolist() == [1, 1, -1000, -1000]


def test_bin_image_preserves_linear_ramp():
    grid = Grid.from_spacing((8, 8, 8), 0.7, (5, 6, 7))
    binned = bin_image(Image(grid.compute_voxel_centres().sum(axis=-1), grid), (1, 2, 4))
    np.testing.assert_allclose(binned.array, binned.grid.compute_voxel_centres().sum(axis=-1), rtol=1e-5)


def test_warp_sampled_at_knots_is_accurate_on_fine_grid():
    transform = draw_deformable_transform(np.random.default_rng(0))
    grid, source_grid = Grid.from_spacing((9, 9, 40), 0.4, 4.0), Grid.from_spacing((2, 2, 2), 100.0, -40.0)
    coordinates = Image(np.moveaxis(source_grid.compute_voxel_centres(), -1, 0), source_grid)
    actual = np.moveaxis(resample_to_array(coordinates, grid, transform), 0, -1)
    assert np.abs(actual - transform(grid.compute_voxel_centres())).max() < 0.1


@given(seeds)
def test_resample_between_parallel_grids_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    image = draw_image(rng)
    grid = Grid.from_spacing((5, 6, 30), rng.uniform(0.3, 2, 3), rng.uniform(-2, 5, 3))
    indices = image.grid.world_to_index(grid.index_to_world(np.argwhere(np.ones(grid.shape))))
    expected = ndimage.map_coordinates(image.array, indices.T, order=1, mode="nearest")
    np.testing.assert_allclose(resample_to_array(image, grid, fill_value=None).ravel(), expected, atol=1e-5)
