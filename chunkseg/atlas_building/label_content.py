"""Whether the label images of a cohort are skull masks, for a command that has no recipe to say so."""

from collections.abc import Sequence

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Image
from chunkseg.preprocessing.ground_truth import ingest_label_images
from chunkseg.storage.serialisation import compute_hash
from chunkseg.storage.volume import Pyramid

SAMPLE_SIZE = 15
MIN_VOXEL_COUNT = 10
# Adult skulls have a width of 37 to 45 mm and a solidity of 0.1 to 0.2; gliomas up to 22 mm, and above 0.5.
MIN_SKULL_WIDTH_MM = 24.0
MAX_SKULL_SOLIDITY = 0.45
UNIT_ELLIPSOID_SIZE_BY_DIMENSIONS = {2: 4 * np.pi, 3: 4 / 3 * np.pi * 5**1.5}
"""The area or volume of a solid ellipsoid whose points have a standard deviation of 1 along each axis."""


def has_non_skull_labels(context: ExecutionContext, subjects: Sequence[Subject]) -> bool:
    """Return whether most readable label images in a fixed sample of `subjects` are not skull masks."""
    labelled_subjects = [subject for subject in subjects if "label" in subject.scans]
    sample = sorted(labelled_subjects, key=lambda subject: compute_hash(subject.name))[:SAMPLE_SIZE]
    pyramids = ingest_label_images(context, sample)
    skull_count = context.run_task("inspect-labels", _count_skull_masks, pyramids) if pyramids else 0
    return 2 * skull_count < len(pyramids)


def is_skull_mask(labels: Image) -> bool:
    """Return whether the foreground of `labels` is a hollow shape as wide as a head.

    The width is the second largest standard deviation along the principal axes. The solidity is the size of
    the foreground relative to that of the ellipsoid with the same standard deviations.
    """
    axes = list(labels.grid.axes)
    points = labels.grid.index_to_world(np.argwhere(labels.array))
    if len(points) < MIN_VOXEL_COUNT or len(axes) < 2:
        return False
    variances = np.linalg.eigvalsh(np.cov(points.T))[::-1][: len(axes)]
    deviations_mm = np.sqrt(np.maximum(variances, 0))
    foreground_size = len(points) * labels.grid.spacing[axes].prod()
    ellipsoid_size = UNIT_ELLIPSOID_SIZE_BY_DIMENSIONS[len(axes)] * deviations_mm.prod()
    return bool(
        deviations_mm[1] >= MIN_SKULL_WIDTH_MM and foreground_size <= MAX_SKULL_SOLIDITY * ellipsoid_size
    )


def _count_skull_masks(pyramids: Sequence[Pyramid]) -> int:
    return sum(is_skull_mask(pyramid.select_level(2.0).load()) for pyramid in pyramids)
