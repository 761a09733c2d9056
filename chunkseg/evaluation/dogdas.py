"""Skull segmentation by mathematical morphology (Dogdas et al. 2005), the skull paper's baseline."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from chunkseg.errors import SubjectError
from chunkseg.filters.distance import dilate_mask, erode_mask
from chunkseg.filters.regions import fill_holes, keep_large_components
from chunkseg.geometry import Image


class StructuringElement(NamedTuple):
    """Repeated dilations with the six-neighbour cross and with the 3³ cube."""

    cross_count: int
    cube_count: int


CUBE = StructuringElement(0, 1)
OCTAGON_2 = StructuringElement(2, 2)
OCTAGON_4 = StructuringElement(4, 4)
PADDING_VOXELS = sum(OCTAGON_4) + 1
SCALP_MM = 7.0
OPENING_MM = 20.0  # wider than any opening of the skull, such as the foramen magnum
SULCUS_MM = 8.0


def segment_skull_dogdas(t1: Image, brain_mask: np.ndarray) -> np.ndarray:
    """Return the mask between the outer and the inner skull surface. `t1` must have voxels of 1 mm."""
    if not np.allclose(t1.grid.spacing[list(t1.grid.axes)], 1, atol=0.15):
        raise ValueError(f"t1 must have voxels of 1 mm, got {t1.grid.spacing.round(2)}")
    values = t1.array
    non_brain_values = values[~brain_mask & (values > 0)]
    if not (non_brain_values.size and brain_mask.any()):
        raise SubjectError(
            "Dogdas's method needs a brain and the head around it. Give a T1 that is not stripped."
        )
    skull_threshold = non_brain_values.mean(dtype=float)
    scalp_intensity = non_brain_values[non_brain_values >= skull_threshold].mean(dtype=float)

    # Padding keeps the closings from touching the border. The head ends with the image, so surfaces close.
    padding = [(PADDING_VOXELS, PADDING_VOXELS) if length > 1 else (0, 0) for length in values.shape]
    image_box = tuple(slice(before, before + n) for (before, _), n in zip(padding, values.shape, strict=True))
    bright_mask = np.pad(values >= (skull_threshold + scalp_intensity) / 2, padding, "edge")
    filled_mask = _erode_mask(fill_holes(_dilate_mask(bright_mask, OCTAGON_2)), OCTAGON_2)
    scalp_mask = np.pad(keep_large_components(filled_mask[image_box]), padding)
    outer_limit = _dilate_mask(_erode_mask(scalp_mask, StructuringElement(0, 12)), StructuringElement(0, 10))
    dark_mask = np.pad(values < skull_threshold, padding)
    dilated_brain = _dilate_mask(np.pad(brain_mask, padding), CUBE)

    outer_skull = keep_large_components((dark_mask | _dilate_mask(dilated_brain, CUBE)) & outer_limit)
    outer_skull = _erode_mask(_dilate_mask(outer_skull, OCTAGON_4), OCTAGON_4) & outer_limit

    inner_skull = (outer_skull & ~dark_mask) | dilated_brain
    inner_skull = _dilate_mask(_erode_mask(inner_skull, OCTAGON_4), OCTAGON_4) | _erode_mask(
        outer_skull, OCTAGON_4
    )

    # Each surface encloses the next with a gap of at least one voxel.
    inner_skull = (inner_skull & _erode_mask(outer_skull, CUBE)) | dilated_brain
    return ((outer_skull | _dilate_mask(inner_skull, CUBE)) & ~inner_skull)[image_box]


def estimate_brain_from_prior(t1: Image, bone_prior: np.ndarray, depth_mm: np.ndarray) -> np.ndarray:
    """Return the tissue in the cavity that `bone_prior` encloses. Deep tissue in `t1` must be about 1."""
    spacing = t1.grid.spacing
    non_bone_mask = (bone_prior < 0.2) & (depth_mm > SCALP_MM)
    cavity = dilate_mask(
        keep_large_components(erode_mask(non_bone_mask, spacing, OPENING_MM)), spacing, OPENING_MM
    )
    tissue_mask = cavity & (t1.array > 0.6)
    return fill_holes(erode_mask(dilate_mask(tissue_mask, spacing, SULCUS_MM), spacing, SULCUS_MM))


def _dilate_mask(mask: np.ndarray, element: StructuringElement) -> np.ndarray:
    if element.cross_count:
        mask = ndimage.binary_dilation(mask, iterations=element.cross_count)
    return ndimage.maximum_filter(mask, 2 * element.cube_count + 1, mode="constant")


def _erode_mask(mask: np.ndarray, element: StructuringElement) -> np.ndarray:
    return ~_dilate_mask(~mask, element)
