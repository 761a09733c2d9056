"""The interface of a fitted classifier."""

from collections.abc import Hashable
from typing import Protocol

import numpy as np

Arrays = dict[str, np.ndarray]


class Classifier(Hashable, Protocol):
    """A fitted classifier. It is thread-safe and, unless it is on a GPU, picklable."""

    @property
    def n_features(self) -> int: ...

    @property
    def n_classes(self) -> int: ...

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Predict the class probabilities of N voxels.

        Parameters
        ----------
        features : (n_features, N) ndarray
            One column per voxel.

        Returns
        -------
        (n_classes, N) ndarray of float32
            A new C-contiguous array. On the CPU, a voxel's result is the same in any batch, bit for bit.
        """

    def to_arrays(self) -> Arrays:
        """Return the arrays from which the class's `from_arrays` restores the classifier."""


def validate_features(features: np.ndarray, n_features: int) -> np.ndarray:
    """Check the shape of `features` for the kernels, which do not check bounds, and convert it to float32."""
    if features.ndim != 2 or len(features) != n_features:
        raise ValueError(
            f"features has shape {features.shape}; expected one row for each of {n_features} features"
        )
    return np.ascontiguousarray(features, np.float32)
