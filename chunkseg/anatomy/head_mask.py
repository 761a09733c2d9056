"""Head masks of low-resolution MR and CT volumes or slices."""

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.filters.distance import compute_squared_distance, dilate_mask, erode_mask
from chunkseg.filters.regions import compute_bounding_box, fill_holes, keep_large_components
from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.geometry import Image
from chunkseg.geometry.grid import create_box

CLOSING_RADIUS_MM = 7.0
"""Closes the dark openings of a head: the skull where the image cuts it, the nostrils and the ear canals."""
MR_OPENING_RADIUS_MM = 6.0
"""Removes ghosting and the markers of a stereotactic frame."""
CT_OPENING_RADIUS_MM = 3.5
"""Removes the couch, the head rest, an immobilisation mask and the pins of a stereotactic frame."""
MIN_COMPONENT_FRACTION = 0.005
"""A component below this fraction of the largest one's size is noise or a marker."""
MAX_DEPTH_MM = 128.0
MAX_BRAIN_VOLUME_ML = 2300.0
MAX_STRIPPED_DARK_FRACTION = 0.07
"""Up to 4% of the layer below the surface is dark in a skull-stripped scan, and typically 15% in a head."""
MAX_STRIPPED_BACKGROUND_FRACTION = 0.03
"""Limit on the fraction of non-zero voxels around a skull-stripped brain."""
AIR_HU = -1000
MAX_AIR_HU = -300.0


def compute_head_mask(image: Image) -> np.ndarray:
    """Compute the filled mask of the head in an MR image, or of the brain if it is skull-stripped.

    Parameters
    ----------
    image : Image
        MR volume or slice.

    Returns
    -------
    ndarray of bool
        Mask on the grid of `image`.

    Raises
    ------
    SubjectError
        If the image is blank, or contains nothing thick enough to be a head.
    """
    spacing = image.grid.spacing
    smoothed = apply_gaussian_filter(image.array, np.where(spacing < 1.5, 0.8 / spacing, 0))
    tissue_mask = keep_large_components(smoothed > _estimate_air_threshold(smoothed), MIN_COMPONENT_FRACTION)
    filled_mask = _close_and_fill_mask(tissue_mask, spacing, CLOSING_RADIUS_MM)
    return _open_largest_component(filled_mask, spacing, MR_OPENING_RADIUS_MM)


def compute_patient_mask(ct: Image) -> np.ndarray:
    """Compute the mask of the patient in a CT, with internal air and without couch, head rest or frame.

    Parameters
    ----------
    ct : Image
        Volume or slice in Hounsfield units.

    Returns
    -------
    ndarray of bool
        Mask on the grid of `ct`.

    Raises
    ------
    SubjectError
        If the image contains nothing thick enough to be a head.
    """
    spacing = ct.grid.spacing
    non_air_mask = ct.array > MAX_AIR_HU
    # The face consists of thin walls around air, so the opening is smaller than for MR, and the closing
    # larger.
    opened_mask = _open_largest_component(non_air_mask, spacing, CT_OPENING_RADIUS_MM)
    filled_mask = _close_and_fill_mask(opened_mask, spacing, 2 * CLOSING_RADIUS_MM)
    return filled_mask | (non_air_mask & dilate_mask(filled_mask, spacing, CT_OPENING_RADIUS_MM))


def compute_signed_depth(mask: Image) -> np.ndarray:
    """Compute the smoothed signed distance from the surface of `mask`.

    Parameters
    ----------
    mask : Image
        Voxels above 0.5 are inside. The edge of the image is not a surface.

    Returns
    -------
    ndarray of float32
        Distance in mm, positive inside, up to about `MAX_DEPTH_MM` in magnitude.
    """
    is_inside, spacing = mask.array > 0.5, mask.grid.spacing
    distance_to_outside = np.sqrt(compute_squared_distance(~is_inside, spacing, MAX_DEPTH_MM))
    distance_to_inside = np.sqrt(compute_squared_distance(is_inside, spacing, MAX_DEPTH_MM))
    finest_spacing_mm = float(spacing[list(mask.grid.axes)].min())
    # Distances are between voxel centres, and so exceed the distance to the surface between them.
    surface_offset_mm = 0.3 * finest_spacing_mm
    depth_mm = np.where(
        is_inside, distance_to_outside - surface_offset_mm, surface_offset_mm - distance_to_inside
    )
    return apply_gaussian_filter(depth_mm, max(finest_spacing_mm, 1.5) / spacing)


def is_skull_stripped(image: Image, head_mask: np.ndarray) -> bool:
    """Return whether an MR image has a zero background, and no dark skull below its surface.

    Parameters
    ----------
    image : Image
        MR volume or slice.
    head_mask : ndarray of bool
        Result of `compute_head_mask` for `image`.
    """
    spacing = image.grid.spacing
    if head_mask.sum() * image.grid.voxel_ml > MAX_BRAIN_VOLUME_ML:
        return False
    core_mask = erode_mask(head_mask, spacing, 20.0)
    if not core_mask.any():
        return False
    outer_layer_mask = erode_mask(head_mask, spacing, 4.0) & ~core_mask
    is_dark = image.array[outer_layer_mask] < 0.3 * np.median(image.array[core_mask])
    background = image.array[~dilate_mask(head_mask, spacing, 4.0)]
    return bool(
        is_dark.mean() < MAX_STRIPPED_DARK_FRACTION
        and np.count_nonzero(background) < MAX_STRIPPED_BACKGROUND_FRACTION * background.size
    )


def _estimate_air_threshold(values: np.ndarray) -> float:
    """Return an intensity above the background noise, and below scalp that a bias field has darkened."""
    stride = values.size // 50_000 | 1  # odd, so that it does not alias with even row lengths
    samples = values.ravel()[::stride]
    baseline = float(np.percentile(samples, 1))
    samples = np.minimum(samples, np.percentile(samples, 99.5)) - baseline
    is_bright = samples > samples.mean()
    if not is_bright.any():
        raise SubjectError("the scan is blank. Check that the file is the right one, and export it again.")
    tissue_level = float(np.median(samples[is_bright]))
    air_level = float(np.median(samples[samples < 0.4 * tissue_level]))
    return baseline + air_level + 0.2 * (tissue_level - air_level)


def _close_and_fill_mask(mask: np.ndarray, spacing: np.ndarray, radius_mm: float) -> np.ndarray:
    """Dilate `mask` with a ball of `radius_mm`, fill its holes, and erode it again."""
    pad_widths = np.where(np.array(mask.shape) > 1, radius_mm // spacing + 1, 0).astype(int)
    # Edge padding extends a truncated head, and keeps background between a complete head and the edge.
    box = compute_bounding_box(mask, margin=1)
    padded = np.pad(mask[box], np.stack([pad_widths, pad_widths], axis=1), "edge")
    closed = erode_mask(fill_holes(dilate_mask(padded, spacing, radius_mm)), spacing, radius_mm)
    output = np.zeros_like(mask)
    output[box] = closed[create_box(pad_widths, closed.shape - pad_widths)]
    return output


def _open_largest_component(mask: np.ndarray, spacing: np.ndarray, radius_mm: float) -> np.ndarray:
    """Erode `mask` with a ball of `radius_mm`, keep the largest component, and dilate it within `mask`."""
    core_mask = keep_large_components(erode_mask(mask, spacing, radius_mm))
    if not core_mask.any():
        raise SubjectError(
            f"the scan contains nothing thicker than {2 * radius_mm:g} mm, and so no head. "
            "Check its modality and the voxel size in its header."
        )
    return mask & dilate_mask(core_mask, spacing, radius_mm + 2)
