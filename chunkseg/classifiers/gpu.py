"""Prediction on an NVIDIA GPU with CuPy, for the classifiers whose cost is in large matrix products.

Results equal the CPU's up to float32 rounding, which can depend on the GPU and on the size of the batch.
"""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np

from chunkseg.classifiers.base import Arrays, Classifier, validate_features
from chunkseg.classifiers.networks import DenseNetwork, RbfSvm
from chunkseg.classifiers.serialisation import AveragingEnsemble
from chunkseg.errors import UsageError

GPU_BATCH_VOXELS = 2**17
"""The number of voxels to pass in one call, so that transfers and kernel launches are amortised."""

MAX_DEVICE_ARRAY_SIZE = 2**26
"""Limit on the elements of an intermediate array (256 MiB). Larger batches are split."""


@lru_cache(maxsize=32)
def upload_to_gpu(classifier: Classifier) -> Classifier:
    """Return an equivalent of `classifier` that predicts on this host's GPU where that can be faster.

    Parameters
    ----------
    classifier : Classifier
        RBF SVMs and perceptrons are uploaded, also as members of an ensemble. Others stay on the CPU.

    Returns
    -------
    Classifier
        The uploaded classifier, which is cached in this process, or `classifier` itself.

    Raises
    ------
    UsageError
        If CuPy or a GPU is missing.
    """
    cupy = _import_cupy()
    match classifier:
        case AveragingEnsemble():
            return AveragingEnsemble(map(upload_to_gpu, classifier.members))
        case RbfSvm():
            return _GpuRbfSvm(classifier, cupy)
        case DenseNetwork() if len(classifier.layers) > 1:  # a linear SVM costs less than the transfer
            return _GpuNetwork(classifier, cupy)
        case _:
            return classifier


class _GpuClassifier(ABC):
    """Batching, standardisation and softmax. `max_row_count` is the height of the largest intermediate."""

    def __init__(self, classifier: DenseNetwork | RbfSvm, cupy: Any, max_row_count: int) -> None:
        self.n_features, self.n_classes = classifier.n_features, classifier.n_classes
        self._classifier, self._cupy = classifier, cupy
        self._mean, self._scale = (
            self._upload(classifier.mean[:, None]),
            self._upload(classifier.scale[:, None]),
        )
        self._batch_size = max(MAX_DEVICE_ARRAY_SIZE // max(max_row_count, self.n_features), 1)

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        features = validate_features(features, self.n_features)
        probabilities = np.empty((self.n_classes, features.shape[1]), np.float32)
        for start in range(0, features.shape[1], self._batch_size):
            batch = slice(start, start + self._batch_size)
            standardised = (self._upload(features[:, batch]) - self._mean) * self._scale
            logits = self._compute_logits(standardised)
            exponentials = self._cupy.exp(logits - logits.max(axis=0))
            probabilities[:, batch] = self._cupy.asnumpy(exponentials / exponentials.sum(axis=0))
        return probabilities

    def to_arrays(self) -> Arrays:
        return self._classifier.to_arrays()

    def _upload(self, array: np.ndarray) -> Any:
        return self._cupy.asarray(np.ascontiguousarray(array, np.float32))

    @abstractmethod
    def _compute_logits(self, features: Any) -> Any:
        """Map standardised `features` (n_features, N) to logits (n_classes, N), both on the GPU."""


class _GpuNetwork(_GpuClassifier):
    def __init__(self, network: DenseNetwork, cupy: Any) -> None:
        super().__init__(network, cupy, max(layer.shape[1] for layer in network.layers))
        self._layers = [(self._upload(layer[1:].T), self._upload(layer[:1].T)) for layer in network.layers]

    def _compute_logits(self, features: Any) -> Any:
        activations = features
        for index, (weights, biases) in enumerate(self._layers):
            activations = weights @ activations
            activations += biases
            if index < len(self._layers) - 1:
                self._cupy.maximum(activations, 0, out=activations)
        return activations


class _GpuRbfSvm(_GpuClassifier):
    def __init__(self, svm: RbfSvm, cupy: Any) -> None:
        super().__init__(svm, cupy, len(svm.vectors))
        self._exponent_weights = self._upload(svm.compute_exponent_layer().T)
        self._coefficients, self._intercept = self._upload(svm.coefficients.ravel()), svm.intercept

    def _compute_logits(self, features: Any) -> Any:
        cupy = self._cupy
        squared_norms = (features * features).sum(axis=0, keepdims=True)
        inputs = cupy.concatenate([cupy.ones_like(squared_norms), features, squared_norms])
        kernel_values = self._exponent_weights @ inputs
        cupy.exp(kernel_values, out=kernel_values)
        decisions = self._coefficients @ kernel_values + self._intercept
        return cupy.stack([cupy.zeros_like(decisions), decisions])


def _import_cupy() -> Any:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"gpu (--gpu) needs CuPy and an NVIDIA GPU on every worker ({error}).\n"
            'Run pip install ".[gpu]" in a clone of chunkseg on each worker, or omit --gpu.'
        ) from error
    return cupy
