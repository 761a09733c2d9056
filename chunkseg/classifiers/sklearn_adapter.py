"""Any other scikit-learn classifier: it predicts by itself, and is stored with skops instead of pickle."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any, Self

import numpy as np

from chunkseg.classifiers import dense_kernels
from chunkseg.classifiers.base import Arrays, validate_features
from chunkseg.errors import UsageError

BATCH_SIZE = 1536
"""Every batch is padded to this size, because the rounding of BLAS depends on a batch's shape.

It is a multiple of the common BLAS register tiles, so that no voxel falls in a remainder loop.
"""


class SklearnClassifier:
    """An adapter from a scikit-learn pipeline to `Classifier`.

    Parameters
    ----------
    pipeline : sklearn.pipeline.Pipeline
        A fitted pipeline. If it has no `predict_proba`, its decision values are used as logits.
    """

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.n_features, self.n_classes = int(pipeline[-1].n_features_in_), len(pipeline.classes_)

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        features = validate_features(features, self.n_features)
        voxel_count = features.shape[1]
        has_probabilities = hasattr(self.pipeline, "predict_proba")
        predict = self.pipeline.predict_proba if has_probabilities else self.pipeline.decision_function
        scores = dense_kernels.allocate_tiles(self.n_classes, voxel_count)
        for start in range(0, voxel_count, BATCH_SIZE):
            batch = features[:, start : start + BATCH_SIZE].T
            padded = np.ascontiguousarray(np.pad(batch, [(0, BATCH_SIZE - len(batch)), (0, 0)], mode="edge"))
            batch_scores = predict(padded).reshape(BATCH_SIZE, -1)[: len(batch)].T
            # A binary classifier has one decision value. It is the last logit, and the first stays 0.
            scores[-len(batch_scores) :, start : start + len(batch)] = batch_scores
        if has_probabilities:
            return np.ascontiguousarray(scores[:, :voxel_count])
        return dense_kernels.apply_softmax(scores, voxel_count)

    def to_arrays(self) -> Arrays:
        import skops.io

        estimator_class = type(self.pipeline[-1])
        arrays = {
            "class": np.array(f"{estimator_class.__module__}:{estimator_class.__name__}"),
            "skops": np.frombuffer(skops.io.dumps(self.pipeline), np.uint8),
        }
        self.from_arrays(arrays)  # fail now if the classifier could not be loaded later
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Restore a classifier from the output of `to_arrays`. Untrusted types raise `UsageError`."""
        import skops.io

        class_path, data = str(arrays["class"]), arrays["skops"].tobytes()
        _check_module_is_trusted(class_path.partition(":")[0])
        estimator_class = import_classifier_class(class_path)
        estimator_type_name = f"{estimator_class.__module__}.{estimator_class.__name__}"
        type_names = skops.io.get_untrusted_types(data=data)
        untrusted_names = [
            name for name in type_names if name != estimator_type_name and not _is_library_class(name)
        ]
        if untrusted_names:
            raise UsageError(
                f"The classifier {class_path} contains {', '.join(untrusted_names)}, which could run "
                "arbitrary code when loaded.\n"
                "Use a classifier that stores only numbers, arrays and scikit-learn objects."
            )
        return cls(skops.io.loads(data, trusted=type_names))


def import_classifier_class(class_path: str) -> Any:
    """Import the scikit-learn classifier `class_path` ("package.module:Class"), or raise `UsageError`."""
    from sklearn.base import BaseEstimator, ClassifierMixin

    try:
        imported = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"The classifier {class_path} cannot be imported: {error}.\n"
            "Check the name, and install its package."
        ) from error
    required_bases = BaseEstimator, ClassifierMixin
    if not (isinstance(imported, type) and all(issubclass(imported, base) for base in required_bases)):
        raise UsageError(
            f"{class_path} is not a scikit-learn classifier.\n"
            "Name a class that derives from ClassifierMixin and BaseEstimator."
        )
    return imported


def _check_module_is_trusted(module_name: str) -> None:
    """Importing runs code, so a model may not name a program, or a file that may have come with it."""
    if module_name in sys.modules:
        return
    package_name = module_name.partition(".")[0]
    spec = importlib.util.find_spec(package_name)
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    parent_directories = {Path(location).resolve().parent for location in locations}
    python_path = {
        Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    }
    is_in_working_directory = Path.cwd() in parent_directories - python_path
    if is_in_working_directory or package_name in sys.stdlib_module_names or "__" in module_name:
        raise UsageError(
            f"The model imports {module_name}, which is not an installed library of classifiers.\n"
            "If you trust that code, install it, or add its directory to PYTHONPATH."
        )


def _is_library_class(type_name: str) -> bool:
    """Return whether `type_name` is a class that scikit-learn itself defines, or a NumPy data type."""
    module_name, _, attribute_name = type_name.rpartition(".")
    is_library_module = module_name.partition(".")[0] in ("sklearn", "numpy")
    if not is_library_module or "test" in module_name or "externals" in module_name:
        return False
    module = sys.modules.get(module_name) or _import_sklearn_module(module_name)
    attribute = getattr(module, attribute_name, None)
    if not isinstance(attribute, type):  # functions are never trusted
        return False
    return attribute.__module__.startswith("sklearn.") or issubclass(attribute, np.dtype | np.generic)


def _import_sklearn_module(module_name: str) -> Any:
    """Return the scikit-learn submodule `module_name`, or None if there is none."""
    try:
        return importlib.import_module(module_name) if module_name.startswith("sklearn.") else None
    except ImportError:
        return None
