"""Spatial transforms. A variable's name states the direction in which points map: `subject_to_atlas`."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.geometry.grid import Grid, Image, apply_matrix

MAX_INVERSION_ITERATIONS = 30
INVERSION_TOLERANCE_MM = 0.02
INVERSION_DAMPING = 0.7
"""Below 1, so that the iteration also converges where the warp stretches by a factor of two."""


@dataclass(frozen=True, eq=False)
class Transform:
    """The map p → matrix · p + warp(p) between two world spaces.

    Parameters
    ----------
    matrix : (4, 4) ndarray, optional
        Affine part. The default is the identity.
    warp : Image, optional
        Displacements along x, y and z in mm, as three channels on a coarse grid in the source space. They are
        interpolated linearly, and edge values are replicated outside that grid.
    """

    matrix: np.ndarray = field(default_factory=lambda: np.eye(4))
    warp: Image | None = None

    def __call__(self, points: ArrayLike) -> np.ndarray:
        """Map `points` of shape (..., 3) from the source space to the target space."""
        mapped_points = apply_matrix(self.matrix, points)
        if self.warp is None:
            return mapped_points
        return mapped_points + _interpolate_displacements(self.warp, points)

    @property
    def linear(self) -> Transform:
        """Affine part of this transform, without the warp."""
        return Transform(self.matrix)

    def append_transform(self, other: Transform) -> Transform:
        """Return this transform followed by `other`. At most one of the two may have a warp."""
        matrix = other.matrix @ self.matrix
        if self.warp is not None and other.warp is not None:
            raise ValueError("cannot compose two transforms that both have a warp")
        if self.warp is not None:
            displacements = np.einsum("ij,jzyx->izyx", other.matrix[:3, :3], self.warp.array)
            return Transform(matrix, self.warp.with_array(displacements.astype(np.float32)))
        if other.warp is not None:
            grid = Grid(other.warp.grid.shape, np.linalg.inv(self.matrix) @ other.warp.grid.affine)
            return Transform(matrix, Image(other.warp.array, grid))
        return Transform(matrix)

    def inverse(self) -> Transform:
        """Return the inverse: exact for a matrix, and by fixed-point iteration at the nodes of a warp."""
        inverse_matrix = np.linalg.inv(self.matrix)
        if self.warp is None:
            return Transform(inverse_matrix)
        grid = self.warp.grid
        nodes = grid.compute_voxel_centres()
        inverse_displacements = np.zeros_like(nodes)
        for _ in range(MAX_INVERSION_ITERATIONS):
            forward_displacements = _interpolate_displacements(self.warp, nodes + inverse_displacements)
            residual_mm = inverse_displacements + forward_displacements @ inverse_matrix[:3, :3].T
            inverse_displacements -= INVERSION_DAMPING * residual_mm
            if np.abs(residual_mm).max() < INVERSION_TOLERANCE_MM:
                break
        channels = np.ascontiguousarray(np.moveaxis(inverse_displacements, -1, 0), np.float32)
        return Transform(inverse_matrix, Image(channels, Grid(grid.shape, self.matrix @ grid.affine)))


def _interpolate_displacements(warp: Image, points: ArrayLike) -> np.ndarray:
    # Imported here, so that code that needs only matrices does not import Numba.
    from chunkseg.geometry.interpolation import interpolate_points

    return np.moveaxis(interpolate_points(warp, points), 0, -1)


IDENTITY = Transform()
