"""Perceptrons and support-vector machines, as weights for the dense kernels."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from chunkseg.classifiers import dense_kernels
from chunkseg.classifiers.base import Arrays, validate_features


class DenseNetwork:
    """Fully connected layers with ReLU activations, and a final softmax. A linear SVM has one layer.

    Parameters
    ----------
    scaling : (2, n_features) ndarray
        Mean and standard deviation of each feature.
    layers : sequence of (1 + input_count, unit_count) ndarray
        The biases of each layer in the first row, then its weights.

    Raises
    ------
    ValueError
        If the shapes are inconsistent, or a value is not finite.
    """

    def __init__(self, scaling: np.ndarray, layers: Sequence[np.ndarray]) -> None:
        self.scaling, self.layers = scaling, [np.asarray(layer, np.float32) for layer in layers]
        self.mean, self.scale = _unpack_scaling(scaling)
        self._unit_counts = np.array([layer.shape[1] for layer in layers], np.intp)
        self.n_features, self.n_classes = len(self.mean), int(self._unit_counts[-1])
        input_counts = [self.n_features, *self._unit_counts[:-1]]
        for index, (layer, expected_count) in enumerate(zip(layers, input_counts, strict=True)):
            if len(layer) - 1 != expected_count:
                raise ValueError(f"layer {index} has {len(layer) - 1} inputs; expected {expected_count}")
        self._panels = dense_kernels.pack_layers(self.layers)
        if not np.isfinite(self._panels).all():
            raise ValueError("layers contain non-finite weights")
        self._tile_row_count = 2 * (max(*input_counts, self.n_classes) + dense_kernels.PANEL_WIDTH)

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        features = validate_features(features, self.n_features)
        voxel_count = features.shape[1]
        tile = dense_kernels.allocate_tiles(self._tile_row_count)
        logits = dense_kernels.allocate_tiles(self.n_classes, voxel_count)
        dense_kernels.compute_network_logits(
            features, self.mean, self.scale, self._panels, self._unit_counts, tile, logits
        )
        return dense_kernels.apply_softmax(logits, voxel_count)

    def to_arrays(self) -> Arrays:
        layers = {f"layer{index}": layer for index, layer in enumerate(self.layers)}
        return {"scaling": self.scaling, "layers": np.array(len(layers))} | layers

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Restore a network from the output of `to_arrays`."""
        return cls(arrays["scaling"], [arrays[f"layer{index}"] for index in range(int(arrays["layers"]))])

    @classmethod
    def from_weights(cls, scaling: np.ndarray, weights: Sequence[Any], biases: Sequence[Any]) -> Self:
        """Create a network from the `weights` (inputs, units) and `biases` (units,) of each layer."""
        layers = [np.vstack(layer) for layer in zip(biases, weights, strict=True)]
        if layers[-1].shape[1] == 1:  # the logistic function of d is the softmax of (0, d)
            layers[-1] = np.pad(layers[-1], [(0, 0), (1, 0)])
        return cls(scaling, layers)


class RbfSvm:
    """The logistic function of intercept + Σ coefficient · exp(−gamma |x − vector|²), for standardised x.

    The parameter names are the names of the stored arrays.

    Parameters
    ----------
    scaling : (2, n_features) ndarray
        Mean and standard deviation of each feature.
    vectors : (V, n_features) ndarray
        Standardised support vectors.
    coefficients : (V,) ndarray
        Signed dual coefficients.
    intercept, gamma : float
        Offset of the decision value, and width parameter of the kernel.

    Raises
    ------
    ValueError
        If the shapes are inconsistent, or a value is not finite.
    """

    n_classes = 2

    def __init__(
        self,
        scaling: np.ndarray,
        vectors: np.ndarray,
        coefficients: np.ndarray,
        intercept: float,
        gamma: float,
    ) -> None:
        self.scaling, self.vectors, self.coefficients = scaling, vectors, coefficients
        self.intercept, self.gamma = float(intercept), float(gamma)
        self.mean, self.scale = _unpack_scaling(scaling)
        self.n_features = len(self.mean)
        if vectors.shape != (expected_shape := (coefficients.size, self.n_features)):
            raise ValueError(f"vectors has shape {vectors.shape}; expected {expected_shape}")
        self._panels = dense_kernels.pack_layers([self.compute_exponent_layer() * dense_kernels.LOG2_E])
        self._padded_coefficients = dense_kernels.pack_layers([coefficients.reshape(1, -1)]).ravel()
        if not (np.isfinite(self._panels).all() and np.isfinite(coefficients.sum() + intercept)):
            raise ValueError("vectors, coefficients, intercept and gamma must be finite")

    def compute_exponent_layer(self) -> np.ndarray:
        """Return the matrix (2 + n_features, V) that maps (1, x, |x|²) to −gamma |x − vector|²."""
        squared_norms = np.square(self.vectors).sum(axis=1)
        return np.vstack([-squared_norms, 2 * self.vectors.T, np.full(len(self.vectors), -1)]) * self.gamma

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        features = validate_features(features, self.n_features)
        voxel_count = features.shape[1]
        tile = dense_kernels.allocate_tiles(self.n_features + 1)
        logits = dense_kernels.allocate_tiles(self.n_classes, voxel_count)
        dense_kernels.compute_rbf_logits(
            features,
            self.mean,
            self.scale,
            self._panels,
            self._padded_coefficients,
            self.intercept,
            tile,
            logits,
        )
        return dense_kernels.apply_softmax(logits, voxel_count)

    def to_arrays(self) -> Arrays:
        names = "scaling", "vectors", "coefficients", "intercept", "gamma"
        return {name: np.asarray(getattr(self, name)) for name in names}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> Self:
        """Restore an SVM from the output of `to_arrays`."""
        return cls(**arrays)

    @classmethod
    def from_svc(cls, scaling: np.ndarray, svc: Any) -> Self:
        """Convert a binary `sklearn.svm.SVC` that was fitted to features standardised with `scaling`."""
        # LIBSVM orders the vectors by class, so a float32 running sum would grow large and then cancel.
        # Shuffling them, and interleaving the signs by their cumulative magnitude, keeps the sum small.
        coefficients = svc.dual_coef_[0]
        order = np.random.default_rng(0).permutation(len(coefficients))
        shuffled = coefficients[order]
        positive_sums, negative_sums = shuffled.clip(min=0).cumsum(), shuffled.clip(max=0).cumsum()
        cumulative_magnitudes = np.where(shuffled > 0, positive_sums, -negative_sums)
        order = order[np.argsort(cumulative_magnitudes, kind="stable")]
        return cls(scaling, svc.support_vectors_[order], coefficients[order], svc.intercept_[0], svc._gamma)


def _unpack_scaling(scaling: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and the reciprocals of the standard deviations, as float32."""
    mean, standard_deviation = scaling
    if not (mean.ndim == 1 and np.isfinite(mean).all() and (standard_deviation > 0).all()):
        raise ValueError("scaling must have one row of finite means and one of positive standard deviations")
    return mean.astype(np.float32), (1 / standard_deviation).astype(np.float32)
