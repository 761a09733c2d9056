"""The coordinate space and the grid in which passes run."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from chunkseg.geometry import IDENTITY, Grid, Transform
from chunkseg.models.atlas import Atlas
from chunkseg.models.recipe import Recipe
from chunkseg.preprocessing.alignment import RegisteredSubject, create_symmetric_grid

# The space "adaptive" keeps the scan's own voxels within these limits, which augmentation covers.
MAX_TILT_DEGREES = 40.0
TYPICAL_HEAD_SCALE, MAX_LOG_SCALE_DIFFERENCE = 0.93, 0.14  # ICBM 152 is larger than the average head


@dataclass(frozen=True)
class WorkingSpace:
    """The world space of a recipe's passes, given by its transforms to and from subject and atlas space."""

    to_subject: Transform
    to_atlas: Transform
    from_subject: Transform
    from_atlas: Transform

    @classmethod
    def from_registration(cls, subject: RegisteredSubject, recipe: Recipe) -> Self:
        subject_to_atlas = subject.registration.subject_to_atlas
        atlas_to_subject = subject.registration.atlas_to_subject
        if recipe.alignment.space == "atlas":
            return cls(atlas_to_subject, IDENTITY, subject_to_atlas, IDENTITY)
        return cls(IDENTITY, subject_to_atlas, IDENTITY, atlas_to_subject)


def create_working_grid(subject: RegisteredSubject, recipe: Recipe, atlas: Atlas, spacing_mm: float) -> Grid:
    """Return an isotropic grid with canonical axes over the scan, or for the space "atlas" over the atlas."""
    scan_grid = subject.preprocessed.grid
    if recipe.alignment.space == "atlas":
        return create_symmetric_grid(atlas, spacing_mm)
    if recipe.alignment.space == "subject" or len(scan_grid.axes) < 3:
        return scan_grid.to_canonical().with_spacing(spacing_mm)
    # The axes follow the rotation in the polar decomposition of the linear registration.
    left, stretches, right = np.linalg.svd(subject.registration.atlas_to_subject.matrix[:3, :3])
    if recipe.alignment.space == "adaptive":
        relative_size = np.cbrt(stretches.prod()) / TYPICAL_HEAD_SCALE
        if abs(np.log(relative_size)) > MAX_LOG_SCALE_DIFFERENCE:
            spacing_mm *= relative_size
        canonical_grid = scan_grid.to_canonical()
        tilt_cosine = (np.trace(canonical_grid.direction.T @ (left @ right)[:, ::-1]) - 1) / 2
        if tilt_cosine > np.cos(np.radians(MAX_TILT_DEGREES)):
            return canonical_grid.with_spacing(spacing_mm)
    affine = np.eye(4)
    affine[:3, :3] = (left @ right)[:, ::-1] * spacing_mm
    unit_grid = Grid((1, 1, 1), affine)
    corners = unit_grid.world_to_index(scan_grid.compute_corners())
    return unit_grid.derive_grid(np.ceil(np.ptp(corners, axis=0)) + 1, corners.min(axis=0))
