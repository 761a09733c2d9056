"""Voxel classifiers. scikit-learn fits them; kernels predict from stored arrays, without importing it."""

from chunkseg.classifiers.base import Classifier
from chunkseg.classifiers.gpu import GPU_BATCH_VOXELS, upload_to_gpu
from chunkseg.classifiers.registry import CLASSIFIER_SPECS, check_classifier_kind, create_estimator
from chunkseg.classifiers.serialisation import (
    AveragingEnsemble,
    convert_estimator,
    deserialise_classifier,
    serialise_classifier,
)

__all__ = [
    "CLASSIFIER_SPECS",
    "GPU_BATCH_VOXELS",
    "AveragingEnsemble",
    "Classifier",
    "check_classifier_kind",
    "convert_estimator",
    "create_estimator",
    "deserialise_classifier",
    "serialise_classifier",
    "upload_to_gpu",
]
