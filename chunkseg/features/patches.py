"""Features of whole axial patches: baselines in Schmidt et al. (Table 2)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from chunkseg.features.base import Feature
from chunkseg.features.block import Block, Voxels
from chunkseg.filters.patches import compute_nearest_patch_distance


@dataclass(frozen=True)
class VonNeumann(Feature):
    """The values of each channel in a von Neumann neighbourhood in the axial plane.

    Parameters
    ----------
    channels : tuple of str
        Input channels.
    radius : int, optional
        Largest Manhattan distance, in steps.
    step_mm : float, optional
        Length of a step.
    """

    radius: int = 6
    step_mm: float = 2.0

    def halo_mm(self) -> float:
        return self.radius * self.step_mm

    def columns(self, dimensions: int) -> list[str]:
        steps = self._list_steps()
        return [f"{name} at {x:+d}, {y:+d} steps" for name in self.channels for _, y, x in steps]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        offsets = np.rint(self._list_steps() * self.step_mm / block.spacing_mm)
        for name in self.channels:
            yield voxels.around(block.image(name), offsets)

    def _list_steps(self) -> np.ndarray:
        """Return the offsets (0, y, x) of the neighbourhood, in steps."""
        width = 2 * self.radius + 1
        square = np.argwhere(np.ones((1, width, width))) - (0, self.radius, self.radius)
        return square[np.abs(square).sum(axis=1) <= self.radius]


@dataclass(frozen=True)
class NearestPatch(Feature):
    """Gering's diagonalised nearest neighbour: the distance from a patch to its best match in normal brains.

    Parameters
    ----------
    channels : tuple of str
        Channels of the subject.
    normals : tuple of tuple of str
        For each normal brain, its channels in the order of `channels`. At least one is required.
    radii_mm : tuple of float, optional
        Half-widths of the patches. Each gives one column.
    search_mm : float, optional
        Largest in-plane shift of a match.
    """

    normals: tuple[tuple[str, ...], ...] = ()
    radii_mm: tuple[float, ...] = (2.0, 4.0, 8.0, 16.0)
    search_mm: float = 4.0

    def __post_init__(self) -> None:
        lengths = [len(normal) for normal in self.normals]
        if set(lengths) != {len(self.channels)}:
            raise ValueError(
                f"normals must contain one or more lists, each with as many names as channels "
                f"({len(self.channels)}); got lists of lengths {lengths}"
            )

    def inputs(self) -> list[str]:
        return [name for names in (self.channels, *self.normals) for name in names]

    def halo_mm(self) -> float:
        return max(self.radii_mm) + self.search_mm

    def columns(self, dimensions: int) -> list[str]:
        return [f"distance to a normal patch of radius {radius_mm:g} mm" for radius_mm in self.radii_mm]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        for radius_mm in self.radii_mm:
            distances = block.once((self, radius_mm), partial(self._compute_distances, block, radius_mm))
            yield voxels.gather_values(distances)

    def _compute_distances(self, block: Block, radius_mm: float) -> np.ndarray:
        subject = np.array([block.image(name) for name in self.channels])
        normals = np.array([[block.image(name) for name in names] for names in self.normals])
        patch_radius = round(radius_mm / block.spacing_mm)
        search_radius = round(self.search_mm / block.spacing_mm)
        return compute_nearest_patch_distance(subject, normals, patch_radius, search_radius)
