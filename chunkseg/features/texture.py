"""Texture features: a baseline in Schmidt et al. (Table 2)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from chunkseg.features.base import Feature
from chunkseg.features.block import Block, Voxels
from chunkseg.filters.texture import MR8_HALO_MM, MR8_NAMES, compute_mr8_responses


@dataclass(frozen=True)
class MR8(Feature):
    """The eight maximum responses of Varma and Zisserman's filter bank, in the axial plane.

    Parameters
    ----------
    channels : tuple of str
        Input channels.
    """

    def halo_mm(self) -> float:
        return MR8_HALO_MM

    def columns(self, dimensions: int) -> list[str]:
        return [f"{response} of {name}" for name in self.channels for response in MR8_NAMES]

    def compute(self, block: Block, voxels: Voxels) -> Iterator[np.ndarray]:
        for name in self.channels:
            compute_responses = partial(compute_mr8_responses, block.image(name), block.spacing_mm)
            yield from map(voxels.gather_values, block.once(("mr8", name), compute_responses))
