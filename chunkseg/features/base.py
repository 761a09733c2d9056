"""The feature interface, and the computation of a feature matrix."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.features.block import DIFFERENCE_SEPARATOR, Block, Voxels

HALO_MARGIN_VOXELS = 2
"""Added to a non-zero halo, to cover the rounding of kernel radii, a gradient and interpolation."""


@dataclass(frozen=True)
class Feature(ABC):
    """Base class of voxel features, built-in and plug-in.

    A subclass is a frozen dataclass, whose fields are the keys that a recipe can set. It implements `columns`
    and `compute`. It overrides `halo_mm` if it reads neighbouring voxels, and `inputs` if it reads a channel
    that is not in `channels`.

    Parameters
    ----------
    channels : tuple of str
        Names of the channels to compute the feature on, such as "t1", "atlas.bone" or "t1c - t1".

    Examples
    --------
    >>> @dataclass(frozen=True)
    ... class Squared(Feature):
    ...     def columns(self, dimensions):
    ...         return [f"{name} squared" for name in self.channels]
    ...
    ...     def compute(self, block, voxels):
    ...         for name in self.channels:
    ...             yield voxels.gather_values(block.image(name)) ** 2
    """

    channels: tuple[str, ...]

    @abstractmethod
    def columns(self, dimensions: int) -> list[str]:
        """Name the values that `compute` gives for each voxel.

        Parameters
        ----------
        dimensions : int
            3 in a volume and 2 in a plane: the length of `Block.axes`.

        Returns
        -------
        list of str
            One name per column, in the order of `compute`.
        """

    @abstractmethod
    def compute(self, block: Block, voxels: Voxels) -> Iterable[np.ndarray]:
        """Compute the feature at `voxels`.

        This is called many times per block, with different voxels, and from several threads with different
        blocks. Filter a whole block through `Block.once`, so that the work is not repeated.

        Parameters
        ----------
        block : Block
            Channels of one chunk, with its halo. They must not be modified.
        voxels : Voxels
            The N voxels of `block` at which to compute the feature.

        Returns
        -------
        iterable of ndarray
            The columns in order: each array is one column of shape (N,), or K columns of shape (K, N).
        """

    def halo_mm(self) -> float:
        """Return the largest distance from a voxel at which `compute` reads.

        Returns
        -------
        float
            Distance in mm; 0 by default. If it is too small, results depend on the chunk size.
        """
        return 0.0

    def inputs(self) -> list[str]:
        """Return the channels that `compute` reads.

        Returns
        -------
        list of str
            Channel names; `channels` by default. A block is guaranteed to contain only these.
        """
        return list(self.channels)


def get_input_channels(features: Iterable[Feature]) -> list[str]:
    """Return the sorted names of the channels that `features` read, with differences split into terms."""
    names = [name for feature in features for name in feature.inputs()]
    return sorted({term for name in names for term in name.split(DIFFERENCE_SEPARATOR)})


def compute_halo_voxels(features: Iterable[Feature], spacing_mm: float) -> int:
    """Return the halo that `features` need on a grid of `spacing_mm`, in voxels."""
    halo_mm = max(feature.halo_mm() for feature in features)
    return math.ceil(halo_mm / spacing_mm) + HALO_MARGIN_VOXELS if halo_mm else 0


def compute_features(features: Sequence[Feature], block: Block, voxels: Voxels) -> np.ndarray:
    """Compute the feature matrix of `voxels`.

    Parameters
    ----------
    features : sequence of Feature
        Features to compute. Every call with the same `block` must pass the same features.
    block : Block
        Channels of one chunk, with its halo.
    voxels : Voxels
        The N voxels of `block` at which to compute them.

    Returns
    -------
    (K, N) ndarray of float32
        One row for each name in the `columns` of `features`, in order.
    """
    column_counts = block.once(
        "column counts", lambda: [len(feature.columns(len(block.axes))) for feature in features]
    )
    matrix = np.empty((sum(column_counts), len(voxels)), np.float32)
    row = 0
    for feature, column_count in zip(features, column_counts, strict=True):
        first_row = row
        for values in map(np.atleast_2d, feature.compute(block, voxels)):
            matrix[row : row + len(values)] = values
            row += len(values)
        if row - first_row != column_count:
            raise ValueError(
                f"{feature}: compute gave {row - first_row} columns; expected the {column_count} that "
                "columns names"
            )
    return matrix
