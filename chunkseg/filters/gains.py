"""Intensity gains between slices and between volumes, by weighted regression (Schmidt et al., steps 2, 8)."""

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.geometry import Image

INLIER_LOG_RATIO = 0.06
"""Scale of the robust weights on a voxel's log ratio between two slices, relative to the slices' own."""
REWEIGHTING_ITERATION_COUNT = 6
SHRINKAGE = 0.1
"""Ridge penalty on the gains. It preserves periods above 11 slices, which are anatomy or bias field."""
MIN_RELATIVE_SUPPORT = 0.05
"""A pair of slices has half reliability at this fraction of the largest pair's inlier weight."""
MIN_RELATIVE_AGREEMENT = 0.6
"""A pair of slices has half reliability at this fraction of the mean inlier fraction."""


def estimate_slice_gains(image: Image, axis: int) -> np.ndarray:
    """Estimate the factors that match the brightness of each slice to that of its neighbours.

    Parameters
    ----------
    image : Image
        MR volume.
    axis : int
        Array axis along which the slices were acquired.

    Returns
    -------
    ndarray of float32
        The factor to multiply each slice by. All are 1 for a blank image or fewer than three slices.
    """
    slices = np.moveaxis(image.array, axis, 0)
    slice_count = len(slices)
    if slice_count < 3 or not slices.max() > 0:
        return np.ones(slice_count, np.float32)
    tissue_threshold = 0.5 * slices[slices >= max(slices.mean(), 0)].mean()
    tissue_mask = slices > tissue_threshold
    log_slices = np.log(np.maximum(slices, 0.1 * tissue_threshold), dtype=np.float32)

    # Edges move from slice to slice, so homogeneous regions have more weight.
    in_plane_axes = [plane_axis for plane_axis in (1, 2) if log_slices.shape[plane_axis] > 1]
    squared_gradient = np.sum(
        [np.gradient(log_slices, axis=plane_axis) ** 2 for plane_axis in in_plane_axes], axis=0
    )
    homogeneity = 1 / (1 + squared_gradient / (np.median(squared_gradient[tissue_mask]) + 1e-6)) ** 2
    log_gains, support = np.zeros((2, slice_count - 1))
    for index, common_tissue in enumerate(tissue_mask[:-1] & tissue_mask[1:]):
        if common_tissue.any():
            log_ratios = (log_slices[index + 1] - log_slices[index])[common_tissue]
            prior_weights = (homogeneity[index] * homogeneity[index + 1])[common_tissue]
            log_gains[index], support[index] = _estimate_log_gain(log_ratios, prior_weights)

    # A ratio mostly reflects anatomy at the ends of the head, and where a boundary lies between two slices.
    slice_weights = (homogeneity**2 * tissue_mask).sum(axis=(1, 2))
    agreement = support / (np.maximum(slice_weights[:-1], slice_weights[1:]) + 1e-9)
    mean_agreement = (agreement * support).sum() / (support.sum() + 1e-9)
    support_reliability = _apply_soft_threshold(support, MIN_RELATIVE_SUPPORT * support.max())
    agreement_reliability = _apply_soft_threshold(agreement, MIN_RELATIVE_AGREEMENT * mean_agreement)
    pair_reliability = support_reliability * agreement_reliability
    reliability = np.minimum(pair_reliability[:-1], pair_reliability[1:])

    # Cumulative gains would drift, so find the smallest corrections that cancel their second differences.
    second_difference = np.diff(np.eye(slice_count), 2, axis=0)
    # Interleaved slices alternate throughout. That pattern is barely penalised, so it extends to unreliable
    # slices too.
    alternation = (-1.0) ** np.arange(slice_count)
    penalty = np.eye(slice_count) - 0.999 * np.outer(alternation, alternation) / slice_count
    normal_matrix = (second_difference.T * reliability) @ second_difference + SHRINKAGE * penalty
    right_hand_side = -second_difference.T @ (reliability * np.diff(log_gains))
    return np.exp(np.linalg.solve(normal_matrix, right_hand_side)).astype(np.float32)


def estimate_symmetric_gain(subject: np.ndarray, template: np.ndarray, mask: np.ndarray) -> float:
    """Estimate the factor that scales the intensities of `subject` to those of `template`.

    Voxels are weighted by their left-right symmetry, so that a lesion has little effect.

    Parameters
    ----------
    subject, template : (Z, Y, X) ndarray
        Intensities in atlas space, with the midline at the centre of the last axis.
    mask : (Z, Y, X) ndarray
        Voxels to fit (above 0.5).

    Returns
    -------
    float
        The factor to multiply `subject` by.

    Raises
    ------
    SubjectError
        If `subject` has no positive voxel in `mask`.
    """
    valid_mask = (mask > 0.5) & (subject > 0)
    values = subject[valid_mask].astype(float)
    mirrored_values = subject[..., ::-1][valid_mask].astype(float)
    template_values = template[valid_mask].astype(float)
    if not template_values.any():
        raise SubjectError("the scan is blank inside the atlas's brain mask. Check that it covers the brain.")
    asymmetry = np.abs(values - mirrored_values) / (values + np.abs(mirrored_values))
    weights = np.exp(-((asymmetry / max(np.median(asymmetry), 0.01)) ** 2))
    return float((weights * values * template_values).sum() / (weights * values * values).sum())


def _apply_soft_threshold(values: np.ndarray, midpoint: float) -> np.ndarray:
    """Map `values` to a sigmoid from 0 to 1 that is 0.5 at `midpoint`."""
    return values**8 / (values**8 + midpoint**8 + 1e-30)


def _estimate_log_gain(log_ratios: np.ndarray, prior_weights: np.ndarray) -> tuple[float, float]:
    """Return the robust weighted mean of `log_ratios`, and the total weight of its inliers."""
    log_gain, weights = 0.0, prior_weights
    for _ in range(REWEIGHTING_ITERATION_COUNT):
        log_gain = (weights * log_ratios).sum() / weights.sum()
        weights = prior_weights / (1 + ((log_ratios - log_gain) / INLIER_LOG_RATIO) ** 2) ** 2
    return float(log_gain), float(weights.sum())
