"""From training samples to the classifier of a pass: feature selection, search, fit and calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from chunkseg.classifiers import AveragingEnsemble, convert_estimator, create_estimator
from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.process_settings import SharedSetting
from chunkseg.execution.tasks import TaskSpec
from chunkseg.models.model import CalibratedClassifier
from chunkseg.models.pass_config import ClassifierConfig, FeaturePassConfig
from chunkseg.models.plug_ins import hash_classifier_code
from chunkseg.models.recipe import Recipe
from chunkseg.storage.serialisation import register_record
from chunkseg.training.calibration import fit_platt_slope, select_threshold
from chunkseg.training.model_selection import search_parameters, select_features
from chunkseg.training.sampling import TrainingSamples
from chunkseg.training.training_set import TrainingSet

MIN_PROBABILITY = 1e-6

# The executor's own limit misses the BLAS that is loaded later, with scikit-learn.
_SINGLE_THREADED_BLAS = SharedSetting(lambda: ThreadpoolController().select(user_api="blas").limit(limits=1))


@register_record(
    "Fit",
    classifier="weights",
    fold_classifiers="held_out",
    selected_features="kept",
    parameters="parameters",
)
@dataclass(frozen=True)
class FitResult:
    """The result of fitting one pass.

    Attributes
    ----------
    classifier
        Trained on all samples.
    fold_classifiers
        Entry k was trained without fold k. It is empty for the last pass, and if there is only one fold.
    selected_features
        Indices into the features of the pass.
    parameters
        The classifier's parameters, with those that the search chose.
    """

    classifier: CalibratedClassifier
    fold_classifiers: Sequence[CalibratedClassifier]
    selected_features: Sequence[int]
    parameters: dict[str, Any]

    def apply_selection(self, pass_config: FeaturePassConfig) -> FeaturePassConfig:
        """Return `pass_config` with the selected features and parameters, and with nothing left to select."""
        return pass_config.replace(
            features=[pass_config.features[index] for index in self.selected_features],
            classifier=pass_config.classifier.replace(parameters=self.parameters, search={}, select=None),
        )

    def get_out_of_fold_classifier(self, patient_index: int) -> CalibratedClassifier:
        """Return the classifier that was trained without this patient, if there is one."""
        if not self.fold_classifiers:
            return self.classifier
        return self.fold_classifiers[patient_index % len(self.fold_classifiers)]


def fit_classifier(
    context: ExecutionContext,
    samples: Sequence[TrainingSamples],
    patient_indices: Sequence[int],
    recipe: Recipe,
    pass_index: int,
    scan_dimensions: int,
) -> FitResult:
    """Fit the classifier of one pass.

    Parameters
    ----------
    context
        The workspace and executor.
    samples
        One entry for each subject and augmented variant.
    patient_indices
        The patient of each of `samples`. A patient's fold is its index modulo the number of folds.
    recipe, pass_index
        The pass.
    scan_dimensions
        3 for volumes, or 2 for slices.
    """
    pass_config, seed = recipe.feature_passes[pass_index], recipe.seed
    config, has_next_pass = pass_config.classifier, pass_index + 1 < len(recipe.passes)

    def fit(_: str) -> FitResult:
        training_set = TrainingSet.from_samples(samples, patient_indices)
        for class_index, class_name in enumerate(["background", *recipe.target.classes]):
            if class_index not in training_set.classes:
                raise UsageError(
                    f"No training subject has {class_name} among its candidate voxels. "
                    "Check the ground truth and the recipe's classes."
                )
        columns_by_feature = list_feature_columns(pass_config, scan_dimensions)
        selected_features = list(range(len(columns_by_feature)))
        if config.select:
            selected_features = select_features(context, training_set, columns_by_feature, config, seed)
            columns = np.concatenate([columns_by_feature[index] for index in selected_features])
            training_set = training_set.select_columns(columns)
        parameters = config.parameters | search_parameters(context, training_set, config, seed)
        classifier, fold_classifiers = _fit_and_calibrate(
            context, training_set, config.replace(parameters=parameters), seed, has_next_pass
        )
        return FitResult(classifier, fold_classifiers if has_next_pass else [], selected_features, parameters)

    sample_keys = [part.key for part in samples]
    inputs = [
        sample_keys,
        patient_indices,
        config.model_dump(),
        hash_classifier_code(config),
        seed,
        has_next_pass,
    ]
    return context.load_or_compute("fit", inputs, fit)


def list_feature_columns(pass_config: FeaturePassConfig, scan_dimensions: int) -> list[np.ndarray]:
    """Return the indices of each feature's columns among all the columns of `pass_config`."""
    dimensions = pass_config.get_feature_dimensions(scan_dimensions)
    column_counts = [len(feature.columns(dimensions)) for feature in pass_config.features]
    return np.split(np.arange(sum(column_counts)), np.cumsum(column_counts)[:-1])


def choose_fold_count(training_set: TrainingSet, requested_count: int) -> int:
    """Return the least fold count from `requested_count` on for which no fold holds all of a class.

    The count is limited to that of the patients. It is 1, with a message, if a class has only one patient.
    """
    if requested_count == 1:
        return 1
    patient_count = int(training_set.patient_indices.max()) + 1
    patients_by_class = [
        np.unique(training_set.patient_indices[training_set.classes == class_index])
        for class_index in np.unique(training_set.classes)
    ]
    for fold_count in range(min(requested_count, patient_count), patient_count + 1):
        if all(len(np.unique(patients % fold_count)) > 1 for patients in patients_by_class):
            return fold_count
    log_message(
        f"classifier.folds = {requested_count} cannot be used, because a class occurs in only one patient. "
        "The threshold and the next pass are fitted to in-sample predictions. Add patients."
    )
    return 1


def _fit_and_calibrate(
    context: ExecutionContext,
    training_set: TrainingSet,
    config: ClassifierConfig,
    seed: int,
    has_next_pass: bool,
) -> tuple[CalibratedClassifier, list[CalibratedClassifier]]:
    """Return the classifier of all samples, and one without each fold."""
    needs_folds = has_next_pass or isinstance(config.threshold, str)
    fold_count = choose_fold_count(training_set, config.folds) if needs_folds else 1
    fold_indices = range(fold_count if fold_count > 1 else 0)
    shared_set = context.executor.broadcast_value("samples", training_set)
    tasks = [
        TaskSpec("fit", _fit_fold, shared_set, config, seed, fold_count, fold_index).create_task()
        for fold_index in (None, *fold_indices)
    ]
    (classifier, logits), *fold_results = context.executor.compute(tasks)
    for fold_index, (_, fold_logits) in enumerate(fold_results):
        logits[training_set.patient_indices % fold_count == fold_index] = fold_logits

    if isinstance(config.threshold, str):
        threshold = select_threshold(logits, training_set, config.threshold)
        slope = fit_platt_slope(logits - threshold, training_set) if config.is_svm else 1.0
    else:
        threshold, slope = config.threshold, 1.0
    fold_classifiers = [replace(fitted, threshold=threshold, slope=slope) for fitted, _ in fold_results]
    return replace(classifier, threshold=threshold, slope=slope), fold_classifiers


def _fit_fold(
    training_set: TrainingSet, config: ClassifierConfig, seed: int, fold_count: int, fold_index: int | None
) -> tuple[CalibratedClassifier, np.ndarray]:
    """Fit without one fold, and return the classifier with its foreground log-odds on that fold.

    For `fold_index` None, both are of all rows. Log-odds that calibration will not use are 0.
    """
    features, classes = training_set.features, training_set.classes
    is_held_out = np.ones(len(classes), bool)
    if fold_index is not None:
        is_held_out = training_set.patient_indices % fold_count == fold_index
        features, classes = features[~is_held_out], classes[~is_held_out]
    # Creating the estimators loads their libraries, which must precede the thread limits.
    estimators = [
        create_estimator(member.kind, member.parameters, seed + member_index)
        for member_index, member in enumerate(config.ensemble_members)
    ]
    openmp_libraries = ThreadpoolController().select(user_api="openmp")  # their limit is per thread
    with _SINGLE_THREADED_BLAS, openmp_libraries.limit(limits=1):
        members = [convert_estimator(estimator.fit(features, classes)) for estimator in estimators]
    fitted = CalibratedClassifier.from_classifier(
        AveragingEnsemble(members) if len(members) > 1 else members[0]
    )

    background = np.full(is_held_out.sum(), 0.5)
    if isinstance(config.threshold, str) and (fold_index is not None or fold_count == 1):
        held_out_features = np.ascontiguousarray(training_set.features[is_held_out].T)
        background = fitted.classifier.predict_probabilities(held_out_features)[0]
    background = np.clip(background, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    return CalibratedClassifier(fitted.arrays), np.log((1 - background) / background)
