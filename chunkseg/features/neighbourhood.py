"""The local features of Sjölund et al. (section II-A)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chunkseg.features.base import Feature
from chunkseg.features.block import Block, Voxels
from chunkseg.jit import compile_kernel

MOMENT_COUNT = 5


@dataclass(frozen=True)
class Neighbours(Feature):
    """Each channel at the voxel, and in both directions along each axis (Sjölund et al., Fig. 3a).

    Parameters
    ----------
    channels : tuple of str
        Input channels.
    distances_mm : tuple of float, optional
        Distances of the neighbours. Each is rounded to whole voxels, and to at least one.
    """

    distances_mm: tuple[float, ...] = (1.0, 2.0, 3.0)

    def halo_mm(self) -> float:
        return max(self.distances_mm)

    def columns(self, dimensions: int) -> list[str]:
        offsets = itertools.product(self.distances_mm, "+-", range(dimensions))
        offset_names = [f"{sign}{distance:g} mm along axis {axis}" for distance, sign, axis in offsets]
        return [f"{name} {offset_name}" for name in self.channels for offset_name in ("here", *offset_names)]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        steps = [sign * block.steps(distance) for distance in self.distances_mm for sign in (1, -1)]
        offsets = np.vstack([(0, 0, 0), *steps])
        for name in self.channels:
            yield voxels.around(block.image(name), offsets)


@dataclass(frozen=True)
class Moments(Feature):
    """The mean over a cube, and the sums of the 2nd to 5th powers of the deviations (Sjölund et al., eq. 1).

    Parameters
    ----------
    channels : tuple of str
        Input channels.
    radius_mm : float, optional
        Half-width of the cube, or of the square in a plane.
    """

    radius_mm: float = 1.0

    def halo_mm(self) -> float:
        return self.radius_mm

    def columns(self, dimensions: int) -> list[str]:
        return [
            f"moment {order} of {name} within {self.radius_mm:g} mm"
            for name in self.channels
            for order in range(1, MOMENT_COUNT + 1)
        ]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        radii = block.steps(self.radius_mm).sum(axis=0)
        offsets = np.argwhere(np.ones(2 * radii + 1)) - radii
        for name in self.channels:
            moments = np.zeros((MOMENT_COUNT, len(voxels)), np.float32)
            _accumulate_moments(voxels.around(block.image(name), offsets), moments)
            yield moments


@compile_kernel()
def _accumulate_moments(values: np.ndarray, moments: np.ndarray) -> None:
    """Add the moments of each column of `values` to `moments`, which must be zero."""
    mean, second, third, fourth, fifth = moments[0], moments[1], moments[2], moments[3], moments[4]
    for row in values:
        for i in range(len(mean)):
            mean[i] += row[i]
    for i in range(len(mean)):
        mean[i] /= np.float32(len(values))
    for row in values:
        for i in range(len(mean)):
            deviation = row[i] - mean[i]
            square = deviation * deviation
            second[i] += square
            third[i] += square * deviation
            fourth[i] += square * square
            fifth[i] += square * square * deviation
