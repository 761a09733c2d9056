"""Features that depend on a direction: the gradient of a channel, or that from the atlas's centre."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chunkseg.features.base import Feature
from chunkseg.features.block import Block, Voxels
from chunkseg.filters.separable import TRUNCATE_SIGMAS


def compute_unit_gradient(block: Block, voxels: Voxels, name: str, sigma_mm: float = 0.0) -> np.ndarray:
    """Compute the direction of a channel's gradient at `voxels`, by central differences.

    Parameters
    ----------
    block : Block
        Channels of one chunk, with its halo.
    voxels : Voxels
        The N voxels at which to compute it.
    name : str
        Channel name.
    sigma_mm : float, optional
        Gaussian smoothing that precedes the differences.

    Returns
    -------
    (len(block.axes), N) ndarray of float32
        Unit vectors, or zeros where the channel is constant. The result is cached in `voxels`.
    """

    def compute_directions() -> np.ndarray:
        image, steps = block.image(name, sigma_mm), block.steps()
        gradient = voxels.around(image, steps) - voxels.around(image, -steps)
        magnitude = np.sqrt(sum(gradient**2))
        return gradient / np.maximum(magnitude, 1e-6)

    return voxels.once((name, sigma_mm, block.axes), compute_directions)


@dataclass(frozen=True)
class Profile(Feature):
    """Values of each channel along the gradient of a guide channel.

    Parameters
    ----------
    channels : tuple of str
        Input channels.
    distances_mm : tuple of float, optional
        Signed distances along the gradient.
    across_mm : tuple of float, optional
        Lateral offsets at which the profile is repeated. Several make a patch that rotates with the gradient.
    sigma_mm : float, optional
        Gaussian smoothing of `channels`.
    guide : str, optional
        Channel whose gradient gives the direction. For "depth", that is the scalp's inward normal.
    guide_sigma_mm : float, optional
        Gaussian smoothing of `guide`.
    """

    distances_mm: tuple[float, ...] = (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)
    across_mm: tuple[float, ...] = (0.0,)
    sigma_mm: float = 0.0
    guide: str = "depth"
    guide_sigma_mm: float = 0.0

    def inputs(self) -> list[str]:
        return [*self.channels, self.guide]

    def halo_mm(self) -> float:
        max_offset_mm = max(math.hypot(*offset) for offset in self._list_offsets_mm())
        return max(max_offset_mm + TRUNCATE_SIGMAS * self.sigma_mm, TRUNCATE_SIGMAS * self.guide_sigma_mm)

    def columns(self, dimensions: int) -> list[str]:
        return [
            f"{name} at {self.sigma_mm:g} mm, {along:+g} mm up and {across:+g} mm across {self.guide}"
            for name in self.channels
            for along, across in self._list_offsets_mm()
        ]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        directions = compute_unit_gradient(block, voxels, self.guide, self.guide_sigma_mm)
        offsets = np.divide(self._list_offsets_mm(), block.spacing_mm)
        for name in self.channels:
            yield voxels.interpolate_in_frame(
                block.image(name, self.sigma_mm), block.axes, directions, offsets
            )

    def _list_offsets_mm(self) -> list[tuple[float, float]]:
        return list(itertools.product(self.distances_mm, self.across_mm))


@dataclass(frozen=True)
class Spherical(Feature):
    """Position in the atlas, as radius (mm), elevation and azimuth (radians) about its centre.

    Parameters
    ----------
    channels : tuple of str, optional
        The three channels that hold x, y and z.
    """

    channels: tuple[str, ...] = ("position.x", "position.y", "position.z")

    def columns(self, dimensions: int) -> list[str]:
        return ["radius", "elevation", "azimuth"]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        x, y, z = (voxels.gather_values(block.image(name)) for name in self.channels)
        yield np.sqrt(x * x + y * y + z * z)
        yield np.arctan2(z, np.sqrt(x * x + y * y))
        yield np.arctan2(x, -y)
