"""An approximate brain mask and tissue classes from one T1, accurate enough to average into an atlas."""

import numpy as np
from scipy import ndimage

from chunkseg.filters.distance import compute_distance
from chunkseg.geometry import Image

TISSUE_NAMES = ("csf", "gm", "wm")
INITIAL_QUANTILES = (0.05, 0.4, 0.85)
KMEANS_ITERATION_COUNT = 10

MIN_BRAIN_DEPTH_MM = 6
SEPARATION_RADIUS_MM = 5
"""Erosion that disconnects the brain from the scalp."""
DILATION_RADIUS_MM = 16
EROSION_RADIUS_MM = 9
"""The dilation and this erosion undo the separation and close the sulci."""


def compute_brain_mask(t1: Image, depth_mm: np.ndarray) -> np.ndarray:
    """Compute a brain mask by thresholding and morphology.

    Parameters
    ----------
    t1 : Image
        T1-weighted volume or slice of a whole head.
    depth_mm : ndarray
        Signed depth below the scalp, on the grid of `t1`.

    Returns
    -------
    ndarray of bool
        The largest component of brain intensity, with its sulci and ventricles filled.
    """

    def dilate(mask: np.ndarray, radius_mm: float) -> np.ndarray:
        # Not `dilate_mask`, whose tolerance would move voxels relative to the subjects of stored atlases.
        return compute_distance(mask, t1.grid.spacing, limit_mm=radius_mm + 1) <= radius_mm

    brain_intensity = np.median(t1.array[depth_mm > 0.4 * depth_mm.max()])
    has_brain_intensity = (t1.array > 0.6 * brain_intensity) & (t1.array < 1.6 * brain_intensity)
    tissue_mask = has_brain_intensity & (depth_mm > MIN_BRAIN_DEPTH_MM)
    labels, _ = ndimage.label(~dilate(~tissue_mask, SEPARATION_RADIUS_MM))
    largest_label = 1 + np.argmax(np.bincount(labels.ravel(), minlength=2)[1:])
    dilated_mask = dilate(labels == largest_label, DILATION_RADIUS_MM)
    filled_mask = ndimage.binary_fill_holes(dilated_mask.squeeze()).reshape(dilated_mask.shape)
    return ~dilate(~filled_mask, EROSION_RADIUS_MM)


def classify_tissues(t1: np.ndarray, brain_mask: np.ndarray) -> np.ndarray:
    """Classify the brain's voxels by k-means on their intensities.

    Parameters
    ----------
    t1 : (Z, Y, X) ndarray
        T1-weighted intensities.
    brain_mask : (Z, Y, X) ndarray of bool
        Voxels to classify.

    Returns
    -------
    (3, Z, Y, X) ndarray of bool
        One mask for each of `TISSUE_NAMES`.
    """
    sorted_values = np.sort(t1[brain_mask])
    means = np.quantile(sorted_values, INITIAL_QUANTILES)
    for _ in range(KMEANS_ITERATION_COUNT):
        thresholds = (means[1:] + means[:-1]) / 2
        clusters = np.split(sorted_values, np.searchsorted(sorted_values, thresholds))
        means = np.array(
            [cluster.mean() if len(cluster) else mean for cluster, mean in zip(clusters, means, strict=True)]
        )
    class_indices = np.arange(len(TISSUE_NAMES))[:, None, None, None]
    return (np.digitize(t1, thresholds) == class_indices) & brain_mask
