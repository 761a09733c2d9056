"""Displacement fields as sums of cosines (Ashburner and Friston), in which bending energy is diagonal."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from chunkseg.geometry import Grid


@dataclass(frozen=True)
class DctBasis:
    """The low-frequency part of the orthonormal 3D DCT-II basis.

    Attributes
    ----------
    axis_bases : tuple of ndarray
        For each axis, a matrix with one row per node and one column per cosine.
    frequency : ndarray
        Angular frequency of each 3D basis function, in radians per mm.
    """

    axis_bases: tuple[np.ndarray, ...]
    frequency: np.ndarray

    @classmethod
    def from_grid(cls, grid: Grid, min_wavelength_mm: float) -> Self:
        """Create the basis on `grid` whose wavelengths along each axis are at least `min_wavelength_mm`."""
        axis_bases, axis_frequencies = [], []
        for node_count, spacing_mm in zip(grid.shape, grid.spacing, strict=True):
            cosine_count = min(int(2 * node_count * spacing_mm / min_wavelength_mm) + 1, node_count)
            orders = np.arange(cosine_count)
            cosines = np.cos(np.outer(np.arange(node_count) + 0.5, orders) * np.pi / node_count)
            axis_bases.append((cosines / np.linalg.norm(cosines, axis=0)).astype(np.float32))
            axis_frequencies.append(orders * np.pi / (node_count * spacing_mm))
        frequency_z, frequency_y, frequency_x = np.ix_(*axis_frequencies)
        frequency = np.sqrt(frequency_z**2 + frequency_y**2 + frequency_x**2)
        return cls(tuple(axis_bases), frequency.astype(np.float32))

    def compute_field(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the field (3, Z, Y, X) at the nodes, from the flat `coefficients` of its three channels."""
        return _apply_axis_matrices(coefficients.reshape(3, *self.frequency.shape), *self.axis_bases)

    def project_field(self, field: np.ndarray) -> np.ndarray:
        """Return the least-squares coefficients of `field`. This is the transpose of `compute_field`."""
        return _apply_axis_matrices(field, *(basis.T for basis in self.axis_bases)).ravel()


def _apply_axis_matrices(
    field: np.ndarray, matrix_z: np.ndarray, matrix_y: np.ndarray, matrix_x: np.ndarray
) -> np.ndarray:
    """Multiply each channel of `field` by one matrix along each axis."""
    _, depth, height, width = field.shape
    along_x = (field.reshape(-1, width) @ matrix_x.T).reshape(3 * depth, height, len(matrix_x))
    along_y = (matrix_y @ along_x).reshape(3, depth, -1)
    return (matrix_z @ along_y).reshape(3, len(matrix_z), len(matrix_y), len(matrix_x))
