import numpy as np
import pytest
from scipy import fft, ndimage, optimize, stats

from chunkseg.geometry import Grid
from chunkseg.registration.dct_basis import DctBasis
from chunkseg.registration.displacement_field import (
    add_jacobian_penalty_gradient,
    compute_min_jacobian,
    displace_points,
    locate_cells,
    scatter_to_nodes,
)
from chunkseg.registration.interpolation import interpolate_array_with_gradient
from chunkseg.registration.metrics import compute_correlation, compute_normalised_mutual_information
from chunkseg.registration.optimiser import minimise_lbfgs
from chunkseg.registration.parameterisation import TransformParameterisation

SHAPES = [(5, 6, 7), (1, 6, 7), (5, 1, 7), (5, 6, 1)]
BIN_COUNT = 12


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_points(rng, shape):
    return (rng.random((3, 200)) * (np.array(shape)[:, None] - 1)).astype(np.float32)


def estimate_derivative(function, argument, direction, step=1e-5):
    """Return the central difference of `function` at `argument` along `direction`."""
    return (function(argument + step * direction) - function(argument - step * direction)) / (2 * step)


@pytest.mark.parametrize("shape", SHAPES)
def test_interpolated_values_and_gradients_match_scipy(rng, shape):
    array, points = rng.random(shape, np.float32), draw_points(rng, shape)

    def interpolate_with_scipy(indices):
        return ndimage.map_coordinates(array.astype(float), indices, order=1, mode="nearest")

    gradients = [estimate_derivative(interpolate_with_scipy, points, axis[:, None]) for axis in np.eye(3)]
    expected = [interpolate_with_scipy(points), *gradients]
    np.testing.assert_allclose(interpolate_array_with_gradient(array, np.eye(4), points), expected, atol=1e-5)
    assert np.isnan(interpolate_array_with_gradient(array, np.eye(4), points - 8)[0]).all()


def compute_nmi(fixed, moving, derivatives):
    return compute_normalised_mutual_information(fixed, moving, BIN_COUNT, derivatives)


def compute_reference_nmi(fixed, moving):
    distances = np.abs(moving[:, None] * (BIN_COUNT - 1) - np.arange(-1, BIN_COUNT + 1))
    weights = np.where(distances < 0.5, 0.75 - distances**2, np.maximum(1.5 - distances, 0) ** 2 / 2)
    joint = np.eye(BIN_COUNT)[np.round(fixed * (BIN_COUNT - 1)).astype(int)].T @ weights
    return (stats.entropy(joint.sum(axis=0)) + stats.entropy(joint.sum(axis=1))) / stats.entropy(
        joint.ravel()
    )


def compute_reference_correlation(fixed, moving):
    return np.corrcoef(fixed, moving)[0, 1]


@pytest.mark.parametrize(
    ("metric", "reference_metric"),
    [(compute_nmi, compute_reference_nmi), (compute_correlation, compute_reference_correlation)],
)
def test_metric_and_derivatives_match_definition(rng, metric, reference_metric):
    fixed = rng.random(600, np.float32)
    moving = 0.7 * fixed**2 + 0.3 * rng.random(600, np.float32)
    moving[500:] = np.nan
    derivatives, direction = np.empty_like(moving), rng.normal(size=500)
    value, pair_count = metric(fixed, moving, derivatives)
    assert (value, pair_count) == (pytest.approx(reference_metric(fixed[:500], moving[:500]), abs=1e-6), 500)
    expected = estimate_derivative(
        lambda values: reference_metric(fixed[:500], values), moving[:500], direction
    )
    assert derivatives[:500] @ direction / pair_count == pytest.approx(expected, rel=1e-3)
    assert not derivatives[500:].any()


@pytest.mark.parametrize("shape", SHAPES)
def test_displace_points_matches_scipy_and_scatter_to_nodes_is_its_transpose(rng, shape):
    field, points = rng.random((3, *shape), np.float32), draw_points(rng, shape)
    displacements = displace_points(field, *locate_cells(shape, points), points) - points
    expected = [ndimage.map_coordinates(component, points, order=1) for component in field]
    np.testing.assert_allclose(displacements, expected, atol=1e-5)
    vectors, node_sums = rng.random((3, 200), np.float32), np.zeros_like(field)
    scatter_to_nodes(vectors, *locate_cells(shape, points), node_sums)
    assert (node_sums * field).sum() == pytest.approx((vectors * displacements).sum(), rel=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_jacobian_penalty_gradient_matches_finite_differences_and_detects_folds(rng, shape):
    def compute_determinants(field):
        cells = (slice(None), *(slice(max(length - 1, 1)) for length in shape))
        differences = np.array([(np.roll(field, -1, axis) - field)[cells] for axis in (1, 2, 3)])
        return np.linalg.det(differences.T + np.eye(3))

    def compute_penalty(field):
        determinants = compute_determinants(field)
        return 2 * ((determinants - 1) ** 2 / determinants).sum()

    field, direction = 0.3 * rng.random((3, *shape), np.float32), rng.normal(size=(3, *shape))
    gradient = np.zeros_like(field)
    assert add_jacobian_penalty_gradient(field, 2.0, gradient)
    expected = estimate_derivative(compute_penalty, field, direction)
    assert (gradient * direction).sum() == pytest.approx(expected, rel=1e-3)
    assert 0 < compute_min_jacobian(field) <= compute_determinants(field).min() + 1e-6
    assert not add_jacobian_penalty_gradient(10 * field, 2.0, gradient)
    assert compute_min_jacobian(10 * field) < 0


def test_dct_coefficients_match_low_frequencies_of_scipy_dct(rng):
    field = rng.random((3, 8, 10, 12), np.float32)
    basis = DctBasis.from_grid(Grid.from_spacing((8, 10, 12), 6.0), 24.0)
    coefficients = basis.project_field(field)
    expected = fft.dctn(field, axes=(1, 2, 3), norm="ortho")[:, :5, :6, :7].ravel()
    np.testing.assert_allclose(coefficients, expected, atol=1e-5)
    np.testing.assert_allclose(
        basis.project_field(basis.compute_field(coefficients)), coefficients, atol=1e-5
    )


def test_parameterisation_reproduces_initial_matrix_and_matches_finite_differences(rng):
    matrix, centre = np.eye(4), np.array([5.0, -20, 30])
    matrix[:3] += rng.normal(0, 0.1, (3, 4))
    parameterisation = TransformParameterisation.from_matrix(matrix, centre, np.eye(3), "affine")
    np.testing.assert_allclose(parameterisation.compute_matrix(np.zeros(12)), matrix, atol=1e-12)

    def compute_top_rows(parameters):
        return parameterisation.compute_matrix_and_derivatives(parameters)[0][:3]

    parameters = rng.normal(0, 0.2, 12)
    expected = [estimate_derivative(compute_top_rows, parameters, direction) for direction in np.eye(12)]
    _, derivatives = parameterisation.compute_matrix_and_derivatives(parameters)
    np.testing.assert_allclose(derivatives, expected, atol=1e-7)


def test_lbfgs_minimises_rosenbrock_function():
    limits = {"max_step_mm": 0.5, "min_step_mm": 1e-7, "max_evaluations": 200}
    minimum = minimise_lbfgs(optimize.rosen_der, np.array([-1.2, 1.0]), np.copy, np.linalg.norm, **limits)
    np.testing.assert_allclose(minimum, 1, atol=1e-4)
