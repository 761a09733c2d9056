"""Similarity metrics of paired intensities in [0, 1]. Pairs whose moving value is NaN are ignored."""

import math
from typing import Literal

import numpy as np

from chunkseg.jit import compile_kernel

SimilarityMetric = Literal["nmi", "correlation"]

BASELINE_SIMILARITY: dict[SimilarityMetric, float] = {"nmi": 1.0, "correlation": 0.0}
"""The value of each metric for independent images."""

MIN_PAIR_COUNT = 32
MIN_VARIANCE = 1e-8
MIN_PROBABILITY = 1e-10
MIN_LOG_PROBABILITY = -23.0


@compile_kernel(fastmath={"contract"})
def compute_normalised_mutual_information(
    fixed: np.ndarray, moving: np.ndarray, bin_count: int, derivatives: np.ndarray
) -> tuple[float, int]:
    """Compute (H(fixed) + H(moving)) / H(fixed, moving), after Studholme et al., and its derivatives.

    Parameters
    ----------
    fixed, moving : (N,) ndarray of float32
        Intensities. A quadratic B-spline spreads each moving value over three bins.
    bin_count : int
        Number of histogram bins per image.
    derivatives : (N,) ndarray of float32
        Receives the derivative of the metric with respect to each moving value, times `pair_count`.

    Returns
    -------
    nmi : float
        The metric, or 1 with fewer than `MIN_PAIR_COUNT` valid pairs.
    pair_count : int
        Number of valid pairs, or 0 with fewer than `MIN_PAIR_COUNT`.
    """
    column_count = bin_count + 2  # the spline reaches one bin beyond each end
    last_bin, zero, half, one = np.float32(bin_count - 1), np.float32(0), np.float32(0.5), np.float32(1)
    first_bins = np.empty(len(fixed), np.uint32)
    fractions = derivatives  # shares its memory until the last loop
    for i in range(len(fixed)):
        position = (zero if np.isnan(moving[i]) else moving[i]) * last_bin + half
        first_bins[i] = np.int32(fixed[i] * last_bin + half) * column_count + np.int32(position)
        fractions[i] = position - np.floor(position)

    joint = np.zeros(bin_count * column_count)
    pair_count = 0
    for i in range(len(fixed)):
        if not np.isnan(moving[i]):
            fraction, first_bin = fractions[i], np.uint64(first_bins[i])
            lower_weight = half * (one - fraction) * (one - fraction)
            upper_weight = half * fraction * fraction
            joint[first_bin] += lower_weight
            joint[first_bin + np.uint64(1)] += one - lower_weight - upper_weight
            joint[first_bin + np.uint64(2)] += upper_weight
            pair_count += 1
    if pair_count < MIN_PAIR_COUNT:
        derivatives[:] = 0
        return 1.0, 0

    fixed_marginal, moving_marginal = np.zeros(bin_count), np.zeros(column_count)
    for row in range(bin_count):
        for column in range(column_count):
            fixed_marginal[row] += joint[row * column_count + column]
            moving_marginal[column] += joint[row * column_count + column]
    joint_entropy = _compute_entropy_in_place(joint, pair_count)
    fixed_entropy = _compute_entropy_in_place(fixed_marginal, pair_count)
    moving_entropy = _compute_entropy_in_place(moving_marginal, pair_count)
    nmi = (fixed_entropy + moving_entropy) / joint_entropy

    log_joint, log_moving = joint, moving_marginal
    bin_derivatives = np.empty(bin_count * column_count, np.float32)
    for row in range(bin_count):
        for column in range(column_count):
            index = row * column_count + column
            bin_derivatives[index] = (nmi * log_joint[index] - log_moving[column]) * last_bin / joint_entropy
    for i in range(len(fixed)):
        fraction, first_bin = fractions[i], np.uint64(first_bins[i])
        centre = bin_derivatives[first_bin + np.uint64(1)]
        lower_term = (one - fraction) * (centre - bin_derivatives[first_bin])
        upper_term = fraction * (bin_derivatives[first_bin + np.uint64(2)] - centre)
        derivative = lower_term + upper_term
        derivatives[i] = zero if np.isnan(moving[i]) else derivative
    return nmi, pair_count


@compile_kernel()
def _compute_entropy_in_place(histogram: np.ndarray, total_count: int) -> float:
    """Return the entropy of `histogram`, and overwrite its counts with log probabilities."""
    entropy = 0.0
    for index in range(len(histogram)):
        probability = histogram[index] / total_count
        histogram[index] = math.log(probability) if probability > MIN_PROBABILITY else MIN_LOG_PROBABILITY
        entropy -= probability * histogram[index]
    return entropy


@compile_kernel(fastmath={"contract", "reassoc"})
def compute_correlation(fixed: np.ndarray, moving: np.ndarray, derivatives: np.ndarray) -> tuple[float, int]:
    """Compute the Pearson correlation of `fixed` and `moving`, and its derivatives.

    Parameters
    ----------
    fixed, moving : (N,) ndarray of float32
        Intensities.
    derivatives : (N,) ndarray of float32
        Receives the derivative of the correlation with respect to each moving value, times `pair_count`.

    Returns
    -------
    correlation : float
        The metric.
    pair_count : int
        Number of valid pairs. Both results are 0 for constant values, or fewer than `MIN_PAIR_COUNT` pairs.
    """
    pair_count = 0
    fixed_sum = moving_sum = fixed_square_sum = moving_square_sum = product_sum = 0.0
    for i in range(len(fixed)):
        is_valid = not np.isnan(moving[i])
        fixed_value = np.float64(fixed[i]) if is_valid else 0.0
        moving_value = np.float64(moving[i]) if is_valid else 0.0
        pair_count += is_valid
        fixed_sum += fixed_value
        moving_sum += moving_value
        fixed_square_sum += fixed_value * fixed_value
        moving_square_sum += moving_value * moving_value
        product_sum += fixed_value * moving_value
    fixed_mean, moving_mean = fixed_sum / pair_count, moving_sum / pair_count
    fixed_variance = fixed_square_sum / pair_count - fixed_mean * fixed_mean
    moving_variance = moving_square_sum / pair_count - moving_mean * moving_mean
    covariance = product_sum / pair_count - fixed_mean * moving_mean
    if pair_count < MIN_PAIR_COUNT or min(fixed_variance, moving_variance) < MIN_VARIANCE:
        derivatives[:] = 0
        return 0.0, 0
    scale, regression_slope = 1 / math.sqrt(fixed_variance * moving_variance), covariance / moving_variance
    for i in range(len(fixed)):
        residual = fixed[i] - fixed_mean - regression_slope * (moving[i] - moving_mean)
        derivatives[i] = 0.0 if np.isnan(moving[i]) else scale * residual
    return covariance * scale, pair_count
