"""The classifier kinds that a recipe can name, and their unfitted estimators."""

import difflib
import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from chunkseg.classifiers.sklearn_adapter import import_classifier_class
from chunkseg.errors import UsageError


@dataclass(frozen=True)
class ClassifierSpec:
    """A kind of classifier.

    Attributes
    ----------
    class_path : str
        The estimator, as "package.module:Class".
    parameters : tuple of str
        Parameters that a recipe may set.
    defaults : mapping
        Parameter values that differ from the estimator's own defaults.
    needs_scaling : bool
        Whether features are standardised first.
    """

    class_path: str
    parameters: tuple[str, ...]
    defaults: Mapping[str, Any]
    needs_scaling: bool = True


CLASSIFIER_SPECS = {
    "rbf-svm": ClassifierSpec(
        "sklearn.svm:SVC",
        ("C", "gamma", "class_weight", "tol", "max_iter", "cache_size"),
        {"cache_size": 500},
    ),
    "linear-svm": ClassifierSpec(
        "sklearn.svm:LinearSVC",
        ("C", "penalty", "class_weight", "tol", "max_iter"),
        {"dual": False},
    ),
    "perceptron": ClassifierSpec(
        "chunkseg.classifiers.perceptron:Perceptron",
        (
            *("hidden_layer_sizes", "alpha", "batch_size", "learning_rate_init", "max_iter"),
            *("early_stopping", "validation_fraction", "n_iter_no_change", "tol"),
        ),
        {"hidden_layer_sizes": (96, 48), "batch_size": 512, "learning_rate_init": 2e-3, "max_iter": 15},
    ),
    "boosted-trees": ClassifierSpec(
        "sklearn.ensemble:HistGradientBoostingClassifier",
        (
            *("max_iter", "learning_rate", "max_leaf_nodes", "max_depth", "min_samples_leaf", "max_features"),
            *("l2_regularization", "max_bins", "class_weight"),
        ),
        {"early_stopping": False},  # its validation set would consist of neighbours of the training voxels
        needs_scaling=False,
    ),
}


def check_classifier_kind(kind: str, parameters: Collection[str]) -> None:
    """Check the names of a classifier and of its parameters, without importing the estimator.

    Parameters
    ----------
    kind : str
        A key of `CLASSIFIER_SPECS`, or "package.module:Class". For a class, only the syntax is checked.
    parameters : collection of str
        Names of the parameters that the recipe sets.

    Raises
    ------
    UsageError
        If a name is unknown.
    """
    if kind in CLASSIFIER_SPECS:
        _check_parameter_names(kind, parameters, CLASSIFIER_SPECS[kind].parameters)
    elif not re.fullmatch(r"\w+(\.\w+)*:\w+", kind):
        raise UsageError(
            f'There is no classifier "{kind}".{_format_suggestion(kind, CLASSIFIER_SPECS)}\n'
            f"Choose from {', '.join(CLASSIFIER_SPECS)}, or name a scikit-learn classifier as "
            '"package.module:Class".'
        )


def create_estimator(kind: str, parameters: Mapping[str, Any], seed: int) -> Any:
    """Create an unfitted estimator.

    Parameters
    ----------
    kind : str
        A key of `CLASSIFIER_SPECS`, or a scikit-learn classifier as "package.module:Class".
    parameters : mapping
        Arguments of the classifier's constructor.
    seed : int
        Its `random_state`, if it has one and `parameters` does not set it.

    Returns
    -------
    sklearn.pipeline.Pipeline
        A pipeline with the steps "scale" and "classify".

    Raises
    ------
    UsageError
        If the classifier is unknown or gives no scores, or a parameter is unknown or invalid.
    """
    check_classifier_kind(kind, parameters)
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    spec = CLASSIFIER_SPECS.get(kind, ClassifierSpec(kind, (), {}))
    estimator_class = import_classifier_class(spec.class_path)
    # The signature is read because `set_params` needs an instance, and some classes have required arguments.
    signature = inspect.signature(estimator_class).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values()):
        _check_parameter_names(kind, parameters, signature)
    seed_argument = {"random_state": seed} if "random_state" in signature else {}
    try:
        estimator = estimator_class(**{**seed_argument, **spec.defaults, **parameters})
        if hasattr(estimator, "_parameter_constraints"):
            estimator._validate_params()  # `fit` would report an invalid value only after all the sampling
    except (TypeError, ValueError) as error:
        raise UsageError(f"{kind}: {error}\nCorrect the classifier's parameters in the recipe.") from error
    if not (hasattr(estimator, "predict_proba") or hasattr(estimator, "decision_function")):
        raise UsageError(
            f"{kind} gives no scores.\nChoose a classifier with predict_proba or decision_function."
        )
    scaler = StandardScaler() if spec.needs_scaling else "passthrough"
    return Pipeline([("scale", scaler), ("classify", estimator)])


def _check_parameter_names(kind: str, names: Collection[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise UsageError(
                f'{kind} has no parameter "{name}".{_format_suggestion(name, valid_names)}\n'
                f"Its parameters are {', '.join(valid_names)}."
            )


def _format_suggestion(name: str, valid_names: Collection[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, ignoring case, or an empty string."""
    names_by_lower_case = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.lower(), names_by_lower_case, n=1, cutoff=0.5)
    return f' Did you mean "{names_by_lower_case[matches[0]]}"?' if matches else ""
