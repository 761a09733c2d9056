"""Bounding boxes, connected components and holes of an in-memory mask."""

import numpy as np
from scipy import ndimage

from chunkseg.geometry import Box


def compute_bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """Return the bounding box of the non-empty 3D `mask` plus `margin` voxels, clipped to the array."""
    axial_projection = np.asarray(mask.any(axis=0))
    projections = mask.any(axis=(1, 2)), axial_projection.any(axis=1), axial_projection.any(axis=0)
    box = []
    for projection, length in zip(projections, mask.shape, strict=True):
        indices = np.flatnonzero(projection)
        box.append(slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, length)))
    return tuple(box)


def keep_large_components(mask: np.ndarray, min_fraction: float = 1.0) -> np.ndarray:
    """Return the 6-connected components of `mask` that have at least `min_fraction` of the largest's size."""
    labels, component_count = ndimage.label(mask)
    if component_count < 2:
        return mask
    sizes = np.bincount(labels[mask])
    return (sizes >= min_fraction * sizes.max())[labels]


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill the background of `mask` that is not connected to a corner, in each plane along each axis.

    Unlike `scipy.ndimage.binary_fill_holes`, this also fills a cavity that the edge of the image cuts open,
    and one with a narrow opening.

    Parameters
    ----------
    mask : (Z, Y, X) ndarray of bool
        Volume or slice.

    Returns
    -------
    (Z, Y, X) ndarray of bool
        Filled copy of `mask`.
    """
    in_plane_structure = ndimage.generate_binary_structure(3, 1)
    in_plane_structure[[0, 2]] = False
    output = mask.copy()
    for axis in range(3):
        planes = np.moveaxis(output, axis, 0)
        if min(planes.shape[1:]) > 1:
            labels, component_count = ndimage.label(~planes, in_plane_structure)
            corner_labels = labels[:, [0, 0, -1, -1], [0, -1, 0, -1]]
            is_hole = np.ones(component_count + 1, bool)
            is_hole[corner_labels] = False
            planes |= is_hole[labels]
    return output
