"""The class probabilities that a pass predicts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.geometry import Box, Image
from chunkseg.geometry.grid import create_box
from chunkseg.storage.serialisation import register_record
from chunkseg.storage.volume import Volume

CELL_VOXELS = 4
PROBABILITY_SCALE = 255
"""Probabilities are stored as uint8, in units of 1 / `PROBABILITY_SCALE`."""
HALF_PROBABILITY = PROBABILITY_SCALE // 2


@register_record("Scores", volume="volume", cell_maxima="peaks", hounsfield="hounsfield")
@dataclass(frozen=True)
class ProbabilityMap:
    """The result of a pass.

    Attributes
    ----------
    volume
        Quantised probabilities of shape (class_count, z, y, x) on the working grid, without the background.
    cell_maxima
        The maximum of their sum in each cell of `CELL_VOXELS`³ voxels. It locates the foreground without
        reading `volume`.
    hounsfield
        The predicted CT values as int16 on the working grid, if the pass has that output.
    """

    volume: Volume
    cell_maxima: Image
    hounsfield: Volume | None = None

    def find_region_points(self, threshold: float) -> np.ndarray:
        """Return the centres of the cells in which the foreground probability exceeds `threshold`."""
        cell_indices = np.argwhere(self.cell_maxima.array > PROBABILITY_SCALE * threshold)
        return self.cell_maxima.grid.index_to_world(cell_indices)


def sum_class_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the quantised foreground probability, given that of each class along the first axis."""
    return np.minimum(probabilities.sum(axis=0, dtype=np.uint16), PROBABILITY_SCALE).astype(np.uint8)


def compute_cell_maxima(foreground: np.ndarray, start: ArrayLike = (0, 0, 0)) -> tuple[Box, np.ndarray]:
    """Return the box of cells that a chunk at voxel `start` touches, and the chunk's maximum in each."""
    start = np.asarray(start)
    stop = start + foreground.shape
    maxima = np.pad(foreground, list(zip(start % CELL_VOXELS, -stop % CELL_VOXELS, strict=True)))
    for axis in range(3):
        planes = np.moveaxis(maxima, axis, 0)
        interleaved_planes = [planes[offset::CELL_VOXELS] for offset in range(CELL_VOXELS)]
        maxima = np.moveaxis(np.maximum.reduce(interleaved_planes), 0, axis)
    return create_box(start // CELL_VOXELS, -(-stop // CELL_VOXELS)), maxima
