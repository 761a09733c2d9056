"""Conversion of fitted estimators to classifiers, and of classifiers to and from plain arrays."""

from collections.abc import Iterable, Mapping
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from chunkseg.classifiers.base import Arrays, Classifier
from chunkseg.classifiers.networks import DenseNetwork, RbfSvm
from chunkseg.classifiers.sklearn_adapter import SklearnClassifier
from chunkseg.classifiers.trees import BoostedTrees
from chunkseg.errors import UsageError


class AveragingEnsemble:
    """The mean of the probabilities of several classifiers.

    Parameters
    ----------
    members : iterable of Classifier
        One or more classifiers with equal `n_features` and `n_classes`.
    """

    def __init__(self, members: Iterable[Classifier]) -> None:
        self.members = tuple(members)
        shapes = [(member.n_features, member.n_classes) for member in self.members]
        if len(set(shapes)) != 1:
            raise ValueError(
                f"members must have the same features and classes; got (n_features, n_classes) of {shapes}"
            )
        self.n_features, self.n_classes = shapes[0]

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        total = self.members[0].predict_probabilities(features)
        for member in self.members[1:]:
            total += member.predict_probabilities(features)
        return np.divide(total, len(self.members), out=total)

    def to_arrays(self) -> Arrays:
        arrays = {"members": np.array(len(self.members))}
        for index, member in enumerate(self.members):
            arrays |= {f"{index}.{name}": array for name, array in serialise_classifier(member).items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Restore an ensemble from the output of `to_arrays`."""
        members = []
        for index in range(int(arrays["members"])):
            prefix = f"{index}."
            member_arrays = {
                name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)
            }
            members.append(deserialise_classifier(member_arrays))
        return cls(members)


# The tags are stored in models, in the array "form", so they must not change.
_CLASSES_BY_TAG: dict[str, Any] = {
    "network": DenseNetwork,
    "rbf-svm": RbfSvm,
    "boosted-trees": BoostedTrees,
    "foreign": SklearnClassifier,
    "average": AveragingEnsemble,
}
_TAGS_BY_CLASS = {classifier_class: tag for tag, classifier_class in _CLASSES_BY_TAG.items()}


def serialise_classifier(classifier: Classifier) -> Arrays:
    """Convert `classifier` to named arrays that `numpy.savez` can store without pickle."""
    return {"form": np.array(_TAGS_BY_CLASS[type(classifier)])} | classifier.to_arrays()


def deserialise_classifier(arrays: Mapping[str, np.ndarray]) -> Classifier:
    """Restore a classifier from the output of `serialise_classifier`.

    Parameters
    ----------
    arrays : mapping of str to ndarray
        The arrays, or an open `.npz` file.

    Returns
    -------
    Classifier
        The restored classifier.

    Raises
    ------
    UsageError
        If an array is missing or inconsistent, or the classifier needs code that is not trusted.
    """
    try:
        classifier_class = _CLASSES_BY_TAG[str(arrays["form"])]
        return classifier_class.from_arrays({name: arrays[name] for name in arrays if name != "form"})
    except (LookupError, TypeError, ValueError, BadZipFile) as error:
        raise UsageError(
            f"The classifier's weights are damaged, or come from a later chunkseg ({error!r}).\n"
            "Copy the model again, upgrade chunkseg, or retrain the model."
        ) from error


def convert_estimator(pipeline: Any) -> Classifier:
    """Convert a fitted estimator to a classifier.

    Parameters
    ----------
    pipeline : sklearn.pipeline.Pipeline
        A pipeline from `create_estimator`, fitted to the classes 0, 1, ..., n_classes − 1.

    Returns
    -------
    Classifier
        One that predicts with chunkseg's kernels if they support the estimator, otherwise a
        `SklearnClassifier`.

    Raises
    ------
    UsageError
        If there are fewer than two classes, or they are not consecutive.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.svm import SVC, LinearSVC

    from chunkseg.classifiers.perceptron import Perceptron

    scaler, estimator = pipeline["scale"], pipeline["classify"]
    classes = estimator.classes_
    if len(classes) < 2 or not np.array_equal(classes, range(len(classes))):
        raise UsageError(
            f"The training voxels have the classes {classes.tolist()}; expected two or more, consecutive "
            "from 0.\nAdd subjects that contain the missing class, or check the labels."
        )
    if scaler == "passthrough":
        if type(estimator) is HistGradientBoostingClassifier and estimator.is_categorical_ is None:
            return BoostedTrees.from_booster(estimator)
        return SklearnClassifier(pipeline)
    scaling = np.array([scaler.mean_, scaler.scale_])
    if type(estimator) is Perceptron:
        return DenseNetwork.from_weights(scaling, estimator.coefs_, estimator.intercepts_)
    if type(estimator) is LinearSVC and estimator.fit_intercept:
        return DenseNetwork.from_weights(scaling, [estimator.coef_.T], [estimator.intercept_])
    is_rbf_svm = type(estimator) is SVC and estimator.kernel == "rbf"
    if is_rbf_svm and len(classes) == 2 and not hasattr(estimator, "predict_proba"):
        return RbfSvm.from_svc(scaling, estimator)
    return SklearnClassifier(pipeline)
