"""Weighted views of a volume in three planes, so that one 2D classifier applies to slices and volumes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from chunkseg.features import Block, Voxels
from chunkseg.features.directional import compute_unit_gradient

MAX_SQUARED_SINE = 0.4
"""A plane's weight is 0 where sin² of its angle with the gradient of `guide_channel` exceeds this."""


def iterate_planar_views(
    block: Block, voxels: Voxels, guide_channel: str | None
) -> Iterator[tuple[Block, np.ndarray]]:
    """Yield `block` restricted to each plane, with a weight for each of `voxels`. The weights sum to 1.

    A plane's weight is highest where it contains the gradient of `guide_channel`, since it then cuts the
    surface at a right angle. Without a guide, or for a slice, the only view is `block` itself.
    """
    if guide_channel is None or len(block.axes) < 3:
        yield block, np.ones(len(voxels), np.float32)
        return
    squared_sines = compute_unit_gradient(block, voxels, guide_channel) ** 2
    weights_by_normal_axis = np.maximum(np.float32(MAX_SQUARED_SINE) - squared_sines, 0)
    weights_by_normal_axis /= sum(weights_by_normal_axis)
    # Views are created one at a time, because each caches its own smoothed channels.
    for axes, weights in zip(itertools.combinations(range(3), 2), weights_by_normal_axis[::-1], strict=True):
        yield replace(block, axes=axes), weights
