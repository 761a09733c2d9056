"""Shapes as signed distance fields in mm (negative inside), and their partial-volume rasterisation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from chunkseg.geometry import Grid

Layer = tuple[Sequence[float], np.ndarray]
"""A tissue's value in each channel, and the signed distance to the region that it fills."""

NOISE_HALF_PERIOD_MM = 300  # of the lowest cosine; longer than any field of view
NOISE_RELATIVE_BANDWIDTH = 0.2


@dataclass(frozen=True, eq=False)
class CoordinateField:
    """Voxel coordinates in mm, shaped to broadcast. x increases to the left, y anteriorly, z superiorly."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray

    @classmethod
    def from_grid(cls, grid: Grid) -> Self:
        """Create the coordinates of `grid`, whose axes must be those of `Grid.from_spacing`."""
        indices = np.indices(grid.shape, sparse=True)
        z, y, x = (
            (start_mm + step_mm * index).astype(np.float32)
            for start_mm, step_mm, index in zip(grid.origin[::-1], grid.spacing, indices, strict=True)
        )
        return cls(x, -y, z)

    def create_ellipsoid(
        self, centre: Sequence[float], radii: Sequence[float], shear: float = 0.0
    ) -> np.ndarray:
        """Create the signed distance to an ellipsoid. It is exact only for a sphere.

        Parameters
        ----------
        centre, radii : sequence of float
            Along x, y and z, in mm.
        shear : float
            Superior displacement per mm of anterior offset from `centre`.
        """
        x, y = self.x - centre[0], self.y - centre[1]
        z = self.z - centre[2] - shear * y
        distance = np.sqrt((z / radii[2]) ** 2 + (y / radii[1]) ** 2 + (x / radii[0]) ** 2)
        distance -= 1
        shortest_mm, middle_mm, _ = sorted(radii)
        distance *= (shortest_mm + middle_mm) / 2
        return distance

    def create_cylinder(self, x: float, y: np.ndarray | float, radii: Sequence[float]) -> np.ndarray:
        """Create the signed distance to an elliptical cylinder along z, with its axis at (`x`, `y`)."""
        relative_radius = np.sqrt(((self.x - x) / radii[0]) ** 2 + ((self.y - y) / radii[1]) ** 2)
        return (relative_radius - 1) * min(radii)

    def generate_band_limited_noise(self, rng: np.random.Generator, wavelength_mm: float) -> np.ndarray:
        """Generate a random field of about unit variance, with wavelengths near `wavelength_mm`.

        The field is a sum of cosines, so it does not depend on the voxel size.
        """
        cosine_count = round(2.8 * NOISE_HALF_PERIOD_MM / wavelength_mm)
        wavenumbers = np.arange(cosine_count) * np.pi / NOISE_HALF_PERIOD_MM
        magnitudes = np.sqrt(wavenumbers[:, None, None] ** 2 + wavenumbers[:, None] ** 2 + wavenumbers**2)
        relative_frequencies = magnitudes * wavelength_mm / (2 * np.pi)
        weights = np.exp(-(((relative_frequencies - 1) / NOISE_RELATIVE_BANDWIDTH) ** 2))
        standard_deviation = np.sqrt((weights**2).sum() / 8)  # each of three cosines has a mean square of 1/2
        field = (rng.standard_normal(weights.shape) * weights / standard_deviation).astype(np.float32)
        for coordinates in (self.z, self.y, self.x):
            phases = np.outer(wavenumbers, coordinates.ravel() + NOISE_HALF_PERIOD_MM / 2)
            field = np.tensordot(field, np.cos(phases).astype(np.float32), (0, 0))
        return field


def interpolate_polyline(positions: np.ndarray, knots: dict[float, float]) -> np.ndarray:
    """Interpolate linearly at `positions`. `knots` maps ascending positions to values."""
    return np.interp(positions, list(knots), list(knots.values())).astype(np.float32)


def unite_shapes(*shapes: np.ndarray, fillet_mm: float = 0.0) -> np.ndarray:
    """Compute the signed distance to the union of `shapes`, with concave edges rounded over `fillet_mm`."""

    def compute_smooth_minimum(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        overlap_mm = (fillet_mm - np.abs(first - second)).clip(0)
        return np.minimum(first, second) - overlap_mm**2 / (4 * fillet_mm)

    return reduce(compute_smooth_minimum if fillet_mm else np.minimum, shapes)


def intersect_shapes(*shapes: np.ndarray) -> np.ndarray:
    """Compute the signed distance to the intersection of `shapes`."""
    return reduce(np.maximum, shapes)


def rasterise_layers(layers: Iterable[Layer], shape: tuple[int, ...], edge_width_mm: float) -> np.ndarray:
    """Composite each layer over the preceding ones.

    Parameters
    ----------
    layers : iterable of Layer
        From bottom to top. The first must fill the volume.
    shape : tuple of int
        Of the volume. Each layer's distances broadcast to it.
    edge_width_mm : float
        Width of the linear transition at a layer's boundary.

    Returns
    -------
    ndarray of float32, shape (channel_count, *shape)
    """
    top_layer = np.zeros(shape, np.uint8)  # the last layer that fills each voxel; only edges need blending
    tissues, edges = [], []
    for layer_index, (tissue, distance) in enumerate(layers):
        distance = np.broadcast_to(distance, shape)
        is_filled = distance <= -edge_width_mm / 2
        np.copyto(top_layer, layer_index, where=is_filled)
        edge_indices = np.flatnonzero((distance < edge_width_mm / 2) ^ is_filled)
        fractions = 0.5 - distance.ravel()[edge_indices] / edge_width_mm
        tissues.append(tissue)
        edges.append((edge_indices, fractions))

    tissue_values, flat_top_layer = np.array(tissues, np.float32), top_layer.ravel()
    values = tissue_values.take(flat_top_layer, axis=0)
    for layer_index, (edge_indices, fractions) in enumerate(edges):
        is_visible = flat_top_layer[edge_indices] < layer_index
        visible_indices = edge_indices[is_visible]
        background = values.take(visible_indices, axis=0)
        difference = tissue_values[layer_index] - background
        values[visible_indices] = background + fractions[is_visible, None] * difference
    return values.T.reshape(-1, *shape)
