"""The interface between the prediction loop and whatever classifies a block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from chunkseg.execution.chunking import ChunkBounds
from chunkseg.geometry import Grid
from chunkseg.inference.pass_plan import BlockSpec
from chunkseg.models.pass_config import PassConfig


@dataclass(frozen=True)
class BlockPrediction:
    """The outputs of a predictor on the core of one block.

    Attributes
    ----------
    probabilities
        Uint8 in units of 1 / `PROBABILITY_SCALE`, with 0 outside the candidates. The first axis holds the
        recipe's classes, without the background. A predictor with several classifiers concatenates theirs.
    hounsfield
        Int16 CT values of shape (z, y, x), with air outside the candidates, if the recipe predicts them.
    """

    probabilities: np.ndarray
    hounsfield: np.ndarray | None = None


class Predictor(Protocol):
    """Maps a block of channels, with its halo, to class probabilities.

    It is sent to each worker once, so it must be picklable, and is called from several threads. Its result
    for a voxel must not depend on the option `chunk`.
    """

    @property
    def key(self) -> str:
        """A hash of all that determines the probabilities, apart from the subject: settings and weights."""

    @property
    def pass_config(self) -> PassConfig:
        """The pass, which gives the spacing, the candidates and the component filter."""

    @property
    def block_spec(self) -> BlockSpec:
        """The ordered input channels, the halo, the grid and its chunks."""

    @property
    def predicts_hounsfield(self) -> bool:
        """Whether its predictions have CT values."""

    def predict_probabilities(
        self, block: np.ndarray, bounds: ChunkBounds, candidate_mask: np.ndarray, grid: Grid
    ) -> BlockPrediction:
        """Predict the core of one block.

        Parameters
        ----------
        block
            Float32 values of `block_spec.channels` on `bounds.padded_box`, of shape (channel_count, z, y, x).
        bounds
            The position of the block in `grid`.
        candidate_mask
            The voxels to classify, of shape (z, y, x). It is False in the halo, and may be empty.
        grid
            The working grid.

        Returns
        -------
        BlockPrediction
        """


def merge_class_probabilities(
    probabilities: np.ndarray, class_names: Sequence[str], merged_classes: Sequence[str]
) -> None:
    """Add the float `probabilities` of `merged_classes` to the first of them and zero the rest, in place."""
    for name in merged_classes[1:]:
        probabilities[class_names.index(merged_classes[0])] += probabilities[class_names.index(name)]
        probabilities[class_names.index(name)] = 0
