"""Scoring and local optimisation of a matrix at one pyramid level."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from chunkseg.geometry import Image
from chunkseg.jit import compile_kernel
from chunkseg.registration.image_pair import ImagePair, IntensitySamples, SampleCells
from chunkseg.registration.interpolation import interpolate_array_with_gradient, interpolate_with_gradient
from chunkseg.registration.metrics import BASELINE_SIMILARITY, SimilarityMetric
from chunkseg.registration.optimiser import minimise_lbfgs
from chunkseg.registration.parameterisation import TransformModel, TransformParameterisation, get_free_axes
from chunkseg.registration.pyramid import get_finest_spacing, normalise_local_contrast

SAMPLE_COUNTS = (2_000, 6_000, 40_000)  # from coarse to fine
SEPARATION_POINT_COUNT = 16
CURVATURE_POINT_COUNT = 1500

STRAIN_PRIOR: dict[SimilarityMetric, float] = {"nmi": 0.15, "correlation": 1.0}
"""Cost of a squared scale change or shear, in units of similarity. It determines what the images do not."""

MIN_EXTENT_MM = 20
"""Added to the spread of the points along each axis, so that coplanar points give invertible forms."""


@dataclass(frozen=True)
class ResolutionLevel:
    """The fixed samples and the moving image at one pyramid level."""

    samples: IntensitySamples
    moving: Image
    metric: SimilarityMetric

    @classmethod
    def from_pair(cls, pair: ImagePair, level: int, cells: SampleCells, metric: SimilarityMetric) -> Self:
        """Sample `pair` in `cells`, at the pyramid `level` from 0 (coarse) to 2 (fine)."""
        images = [pyramid.levels[level] for pyramid in (*pair.fixed, pair.moving)]
        if level == 0:  # raw intensities show little but the head's outline here, and defacing changes that
            images = [normalise_local_contrast(image) for image in images]
        *fixed_images, moving = images
        return cls(IntensitySamples.from_cells(fixed_images, cells, SAMPLE_COUNTS[level]), moving, metric)

    def compute_objective(self, matrix: np.ndarray) -> float:
        """Score `matrix` for comparison with distant poses. A small overlap lowers the score."""
        moving_values = interpolate_with_gradient(self.moving, self.samples.points, matrix)[0]
        similarity, _, valid_count = self.samples.compute_similarity(moving_values, self.metric)
        return (similarity - BASELINE_SIMILARITY[self.metric]) * valid_count**0.5

    def select_best_poses(
        self, matrices: Iterable[np.ndarray], pose_count: int, min_separation_mm: float
    ) -> list[np.ndarray]:
        """Return the best `pose_count` of `matrices` whose RMS distances exceed `min_separation_mm`."""
        stride = len(self.samples.values) // SEPARATION_POINT_COUNT + 1
        points = self.samples.points[:, ::stride]

        def are_distinct(first: np.ndarray, second: np.ndarray) -> bool:
            difference = first - second
            displacements = difference[:3, :3] @ points + difference[:3, 3:]
            return (displacements**2).sum() > min_separation_mm**2 * points.shape[1]

        selected_poses: list[np.ndarray] = []
        for matrix in sorted(matrices, key=self.compute_objective, reverse=True):
            if all(are_distinct(matrix, pose) for pose in selected_poses):
                selected_poses.append(matrix)
            if len(selected_poses) == pose_count:
                break
        return selected_poses

    def refine_matrix(
        self, matrix: np.ndarray, model: TransformModel, tolerance_voxels: float = 0.02
    ) -> np.ndarray:
        """Optimise `matrix` locally within `model`, until steps are shorter than `tolerance_voxels`."""
        if not len(self.samples.values):
            return matrix
        centre = self.samples.points.mean(axis=1)
        points = self.samples.points - centre[:, None]
        parameterisation = TransformParameterisation.from_matrix(
            matrix, centre.astype(float), get_free_axes(self.moving.grid), model
        )
        world_to_index = np.linalg.inv(self.moving.grid.affine)
        initial_strain = parameterisation.compute_initial_strain()
        strain_slice = slice(parameterisation.parameter_count - len(initial_strain), None)
        prior_weights = STRAIN_PRIOR[self.metric] * (parameterisation.strain_generators**2).sum(axis=(1, 2))

        def compute_gradient(parameters: np.ndarray) -> np.ndarray:
            centred_matrix, matrix_derivatives = parameterisation.compute_matrix_and_derivatives(parameters)
            points_to_index = world_to_index @ centred_matrix
            interpolated = interpolate_array_with_gradient(self.moving.array, points_to_index, points)
            similarity, derivatives, valid_count = self.samples.compute_similarity(
                interpolated[0], self.metric
            )
            index_gradient = _accumulate_matrix_gradient(interpolated, derivatives, points)
            matrix_gradient = world_to_index[:3, :3].T @ index_gradient / max(valid_count, 1)
            gradient = -matrix_derivatives.reshape(-1, 12) @ matrix_gradient.ravel()
            # As in Bayesian regression, the prior's weight is proportional to the unexplained variance.
            residual_variance = 1 - similarity**2 if self.metric == "correlation" else 1
            strain = initial_strain + parameters[strain_slice]
            gradient[strain_slice] += 2 * residual_variance * prior_weights * strain
            return gradient

        stride = points.shape[1] // CURVATURE_POINT_COUNT + 1
        displacement_form, curvature = self._compute_step_forms(parameterisation, points[:, ::stride])
        voxel_mm = get_finest_spacing(self.moving.grid)
        parameters = minimise_lbfgs(
            compute_gradient,
            np.zeros(parameterisation.parameter_count),
            np.linalg.inv(curvature).dot,
            lambda step: float(step @ displacement_form @ step) ** 0.5,
            max_step_mm=voxel_mm,
            min_step_mm=tolerance_voxels * voxel_mm,
            max_evaluations=30,
        )
        return parameterisation.compute_matrix(parameters)

    def _compute_step_forms(
        self, parameterisation: TransformParameterisation, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return two quadratic forms of a parameter step at the centred `points`.

        The first is their mean squared displacement. The second is the damped Gauss-Newton curvature: the
        squared change of their intensities, over the squared image gradient.
        """
        initial_parameters = np.zeros(parameterisation.parameter_count)
        centred_matrix, matrix_derivatives = parameterisation.compute_matrix_and_derivatives(
            initial_parameters
        )
        flat_derivatives = matrix_derivatives.reshape(-1, 12)
        index_gradients = interpolate_with_gradient(self.moving, points, centred_matrix)[1:]
        world_gradients = np.linalg.inv(self.moving.grid.affine)[:3, :3].T @ index_gradients

        homogeneous_points = np.vstack([points, np.ones(points.shape[1])])
        second_moments = homogeneous_points @ homogeneous_points.T / points.shape[1]
        second_moments += MIN_EXTENT_MM**2 * np.diag([1, 1, 1, 0])
        displacement_form = (matrix_derivatives @ second_moments).reshape(-1, 12) @ flat_derivatives.T

        jacobian = flat_derivatives @ (world_gradients[:, None] * homogeneous_points).reshape(12, -1)
        curvature = jacobian @ jacobian.T / ((world_gradients**2).sum() + 1e-12)
        return displacement_form, curvature + 0.02 * displacement_form


@compile_kernel(fastmath={"contract", "reassoc"})
def _accumulate_matrix_gradient(
    interpolated: np.ndarray, derivatives: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Apply the chain rule to get the similarity's gradient (3, 4) in the matrix from `points` to indices."""
    gradient = np.empty((3, 4))
    for axis in range(3):
        sum_x = sum_y = sum_z = total = np.float32(0)
        for i in range(len(derivatives)):
            index_derivative = derivatives[i] * interpolated[axis + 1, i]
            sum_x += index_derivative * points[0, i]
            sum_y += index_derivative * points[1, i]
            sum_z += index_derivative * points[2, i]
            total += index_derivative
        gradient[axis, 0], gradient[axis, 1], gradient[axis, 2], gradient[axis, 3] = (
            sum_x,
            sum_y,
            sum_z,
            total,
        )
    return gradient
