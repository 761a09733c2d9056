"""scikit-learn's multilayer perceptron with a learning-rate schedule. This module imports scikit-learn."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.neural_network import MLPClassifier

LEARNING_RATE_SCHEDULE = ((0.6, 1.0), (0.25, 0.25), (0.15, 0.04))
"""For each stage, its fraction of the epochs and of the initial learning rate.

At a constant rate, the last batches have too much influence on the weights.
"""


class Perceptron(MLPClassifier):
    """An `MLPClassifier` that trains in float32, with `max_iter` epochs split by `LEARNING_RATE_SCHEDULE`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the samples `X` and their classes `y`, as `MLPClassifier.fit` does."""
        # The filter is set here so that it applies on workers, and is kept: catch_warnings is not
        # thread-safe.
        expected_warnings = "Stochastic Optimizer: Maximum iterations|Got `batch_size`"
        warnings.filterwarnings("ignore", expected_warnings, module="sklearn.neural_network")
        parameters, samples = self.get_params(), np.ascontiguousarray(X, np.float32)
        for stage_index, (epoch_fraction, rate_fraction) in enumerate(LEARNING_RATE_SCHEDULE):
            self.set_params(
                warm_start=stage_index > 0,
                max_iter=max(round(epoch_fraction * parameters["max_iter"]), 1),
                learning_rate_init=rate_fraction * parameters["learning_rate_init"],
            )
            super().fit(samples, y, sample_weight=sample_weight)
        return self.set_params(**parameters)
