"""Parameter search and feature selection by cross-validated MCC, with dask-ml and folds of whole patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkseg.classifiers import create_estimator
from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.models.pass_config import ClassifierConfig
from chunkseg.training.training_set import TrainingSet

FOLD_COUNT = 3
MAX_ROW_COUNT_BY_KIND = {"rbf-svm": 3000}  # its training time is more than quadratic in the rows
DEFAULT_MAX_ROW_COUNT = 50_000


def search_parameters(
    context: ExecutionContext, training_set: TrainingSet, config: ClassifierConfig, seed: int
) -> dict[str, Any]:
    """Return the best combination of the values in `config.search`."""
    if not config.search:
        return {}
    estimator = create_estimator(config.kind, config.parameters, seed)
    parameter_grid = {f"classify__{name}": values for name, values in config.search.items()}
    best_parameters, _ = _run_grid_search(context, estimator, parameter_grid, training_set, config, seed)
    return {name.removeprefix("classify__"): value for name, value in best_parameters.items()}


def select_features(
    context: ExecutionContext,
    training_set: TrainingSet,
    columns_by_feature: Sequence[np.ndarray],
    config: ClassifierConfig,
    seed: int,
) -> list[int]:
    """Return feature indices, best first, by forward selection (Sjölund et al., section II-A).

    Selection stops when the next feature raises the MCC by less than `config.select`.
    """
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer

    steps = create_estimator(config.kind, config.parameters, seed).steps
    estimator = Pipeline([("select", FunctionTransformer(np.take)), *steps])
    selected: list[int] = []
    previous_mcc = 0.0
    while remaining := [index for index in range(len(columns_by_feature)) if index not in selected]:
        take_arguments = []
        for candidate in remaining:
            columns = np.concatenate([columns_by_feature[index] for index in (*selected, candidate)])
            take_arguments.append({"indices": columns.tolist(), "axis": 1})
        parameter_grid = {"select__kw_args": take_arguments}
        best_parameters, mcc = _run_grid_search(
            context, estimator, parameter_grid, training_set, config, seed
        )
        if selected and mcc - previous_mcc < (config.select or 0):
            break
        selected.append(remaining[take_arguments.index(best_parameters["select__kw_args"])])
        previous_mcc = mcc
    return selected


def _run_grid_search(
    context: ExecutionContext,
    estimator: Any,
    parameter_grid: dict[str, list[Any]],
    training_set: TrainingSet,
    config: ClassifierConfig,
    seed: int,
) -> tuple[dict[str, Any], float]:
    """Return the best parameters and their mean MCC, on a random subset of the rows."""
    from dask_ml.model_selection import GridSearchCV
    from sklearn.model_selection import GroupKFold

    max_row_count = MAX_ROW_COUNT_BY_KIND.get(config.kind, DEFAULT_MAX_ROW_COUNT)
    rows = np.sort(np.random.default_rng(seed).permutation(len(training_set.classes))[:max_row_count])
    patient_indices = training_set.patient_indices[rows]
    fold_count = min(FOLD_COUNT, len(np.unique(patient_indices)))
    if fold_count < 2:
        raise UsageError(
            "classifier.search and classifier.select need at least two patients, got one. "
            "Add patients, or remove those keys from the recipe."
        )
    search = GridSearchCV(
        estimator,
        parameter_grid,
        scoring="matthews_corrcoef",
        cv=GroupKFold(fold_count),  # an integer would ignore the groups, and leak a patient between folds
        iid=False,
        refit=False,
        scheduler=context.executor.get_dask_scheduler(),
    )
    try:
        search.fit(training_set.features[rows], training_set.classes[rows], groups=patient_indices)
    except ValueError as error:
        raise UsageError(f"The recipe's search failed: {error}") from error
    mean_scores = search.cv_results_["mean_test_score"]
    best_index = int(np.argmax(mean_scores))
    return search.cv_results_["params"][best_index], float(mean_scores[best_index])
