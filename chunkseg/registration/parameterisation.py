"""Parameterisation of rigid, scaled and affine transforms, in 3D or in a plane."""

import itertools
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid

TransformModel = Literal["rigid", "scaled", "affine"]

MIN_PLANE_COSINE = 0.5**0.5
"""Two slices can be registered if the angle between their planes is at most 45°."""

_IDENTITY = np.eye(3)


@dataclass(frozen=True)
class TransformParameterisation:
    """The transforms p → stretch · rotation · (p − centre) + mapped_centre near an initial one.

    A parameter vector holds the translations along `axes`, then the weights of `rotation_generators`, then
    those of `strain_generators`. The zero vector is the initial transform.

    Attributes
    ----------
    centre, mapped_centre : (3,) ndarray
        Centre of rotation in the fixed space, and its initial image in the moving space.
    rotation, stretch : (3, 3) ndarray
        Polar decomposition of the initial matrix.
    axes : (2, 3) or (3, 3) ndarray
        Orthonormal directions of motion in the moving space, as rows.
    rotation_generators, strain_generators : (K, 3, 3) ndarray
        Antisymmetric and symmetric basis matrices.
    """

    centre: np.ndarray
    mapped_centre: np.ndarray
    rotation: np.ndarray
    stretch: np.ndarray
    axes: np.ndarray
    rotation_generators: np.ndarray
    strain_generators: np.ndarray

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray, centre: np.ndarray, axes: np.ndarray, model: TransformModel
    ) -> Self:
        """Parameterise the changes to the 4 × 4 `matrix` that `model` allows along `axes`, about `centre`."""
        axis_products = np.array([np.outer(*axis_pair) for axis_pair in itertools.combinations(axes, 2)])
        strain_generators = [] if model == "rigid" else [np.outer(axis, axis) for axis in axes]
        if model == "affine":
            strain_generators += list(axis_products + axis_products.mT)
        left_vectors, singular_values, right_vectors = np.linalg.svd(matrix[:3, :3])
        return cls(
            centre=centre,
            mapped_centre=matrix[:3, :3] @ centre + matrix[:3, 3],
            rotation=left_vectors @ right_vectors,
            stretch=(left_vectors * singular_values) @ left_vectors.T,
            axes=axes,
            rotation_generators=(axis_products - axis_products.mT) / 2,
            strain_generators=np.reshape(strain_generators, (-1, 3, 3)),
        )

    @property
    def parameter_count(self) -> int:
        """Length of a parameter vector."""
        return len(self.axes) + len(self.rotation_generators) + len(self.strain_generators)

    def compute_initial_strain(self) -> np.ndarray:
        """Return the initial transform's deviation from a rigid one, as weights of `strain_generators`."""
        projections = (self.strain_generators * (self.stretch - _IDENTITY)).sum(axis=(1, 2))
        return projections / (self.strain_generators**2).sum(axis=(1, 2))

    def compute_matrix_and_derivatives(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the transform at `parameters`, for points that are relative to `centre`.

        Parameters
        ----------
        parameters : (P,) ndarray
            Translations in mm, rotations (in radians, to first order) and strains.

        Returns
        -------
        matrix : (4, 4) ndarray
            Maps p − centre to the moving space.
        derivatives : (P, 3, 4) ndarray
            Derivative of the first three rows of `matrix` with respect to each parameter.
        """
        translation_slice = slice(len(self.axes))
        rotation_slice = slice(len(self.axes), len(self.axes) + len(self.rotation_generators))
        strain_slice = slice(rotation_slice.stop, None)

        # The Cayley transform (I − K)⁻¹ (I + K) = 2 (I − K)⁻¹ − I is a rotation with a simple derivative.
        angles = parameters[rotation_slice]
        skew = (angles @ self.rotation_generators.reshape(-1, 9)).reshape(3, 3)
        resolvent = _IDENTITY + (skew + skew @ skew) / (1 + angles @ angles / 4)  # (I − K)⁻¹
        rotation_sum = 2 * resolvent @ self.rotation  # the new rotation plus the initial one
        rotation = rotation_sum - self.rotation
        strain = (parameters[strain_slice] @ self.strain_generators.reshape(-1, 9)).reshape(3, 3)
        stretch = self.stretch + strain

        matrix = np.zeros((4, 4))
        matrix[:3, :3] = stretch @ rotation
        matrix[:3, 3] = self.mapped_centre + parameters[translation_slice] @ self.axes
        matrix[3, 3] = 1
        derivatives = np.zeros((len(parameters), 3, 4))
        derivatives[translation_slice, :, 3] = self.axes
        derivatives[rotation_slice, :, :3] = stretch @ resolvent @ self.rotation_generators @ rotation_sum
        derivatives[strain_slice, :, :3] = self.strain_generators @ rotation
        return matrix, derivatives

    def compute_matrix(self, parameters: np.ndarray) -> np.ndarray:
        """Return the 4 × 4 matrix at `parameters`, from fixed world points to moving world points."""
        matrix, _ = self.compute_matrix_and_derivatives(parameters)
        matrix[:3, 3] -= matrix[:3, :3] @ self.centre
        return matrix


def get_free_axes(grid: Grid) -> np.ndarray:
    """Return orthonormal world directions that span `grid`, as rows: three for a volume, two for a slice."""
    if len(grid.axes) == 3:
        return _IDENTITY
    return np.linalg.qr(grid.direction[:, grid.axes]).Q.T


def project_onto_plane(matrix: np.ndarray, fixed: Grid, moving: Grid) -> np.ndarray:
    """Return the matrix nearest to `matrix` that maps the plane of `fixed` exactly onto that of `moving`."""
    fixed_normal, moving_normal = np.cross(*get_free_axes(fixed)), np.cross(*get_free_axes(moving))
    mapped_normal = np.linalg.solve(matrix[:3, :3].T, fixed_normal)
    cosine = mapped_normal @ moving_normal / np.linalg.norm(mapped_normal)
    if abs(cosine) < MIN_PLANE_COSINE:
        angle_degrees = np.degrees(np.arccos(abs(cosine)))
        raise SubjectError(
            f"the two slices lie in different anatomical planes, {angle_degrees:.0f}° apart. "
            "Use slices of one plane."
        )
    moving_normal = moving_normal * np.sign(cosine)
    mapped_normal = mapped_normal / np.linalg.norm(mapped_normal)

    # Rodrigues' formula for the smallest rotation from `mapped_normal` to `moving_normal`.
    skew = np.outer(moving_normal, mapped_normal) - np.outer(mapped_normal, moving_normal)
    rotation = _IDENTITY + skew + skew @ skew / (1 + abs(cosine))
    in_plane_projection = _IDENTITY - np.outer(fixed_normal, fixed_normal)
    projected = np.eye(4)
    projected[:3, :3] = rotation @ matrix[:3, :3] @ in_plane_projection + np.outer(
        moving_normal, fixed_normal
    )

    mapped_centre = matrix[:3, :3] @ fixed.centre + matrix[:3, 3]
    plane_distance_mm = (mapped_centre - moving.centre) @ moving_normal
    projected[:3, 3] = mapped_centre - moving_normal * plane_distance_mm - projected[:3, :3] @ fixed.centre
    return projected
