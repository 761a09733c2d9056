"""The confidence interval of a mean, for summaries and plots."""

import math

import numpy as np


def compute_mean_and_margin(values: np.ndarray) -> tuple[float, float]:
    """Return the mean of the finite `values`, and the half-width of its 95% interval by Student's t."""
    from scipy import stats

    values = values[np.isfinite(values)]
    if len(values) < 2:
        return (float(values[0]) if len(values) else math.nan), math.nan
    return float(values.mean()), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
