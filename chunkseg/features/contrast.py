"""Contrast with the foreground and background that the previous pass predicted near a voxel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from chunkseg.features.base import Feature
from chunkseg.features.block import Block, Voxels
from chunkseg.filters.separable import TRUNCATE_SIGMAS

REGIONS = ("foreground", "background")
WEIGHT_REGULARISER = 0.02
"""Where a region's weight in the window is below this, the contrast with it tends to zero."""


@dataclass(frozen=True)
class Contrast(Feature):
    """Each channel minus its local mean over the predicted foreground, and over the predicted background.

    Parameters
    ----------
    channels : tuple of str
        Input channels. The channel "score" is read as well.
    sigma_mm : float, optional
        Standard deviation of the Gaussian window.
    """

    sigma_mm: float = 6.0

    def inputs(self) -> list[str]:
        return [*self.channels, "score"]

    def halo_mm(self) -> float:
        return TRUNCATE_SIGMAS * self.sigma_mm

    def columns(self, dimensions: int) -> list[str]:
        return [
            f"{name} against {region} at {self.sigma_mm:g} mm" for region in REGIONS for name in self.channels
        ]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        for region in REGIONS:
            window_sums = block.once((self, region), partial(self._compute_window_sums, block, region))
            weight_sum, *channel_sums = map(voxels.gather_values, window_sums)
            for name, channel_sum in zip(self.channels, channel_sums, strict=True):
                values = voxels.gather_values(block.image(name))
                yield (values * weight_sum - channel_sum) / (weight_sum + np.float32(WEIGHT_REGULARISER))

    def _compute_window_sums(self, block: Block, region: str) -> list[np.ndarray]:
        """Return the smoothed weights of `region`, followed by each channel's smoothed product with them."""
        probability = block.image("score") if region == "foreground" else 1 - block.image("score")
        weights = probability**2
        products = [weights * block.image(name) for name in self.channels]
        return [block.smooth_array(array, self.sigma_mm) for array in (weights, *products)]
