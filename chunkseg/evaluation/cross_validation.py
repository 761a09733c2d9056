"""Training and scoring of one method in every fold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import SubjectError
from chunkseg.evaluation.folds import Fold
from chunkseg.evaluation.methods import Method, TrainedFold
from chunkseg.evaluation.scoring import (
    OVERLAP_METRICS,
    SubjectEvaluation,
    load_reference,
    render_subject_errors,
)
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.scheduling import map_subjects
from chunkseg.models.atlas import Atlas
from chunkseg.outputs.result_rows import Row, create_status_row
from chunkseg.preprocessing.ground_truth import LabelMapping
from chunkseg.preprocessing.ingestion import ingest_scan


@dataclass(frozen=True)
class CrossValidation:
    """The cross-validation of `method`. `run_folds` fills the other attributes.

    Attributes
    ----------
    score_rows, fold_rows
        The rows of scores.csv and folds.csv.
    evaluations
        By recipe name, then by subject.
    """

    context: ExecutionContext
    method: Method
    label_mapping: LabelMapping
    score_rows: list[Row] = field(default_factory=list)
    fold_rows: list[Row] = field(default_factory=list)
    evaluations: dict[str, dict[Subject, SubjectEvaluation]] = field(default_factory=dict)

    def run_folds(self, folds: Sequence[Fold], atlas: Atlas | None) -> None:
        """Train and score each fold. Small folds are scored in batches, which keeps the cluster busy."""
        first_name, *other_names = self.method.names
        title = f"{first_name} and {len(other_names)} more" if other_names else first_name
        pending: dict[Subject, tuple[Fold, TrainedFold]] = {}
        absent_modalities = {
            modality
            for fold in folds
            for subject in fold.test_subjects
            for modality in self.method.recipe.optional
            if modality not in subject.scans
        }
        training_subjects = None
        for fold_number, fold in enumerate(folds, 1):
            log_message(f"{title}: fold {fold_number} of {len(folds)}")
            if fold.training_subjects != training_subjects:  # the two folds of a split share their model
                training_subjects = fold.training_subjects
                trained = self.method.train(
                    self.context, self.label_mapping, atlas, training_subjects, absent_modalities
                )
            self.fold_rows.extend(_create_fold_row(name, fold, trained) for name in trained.models)
            pending |= dict.fromkeys(fold.test_subjects, (fold, trained))
            if len(pending) >= 2 * self.context.executor.get_thread_count() or fold_number == len(folds):
                self._score_subjects(pending)
                pending = {}

    def render_extreme_cases(self) -> Iterator[tuple[str, bytes]]:
        """Yield a caption and a rendering of each recipe's worst and best volume (Sjölund et al., Fig. 5)."""
        for name, evaluations in self.evaluations.items():
            ranking = sorted(evaluations, key=lambda subject: evaluations[subject].metrics["dice"] or 0)
            ranks = {ranking[0]: "worst", ranking[-1]: "best"}
            for result in map_subjects(
                self.context, None, list(ranks), partial(self._render_errors, evaluations)
            ):
                if result.value:
                    yield f"{name} at its {ranks[result.subject]}: {result.subject.name}", result.value

    def _render_errors(
        self, evaluations: Mapping[Subject, SubjectEvaluation], subject: Subject
    ) -> bytes | None:
        artifacts = evaluations[subject].artifacts
        if not artifacts or len(artifacts.predicted_labels.grid.axes) < 3:
            return None
        reference = load_reference(self.context, subject, self.label_mapping, self.method.recipe)
        return self.context.run_task("render", render_subject_errors, artifacts.predicted_labels, reference)

    def _score_subjects(self, pending: Mapping[Subject, tuple[Fold, TrainedFold]]) -> None:
        def evaluate_subject(subject: Subject) -> Mapping[str, SubjectEvaluation]:
            _, trained = pending[subject]
            return trained.evaluate_subject(subject)

        for result in map_subjects(self.context, "Scoring", list(pending), evaluate_subject):
            subject = result.subject
            fold, _ = pending[subject]
            for name in self.method.names:
                if result.value is None:
                    evaluation = self._evaluate_failed_subject(subject)
                else:
                    evaluation = result.value[name]
                    self.evaluations.setdefault(name, {})[subject] = evaluation
                self.score_rows.append(
                    {"recipe": name, "subject": subject.name, "site": subject.site}
                    | evaluation.metrics
                    | create_status_row(subject.name, result.failure, evaluation.warning)
                    | {"patient": subject.patient, "fold": fold.name}
                )

    def _evaluate_failed_subject(self, subject: Subject) -> SubjectEvaluation:
        """Score 0 if the ground truth is readable, so that a failure never raises a mean."""
        try:
            ingest_scan(self.context, subject, self.label_mapping.select_column(subject))
        except SubjectError:
            return SubjectEvaluation(dict.fromkeys(OVERLAP_METRICS))
        return SubjectEvaluation(dict.fromkeys(OVERLAP_METRICS, 0.0))


def _create_fold_row(name: str, fold: Fold, trained: TrainedFold) -> Row:
    """Describe the last pass of the fold's model. Selected features are in order of selection."""
    model = trained.models[name]
    row: Row = {"recipe": name, "fold": fold.name, "trained_on": len(model.subjects)}
    if model.recipe.network_pass:
        row |= {
            "threshold": 0.0,
            "parameters": "",
            "features": "; ".join(model.recipe.network_pass.network.channels),
        }
    else:
        last_pass = model.recipe.feature_passes[-1]
        row |= {
            "threshold": model.classifiers[-1].threshold,
            "parameters": ", ".join(
                f"{key} = {value}" for key, value in last_pass.classifier.parameters.items()
            ),
            "features": "; ".join(map(repr, last_pass.features)),
        }
    return row | {
        "left_out": " ".join(f"{subject}: {reason}" for subject, reason in trained.excluded_subjects.items())
    }
