"""Registration to the pretrained skull model's atlas, whichever model produced the segmentation.

The BEM surfaces start from this atlas's brain mask, which a user's own atlas need not have.
"""

from functools import cache

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.exporters.subject import ExportSubject
from chunkseg.geometry import Grid
from chunkseg.models.model import PRETRAINED_DIRECTORY, Model
from chunkseg.pipeline import preprocess_subject
from chunkseg.preprocessing.alignment import RegisteredSubject

MAX_UNCOVERED_BRAIN_FRACTION = 0.03


@cache
def load_skull_model() -> Model:
    """Load the pretrained skull model, once per process."""
    return Model.load(PRETRAINED_DIRECTORY / "skull")


def register_to_skull_atlas(context: ExecutionContext, export: ExportSubject) -> RegisteredSubject:
    """Preprocess and register the T1 of `export`, or reuse that result from the workspace of `context`.

    Raises
    ------
    SubjectError
        If the segmented scan is not a T1, or is skull-stripped.
    """
    if export.modality != "t1":
        raise SubjectError(
            f"the skull was segmented in the {export.modality}, but this export requires a t1. "
            "Segment a T1 with --model skull."
        )
    model = load_skull_model()
    registered = preprocess_subject(context, export.subject, model.recipe, model.atlas)
    if registered.preprocessed.is_stripped:
        raise SubjectError("the t1 is skull-stripped. Segment a scan of the whole head.")
    return registered


def compute_field_of_view_mask(grid: Grid, points: np.ndarray) -> np.ndarray:
    """Compute which LPS `points`, of shape (..., 3), lie inside a voxel of `grid`."""
    indices = grid.world_to_index(points)
    return ((indices > -0.5) & (indices < np.subtract(grid.shape, 0.5))).all(axis=-1)
