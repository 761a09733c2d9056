"""Features of Gaussian scale space."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from chunkseg.features.base import Feature
from chunkseg.features.block import DIFFERENCE_SEPARATOR, Block, Voxels
from chunkseg.filters.separable import TRUNCATE_SIGMAS


@dataclass(frozen=True)
class Values(Feature):
    """Each channel, smoothed at each scale.

    Parameters
    ----------
    channels : tuple of str
        Input channels.
    sigmas_mm : tuple of float, optional
        Standard deviations of the Gaussians. 0 gives the unsmoothed value.
    """

    sigmas_mm: tuple[float, ...] = (0.0,)

    def halo_mm(self) -> float:
        return TRUNCATE_SIGMAS * max(self.sigmas_mm)

    def columns(self, dimensions: int) -> list[str]:
        return [f"{name} at {sigma_mm:g} mm" for name, sigma_mm in self._list_scaled_channels()]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        for name, sigma_mm in self._list_scaled_channels():
            yield voxels.gather_values(block.image(name, sigma_mm))

    def _list_scaled_channels(self) -> list[tuple[str, float]]:
        return list(itertools.product(self.inputs(), self.sigmas_mm))


@dataclass(frozen=True)
class Symmetry(Values):
    """Each channel minus its mirror image across the atlas's midline (Schmidt et al., section 3).

    Parameters
    ----------
    channels : tuple of str
        Input channels. In a difference such as "t1c - t1", every term is mirrored.
    sigmas_mm : tuple of float, optional
        Gaussian smoothing of the result. 0 gives the unsmoothed value.
    """

    def inputs(self) -> list[str]:
        return [name for channel in self.channels for name in self._list_asymmetries(channel)]

    def columns(self, dimensions: int) -> list[str]:
        return [
            f"asymmetry of {channel} at {sigma_mm:g} mm"
            for channel, sigma_mm in itertools.product(self.channels, self.sigmas_mm)
        ]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        # Mirroring and smoothing are linear: the asymmetry of a difference is the difference of asymmetries.
        for channel, sigma_mm in itertools.product(self.channels, self.sigmas_mm):
            images = [block.image(name, sigma_mm) for name in self._list_asymmetries(channel)]
            yield reduce(np.subtract, map(voxels.gather_values, images))

    @staticmethod
    def _list_asymmetries(channel: str) -> list[str]:
        """Return "term - mirror.term" for each term of `channel`."""
        return [f"{term}{DIFFERENCE_SEPARATOR}mirror.{term}" for term in channel.split(DIFFERENCE_SEPARATOR)]


@dataclass(frozen=True)
class Deviation(Values):
    """The standard deviation of each channel in a Gaussian window.

    Parameters
    ----------
    channels : tuple of str
        Input channels.
    sigmas_mm : tuple of float, optional
        Standard deviations of the windows.
    """

    sigmas_mm: tuple[float, ...] = (2.0,)

    def columns(self, dimensions: int) -> list[str]:
        return [f"deviation of {column}" for column in super().columns(dimensions)]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        for name, sigma_mm in self._list_scaled_channels():
            key = "mean square", name, sigma_mm
            mean_square = block.once(key, partial(_compute_mean_square, block, name, sigma_mm))
            mean = voxels.gather_values(block.image(name, sigma_mm))
            variance = voxels.gather_values(mean_square) - mean**2
            yield np.sqrt(np.maximum(variance, 0))


def _compute_mean_square(block: Block, name: str, sigma_mm: float) -> np.ndarray:
    return block.smooth_array(block.image(name) ** 2, sigma_mm)
