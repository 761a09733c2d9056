"""The meaning of each channel of a training volume, and of each output of a network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ChannelLayout:
    """Channel indices and output counts of a network pass.

    Attributes
    ----------
    input_count : int
        The number of input channels.
    class_count : int
        The number of classes, without the background.
    regions : sequence of sequence of int
        The class indices (from 1) of each region whose Dice is optimised.
    normalisation : str
        The recipe's `alignment.standardise`, which augmentation inverts.
    image_indices : mapping of str to sequence of int
        For each modality, the index of its channel and of its mirror image, if that is an input.
    validity_indices : mapping of str to int
        The index of `valid.<modality>`, for the modalities that have that input.
    optional : sequence of str
        The modalities that a subject may lack.
    position_indices : mapping of str to int
        The index of `position.<axis>` for each axis that is an input.
    has_hounsfield : bool
        Whether the last output is the CT value, in units of `HOUNSFIELD_UNIT`.
    """

    input_count: int
    class_count: int
    regions: Sequence[Sequence[int]]
    normalisation: str
    image_indices: Mapping[str, Sequence[int]]
    validity_indices: Mapping[str, int] = field(default_factory=dict)
    optional: Sequence[str] = ()
    position_indices: Mapping[str, int] = field(default_factory=dict)
    has_hounsfield: bool = False

    @property
    def output_count(self) -> int:
        return 1 + self.class_count + self.has_hounsfield


@dataclass(frozen=True)
class TrainingVolume:
    """One subject on the working grid.

    Attributes
    ----------
    array : array-like, shape (channel, z, y, x)
        The inputs, then the class index (negative where unknown), then the CT in HU if the layout has it
        (NaN where unknown). Anything that can be sliced: a Zarr array, a NumPy array or a tensor.
    foreground_indices : ndarray, shape (n, 3)
        A sample of the voxels of each class.
    weight : float
        The relative probability of drawing a patch from this subject.
    """

    array: Any
    foreground_indices: np.ndarray
    weight: float = 1.0


HOUNSFIELD_UNIT = 1000.0
POSITION_UNIT_MM = 60.0
