"""A Markov random field over a probability map: the alternative to the median root in Schmidt et al."""

import numpy as np

from chunkseg.filters.regions import compute_bounding_box

MIN_PROBABILITY = 1e-3
"""At or below this, a voxel is background regardless of its neighbours, which bounds the region to update."""


def apply_markov_field(probability: np.ndarray, beta: float, iteration_count: int) -> np.ndarray:
    """Label each voxel under an Ising prior, by synchronous mean-field updates.

    Parameters
    ----------
    probability : (Z, Y, X) ndarray
        Probability of the foreground.
    beta : float
        The most that each of the six face neighbours (four in a slice) adds to the log-odds of its label.
    iteration_count : int
        Number of updates, and so the halo in voxels.

    Returns
    -------
    (Z, Y, X) ndarray of bool
        True where the foreground is the more probable label.
    """
    output = np.zeros(probability.shape, bool)
    candidate_mask = probability > MIN_PROBABILITY
    if not candidate_mask.any():
        return output
    box = compute_bounding_box(candidate_mask, margin=1)
    clipped = np.clip(probability[box], MIN_PROBABILITY, 1 - MIN_PROBABILITY).astype(np.float32)
    unary_log_odds = np.where(candidate_mask[box], np.log(clipped / (1 - clipped)), -np.inf)
    log_odds = unary_log_odds
    for _ in range(iteration_count):
        messages = np.float32(beta) * np.tanh(log_odds / 2)
        log_odds = unary_log_odds.copy()
        for axis in range(3):
            axis_log_odds, axis_messages = np.moveaxis(log_odds, axis, 0), np.moveaxis(messages, axis, 0)
            axis_log_odds[1:] += axis_messages[:-1]
            axis_log_odds[:-1] += axis_messages[1:]
    output[box] = log_odds > 0
    return output
