"""Segmentation metrics: overlap, distances, and the best threshold of a score.

`tp`, `fp`, `fn` and `tn` are counts of true positives, false positives, false negatives and true negatives.
They may be scalars or arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.filters.distance import compute_distance
from chunkseg.filters.regions import compute_bounding_box


def compute_dice(tp: ArrayLike, fp: ArrayLike, fn: ArrayLike) -> Any:
    """Return the Dice coefficient of the counts `tp`, `fp` and `fn`. It is 1 for two empty masks."""
    return compute_jaccard(np.multiply(tp, 2.0), fp, fn)


def compute_jaccard(tp: ArrayLike, fp: ArrayLike, fn: ArrayLike) -> Any:
    """Return the Jaccard index of the counts `tp`, `fp` and `fn`. It is 1 for two empty masks."""
    union = np.add(tp, fp, dtype=float) + np.asarray(fn)
    return np.divide(tp, union, out=np.ones_like(union), where=union > 0)[()]


def compute_mcc(tp: ArrayLike, fp: ArrayLike, fn: ArrayLike, tn: ArrayLike) -> Any:
    """Return the Matthews correlation coefficient of the counts `tp`, `fp`, `fn` and `tn`.

    If either mask is empty or full, it is 1 for equal masks, and otherwise 0.
    """
    tp, fp, fn, tn = np.array(np.broadcast_arrays(tp, fp, fn, tn), float)  # the product overflows int64
    denominator = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    degenerate_value = np.array(fp + fn == 0, float)
    return np.divide(tp * tn - fp * fn, denominator, out=degenerate_value, where=denominator > 0)[()]


def compute_metrics(
    prediction: np.ndarray, ground_truth: np.ndarray, spacing: Sequence[float]
) -> dict[str, float]:
    """Compute the overlap and distance metrics of two masks.

    Parameters
    ----------
    prediction, ground_truth : (Z, Y, X) ndarray of bool
        Masks on the same grid.
    spacing : sequence of float
        Voxel size along z, y and x, in mm. Distances are between voxel centres.

    Returns
    -------
    dict of str to float
        `dice`, `jaccard`, `mcc`, `tp`, `fp`, `fn`, `tn`, and:

        - `volume_ratio`: predicted volume over true volume.
        - `rms_mm`: root of the mean of the two directed mean squared distances, over all foreground voxels
          (Sjölund et al.).
        - `within_3mm`: fraction of ground-truth voxels less than 3 mm from a predicted voxel.
        - `hd95_mm`: the larger of the two directed 95th percentiles of the distances between surfaces. A
          surface voxel shares a face with the background or with the edge of the image; a slice has only its
          four in-plane edges.

    Notes
    -----
    Two empty masks agree perfectly. If exactly one is empty, `within_3mm` is 0, and `rms_mm` and `hd95_mm`
    are the image's diagonal, so that the subject worsens a mean instead of dropping out of it (the rule of
    BraTS). If only `ground_truth` is empty, `volume_ratio` is NaN.
    """
    masks = _MaskPair.from_masks(prediction, ground_truth, spacing)
    predicted_count, true_count = np.count_nonzero(masks.prediction), np.count_nonzero(masks.ground_truth)
    tp = np.count_nonzero(masks.prediction & masks.ground_truth)
    fp, fn = predicted_count - tp, true_count - tp
    tn = prediction.size - tp - fp - fn

    rms_mm, hd95_mm, within_3mm, volume_ratio = 0.0, 0.0, 1.0, 1.0  # for two empty masks
    if predicted_count and true_count:
        to_truth, to_prediction = masks.compute_directed_distances()
        mean_square_to_truth = np.square(to_truth.outside_mm).sum() / predicted_count
        mean_square_to_prediction = np.square(to_prediction.outside_mm).sum() / true_count
        rms_mm = np.sqrt((mean_square_to_truth + mean_square_to_prediction) / 2)
        within_3mm = (tp + np.count_nonzero(_round_distances(to_prediction.outside_mm) < 3)) / true_count
        hd95_mm = max(np.percentile(to_truth.surface_mm, 95), np.percentile(to_prediction.surface_mm, 95))
        volume_ratio = predicted_count / true_count
    elif predicted_count or true_count:
        rms_mm = hd95_mm = float(np.linalg.norm(np.multiply(prediction.shape, spacing)[masks.axes]))
        within_3mm, volume_ratio = 0, 0 if true_count else np.nan
    return {
        "dice": float(compute_dice(tp, fp, fn)),
        "jaccard": float(compute_jaccard(tp, fp, fn)),
        "mcc": float(compute_mcc(tp, fp, fn, tn)),
        "tp": int(tp),
        "fp": int(fp),
        "fn": int(fn),
        "tn": int(tn),
        "volume_ratio": float(volume_ratio),
        "rms_mm": float(rms_mm),
        "within_3mm": float(within_3mm),
        "hd95_mm": float(hd95_mm),
    }


def compute_distance_histogram(
    prediction: np.ndarray, ground_truth: np.ndarray, spacing: Sequence[float], edges_mm: ArrayLike
) -> np.ndarray:
    """Count the ground-truth voxels by their distance to `prediction` (Sjölund et al., Fig. 4).

    Parameters
    ----------
    prediction, ground_truth : (Z, Y, X) ndarray of bool
        Masks on the same grid.
    spacing : sequence of float
        Voxel size along z, y and x, in mm.
    edges_mm : array_like
        Bin edges, as for `numpy.histogram`. Distances to an empty `prediction` are infinite, so end the edges
        with `inf` to count every voxel.

    Returns
    -------
    ndarray of int
        Voxel count of each bin.
    """
    masks = _MaskPair.from_masks(prediction, ground_truth, spacing)
    if masks.prediction.any():
        distances_mm = compute_distance(masks.prediction, masks.spacing, query_mask=masks.ground_truth)
    else:
        distances_mm = np.full(np.count_nonzero(masks.ground_truth), np.inf)
    return np.histogram(_round_distances(distances_mm), np.asarray(edges_mm, float))[0]


def find_best_threshold(
    scores: np.ndarray, ground_truth: np.ndarray, metric: Literal["mcc", "dice"]
) -> tuple[float, float]:
    """Find the threshold on `scores` that maximises `metric`.

    Parameters
    ----------
    scores : ndarray
        Finite scores; higher means foreground.
    ground_truth : ndarray of bool
        True labels, of the same shape.
    metric : {"mcc", "dice"}
        Metric to maximise.

    Returns
    -------
    threshold : float
        Midpoint between two consecutive scores, or a value below all. Select voxels with `>`; `>=` differs
        only if the two scores are adjacent floating-point numbers.
    value : float
        The metric at `threshold`.
    """
    if scores.shape != ground_truth.shape or not scores.size or not np.isfinite(scores).all():
        raise ValueError(
            f"scores (shape {scores.shape}) must be finite, non-empty, "
            f"and of the shape of ground_truth {ground_truth.shape}"
        )
    levels, counts_below = np.unique(np.sort(scores, axis=None), return_index=True)
    positive_scores = np.sort(scores[ground_truth.astype(bool, copy=False)])
    fn = np.searchsorted(positive_scores, levels)
    tp, tn = len(positive_scores) - fn, counts_below - fn
    fp = scores.size - counts_below - tp
    match metric:
        case "mcc":
            values = compute_mcc(tp, fp, fn, tn)
        case "dice":
            values = compute_dice(tp, fp, fn)
        case _:
            raise ValueError(f'metric must be "mcc" or "dice", got {metric!r}')
    best_index = int(np.argmax(values))
    levels = levels.astype(np.result_type(levels, np.float32))
    upper = levels[best_index]
    lower = levels[best_index - 1] if best_index else upper - 1 - abs(upper)
    midpoint = lower + (upper - lower) / 2
    return float(midpoint if midpoint < upper else lower), float(values[best_index])


def _round_distances(distances_mm: np.ndarray) -> np.ndarray:
    """Round away the error of header spacings: three voxels of 0.99999994 mm are not less than 3 mm."""
    return distances_mm.round(4)


@dataclass(frozen=True)
class _DirectedDistances:
    """Distances to another mask: from the voxels outside it, and from the surface voxels to its surface."""

    outside_mm: np.ndarray
    surface_mm: np.ndarray


@dataclass(frozen=True)
class _MaskPair:
    """Two masks, cropped to their joint bounding box. `axes` are the image's axes longer than one voxel."""

    prediction: np.ndarray
    ground_truth: np.ndarray
    spacing: np.ndarray
    axes: np.ndarray

    @classmethod
    def from_masks(cls, prediction: np.ndarray, ground_truth: np.ndarray, spacing: Sequence[float]) -> Self:
        if prediction.shape != ground_truth.shape or prediction.ndim != 3 or len(spacing) != 3:
            raise ValueError(
                f"prediction (shape {prediction.shape}), ground_truth (shape {ground_truth.shape}) and "
                f"spacing (length {len(spacing)}) must describe the same 3D grid"
            )
        union = np.logical_or(prediction, ground_truth)
        box = compute_bounding_box(union) if union.any() else (slice(0, 0),) * 3
        return cls(
            np.array(prediction[box], bool, order="C"),
            np.array(ground_truth[box], bool, order="C"),
            np.array(spacing, float),
            np.flatnonzero(np.array(prediction.shape) > 1),
        )

    def compute_directed_distances(self) -> list[_DirectedDistances]:
        """Return the distances from the prediction to the ground truth, then those in the other direction."""
        masks = self.prediction, self.ground_truth
        surfaces = [self.extract_surface(mask) for mask in masks]
        results = []
        for source, target in (0, 1), (1, 0):
            is_outside = masks[source] & ~masks[target]  # the nearest target voxel is then on the surface
            query_mask = is_outside | surfaces[source]
            distances_mm = compute_distance(surfaces[target], self.spacing, query_mask=query_mask)
            outside_mm = distances_mm[is_outside[query_mask]]
            surface_mm = distances_mm[surfaces[source][query_mask]]
            results.append(_DirectedDistances(outside_mm, surface_mm))
        return results

    def extract_surface(self, mask: np.ndarray) -> np.ndarray:
        """Return the voxels of `mask` that share a face with the background or the edge, along `axes`."""
        interior = mask.copy() if len(self.axes) else np.zeros_like(mask)
        for axis in self.axes:
            interior_planes, mask_planes = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
            interior_planes[1:-1] &= mask_planes[2:] & mask_planes[:-2]
            interior_planes[[0, -1]] = False
        return mask ^ interior
