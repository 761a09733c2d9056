"""Deformable registration: a smooth, invertible warp that is estimated from coarse to fine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.errors import UsageError
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.grid import apply_matrix
from chunkseg.registration.dct_basis import DctBasis
from chunkseg.registration.displacement_field import (
    add_jacobian_penalty_gradient,
    compute_min_jacobian,
    displace_points,
    locate_cells,
    scatter_to_nodes,
)
from chunkseg.registration.image_pair import ImagePair, IntensitySamples, RegistrationResult, SampleCells
from chunkseg.registration.interpolation import interpolate_array_with_gradient
from chunkseg.registration.optimiser import minimise_lbfgs
from chunkseg.registration.pyramid import get_finest_spacing, normalise_local_contrast

NODE_SPACING_MM = 6.0

# For each pyramid level, from coarse to fine.
SAMPLE_COUNTS = (10_000, 25_000, 60_000)
MIN_WAVELENGTHS_MM = (48.0, 30.0, 20.0)

# Weights at stiffness 1, in units of correlation. Tuned on the transfer of CT bone between patients' T1
# slices.
BENDING_WEIGHT_MM2 = 80.0
JACOBIAN_WEIGHT = 0.3

DECAY_LENGTH_MM = 20.0
"""Where the images do not constrain it, a displacement decays over about this distance."""

SLICE_THICKNESS_MM = 25.0
"""The thickness that a slice represents in a 3D warp."""

SIMILARITY_CURVATURE = 0.004
"""Typical second derivative of the correlation, per squared voxel. It affects only the preconditioner."""

MIN_JACOBIAN = 0.1


def register_deformable(
    fixed: Image | Sequence[Image],
    moving: Image,
    initial_transform: Transform,
    *,
    stiffness: float = 1.0,
    finest_mm: float = 2.0,
) -> RegistrationResult:
    """Add a warp to a linear transform, by maximising the local correlation of images of similar contrast.

    Parameters
    ----------
    fixed : Image or sequence of Image
        One volume or slice, or several in the same space.
    moving : Image
        A volume or, if `fixed` is one slice, a slice.
    initial_transform : Transform
        Maps fixed points to moving points. Its matrix is kept, and its warp is ignored.
    stiffness : float, optional
        Weight of the regularisation. 1 follows the anatomy; 20 changes a tumour's volume by a few percent at
        most.
    finest_mm : float, optional
        Resolution of the finest pyramid level. From 4 mm upwards, the last level is omitted.

    Returns
    -------
    RegistrationResult
        Its similarity is the normalised mutual information. Its transform has no warp if the images do not
        overlap.

    Raises
    ------
    SubjectError
        If an image is blank or too small, or `initial_transform` is singular.
    UsageError
        If `stiffness` or `finest_mm` is not positive and finite.
    """
    if not (0 < stiffness < np.inf and 0 < finest_mm < np.inf):
        raise UsageError(
            f"stiffness and finest_mm must be positive and finite, got {stiffness} and {finest_mm}."
        )
    pair = ImagePair.from_images(fixed, moving, finest_mm)
    matrix = pair.constrain_matrix(initial_transform.matrix)
    cells = pair.select_cells(matrix)
    if not any(len(indices) for _, indices in cells):
        return pair.evaluate_transform(Transform(matrix), "nmi")

    node_grid = _create_node_grid(pair, cells)
    sampled_volume_mm3 = sum(len(indices) * _compute_voxel_volume(grid) for grid, indices in cells)
    problem = _WarpProblem(
        node_grid, matrix, stiffness, sampled_volume_mm3 / _compute_voxel_volume(node_grid)
    )
    field = np.zeros((3, *node_grid.shape), np.float32)
    for level in range(3 if finest_mm < 4 else 2):
        *fixed_images, moving_image = (
            normalise_local_contrast(pyramid.levels[level], sigma_voxels=1.2, min_deviation=0.08)
            for pyramid in (*pair.fixed, pair.moving)
        )
        basis = DctBasis.from_grid(node_grid, MIN_WAVELENGTHS_MM[level])
        samples = IntensitySamples.from_cells(fixed_images, cells, SAMPLE_COUNTS[level])
        field = problem.optimise_field(field, basis, samples, moving_image)
    while compute_min_jacobian(field) < MIN_JACOBIAN:  # the penalty covers only one corner of each cell
        field *= 0.9

    nodes_to_moving_mm = (matrix @ node_grid.affine)[:3, :3].astype(np.float32)
    displacements_mm = np.einsum("ij,jzyx->izyx", nodes_to_moving_mm, field)
    return pair.evaluate_transform(Transform(matrix, Image(displacements_mm, node_grid)), "nmi")


@dataclass(frozen=True)
class _WarpProblem:
    """The search for a field on `node_grid` that displaces fixed points before `matrix` is applied.

    `sampled_node_count` is the sampled volume in nodes. It scales the similarity to match the penalties,
    which are sums over nodes.
    """

    node_grid: Grid
    matrix: np.ndarray
    stiffness: float
    sampled_node_count: float

    def optimise_field(
        self, initial_field: np.ndarray, basis: DctBasis, samples: IntensitySamples, moving: Image
    ) -> np.ndarray:
        """Return the local minimum of the cost, within `basis`, that is nearest to `initial_field`."""
        world_to_node = np.linalg.inv(self.node_grid.affine).astype(np.float32)
        points = world_to_node[:3, :3] @ samples.points + world_to_node[:3, 3:]
        cells, fractions = locate_cells(self.node_grid.shape, points)
        node_to_moving_index = np.linalg.inv(moving.grid.affine) @ self.matrix @ self.node_grid.affine
        is_free_axis = np.isin(range(3), self.node_grid.axes)
        gradient_to_node_axes = (node_to_moving_index[:3, :3] * is_free_axis).T.astype(np.float32)

        squared_frequencies = np.tile(basis.frequency.ravel() ** 2, 3)
        bending_scale = 2 * self.stiffness * BENDING_WEIGHT_MM2 * NODE_SPACING_MM**2
        bending_hessian = bending_scale * (squared_frequencies + DECAY_LENGTH_MM**-2) ** 2  # its diagonal
        jacobian_weight = self.stiffness * JACOBIAN_WEIGHT

        def compute_gradient(coefficients: np.ndarray) -> np.ndarray | None:
            field = basis.compute_field(coefficients)
            field_gradient = np.zeros_like(field)
            if not add_jacobian_penalty_gradient(field, jacobian_weight, field_gradient):
                return None
            displaced_points = displace_points(field, cells, fractions, points)
            interpolated = interpolate_array_with_gradient(
                moving.array, node_to_moving_index, displaced_points
            )
            _, derivatives, valid_count = samples.compute_similarity(interpolated[0], "correlation")
            similarity_scale = float(-self.sampled_node_count / max(valid_count, 1))
            point_gradients = (gradient_to_node_axes * similarity_scale) @ (interpolated[1:] * derivatives)
            scatter_to_nodes(point_gradients, cells, fractions, field_gradient)
            return basis.project_field(field_gradient) + bending_hessian * coefficients

        def measure_step_mm(step: np.ndarray) -> float:
            return NODE_SPACING_MM * float(np.square(step).sum() / initial_field[0].size) ** 0.5  # RMS

        voxel_mm = get_finest_spacing(moving.grid)
        jacobian_curvature = 2 / 3 * jacobian_weight * squared_frequencies
        similarity_curvature = SIMILARITY_CURVATURE / voxel_mm**2
        curvature = bending_hessian + NODE_SPACING_MM**2 * (jacobian_curvature + similarity_curvature)
        coefficients = minimise_lbfgs(
            compute_gradient,
            basis.project_field(initial_field),
            lambda gradient: gradient / curvature,
            measure_step_mm,
            max_step_mm=voxel_mm / 2,
            min_step_mm=0.005 * voxel_mm,
            max_evaluations=25,
        )
        return basis.compute_field(coefficients)


def _compute_voxel_volume(grid: Grid) -> float:
    """Return the volume in mm³ that a voxel of `grid` represents."""
    return float(np.prod(np.where(np.array(grid.shape) > 1, grid.spacing, SLICE_THICKNESS_MM)))


def _create_node_grid(pair: ImagePair, cells: SampleCells) -> Grid:
    """Return a grid around all `cells`, parallel to the first fixed image. It is planar for two slices."""
    fixed_grid = pair.fixed[0].levels[-1].grid
    lattice = fixed_grid.derive_grid(fixed_grid.shape, 0, NODE_SPACING_MM / fixed_grid.spacing)
    world_to_node = np.linalg.inv(lattice.affine)
    node_indices = np.concatenate(
        [apply_matrix(world_to_node @ grid.affine, indices) for grid, indices in cells]
    )
    first_node, last_node = np.floor(node_indices.min(axis=0)) - 2, np.ceil(node_indices.max(axis=0)) + 2
    is_free_axis = np.isin(range(3), fixed_grid.axes) | (not pair.is_planar)
    shape = np.where(is_free_axis, last_node - first_node + 1, 1)
    return lattice.derive_grid(shape, np.where(is_free_axis, first_node, 0))
