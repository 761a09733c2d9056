"""Calibration of a classifier's log-odds: the decision threshold and Platt's slope."""

import numpy as np

from chunkseg.metrics import compute_dice, compute_mcc
from chunkseg.training.training_set import TrainingSet

THRESHOLDS = np.linspace(-4, 4, 161)
SLOPES = np.arange(1, 6.1, 0.5)
SMOOTHING_RADIUS = 3  # in thresholds


def fit_platt_slope(logits: np.ndarray, training_set: TrainingSet) -> float:
    """Return the factor that turns an SVM's decision values `logits` into log-odds (Platt scaling)."""
    margins = np.where(training_set.classes > 0, logits, -logits)
    log_losses = [(training_set.weights * np.logaddexp(0, -slope * margins)).sum() for slope in SLOPES]
    return float(SLOPES[np.argmin(log_losses)])


def select_threshold(logits: np.ndarray, training_set: TrainingSet, metric: str) -> float:
    """Return the threshold on `logits` that maximises the subjects' mean `metric`, "dice" or "mcc".

    Samples are weighted by the number of candidate voxels that they represent.
    """
    is_foreground, subject_indices = training_set.classes > 0, training_set.subject_indices
    shape = (2, subject_indices.max() + 1, len(THRESHOLDS) + 1)
    bin_indices = np.ravel_multi_index(
        (is_foreground, subject_indices, np.searchsorted(THRESHOLDS, logits)), shape
    )
    cumulative = np.bincount(bin_indices, training_set.weights, np.prod(shape)).reshape(shape).cumsum(axis=2)
    tn, fn = cumulative[..., :-1]
    fp, tp = cumulative[..., -1:] - cumulative[..., :-1]
    scores = compute_dice(tp, fp, fn) if metric == "dice" else compute_mcc(tp, fp, fn, tn)
    # Sampling noise makes the curve jagged.
    padded_means = np.pad(scores.mean(axis=0), SMOOTHING_RADIUS, "edge")
    smoothed = np.convolve(padded_means, np.ones(2 * SMOOTHING_RADIUS + 1), "valid")
    return float(np.median(THRESHOLDS[smoothed == smoothed.max()]).round(2))
