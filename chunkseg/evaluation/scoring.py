"""Scoring of a subject's labels against its ground truth, for both `evaluate` and `crossval`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.errors import SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Box, Grid, Image
from chunkseg.geometry.resample import VoxelSource, resample_to_array
from chunkseg.io.scan import compute_slab_ranges
from chunkseg.metrics import compute_distance_histogram, compute_mcc, compute_metrics
from chunkseg.models.recipe import Recipe, TargetConfig
from chunkseg.preprocessing.ground_truth import UNKNOWN_CLASS, GroundTruth, LabelMapping, load_ground_truth
from chunkseg.preprocessing.ingestion import ingest_scan
from chunkseg.storage.serialisation import register_record
from chunkseg.storage.volume import Pyramid, Volume

DISTANCE_EDGES_MM = (*range(11), np.inf)
OVERLAP_METRICS = ("dice", "jaccard", "mcc")

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class ScoringReference:
    """What labels are compared with. They are scored on the grid of `scan`, and drawn over it."""

    scan: Pyramid
    ground_truth: GroundTruth
    target: TargetConfig

    def load_true_classes(self) -> np.ndarray:
        """Return the class of each voxel, or `UNKNOWN_CLASS`."""
        classes = np.empty(self.scan.grid.shape, np.int8)
        for box in _iterate_slab_boxes(self.scan.grid):
            classes[box] = self.ground_truth.resample_to_grid(self.scan.grid, box=box)
        if classes.max() == UNKNOWN_CLASS:  # two empty masks would score 1
            raise SubjectError(
                "no voxel of the scan lies inside both the ground truth and the mask. "
                "Check that all three belong to this subject."
            )
        return classes

    def load_predicted_labels(self, prediction: VoxelSource | None, true_classes: np.ndarray) -> np.ndarray:
        """Return the labels of `prediction`, with 0 where the truth is unknown. None is an empty mask."""
        grid = self.scan.grid
        labels = np.zeros(grid.shape, np.uint8)
        if prediction is not None:
            is_on_grid = prediction.grid.matches(grid)
            for box in _iterate_slab_boxes(grid):
                slab = (
                    prediction.read(box)
                    if is_on_grid
                    else resample_to_array(prediction, grid, order=0, box=box)
                )
                labels[box] = slab * (true_classes[box] != UNKNOWN_CLASS)
        return labels


@dataclass(frozen=True)
class LabelMapScore:
    metrics: Metrics
    thumbnail: bytes


@register_record("Evidence", thumbnail="picture", distance_histogram="distances", predicted_labels="found")
@dataclass(frozen=True)
class EvaluationArtifacts:
    """`distance_histogram` counts the true voxels by their distance from the nearest predicted voxel."""

    thumbnail: bytes
    distance_histogram: np.ndarray
    predicted_labels: Volume


@register_record("Verdict", metrics="measures", artifacts="evidence", warning="doubt")
@dataclass(frozen=True)
class SubjectEvaluation:
    """The result of one method for one subject in cross-validation."""

    metrics: Metrics
    artifacts: EvaluationArtifacts | None = None
    warning: str = ""


def load_reference(
    context: ExecutionContext, subject: Subject, label_mapping: LabelMapping, recipe: Recipe
) -> ScoringReference:
    """Ingest the reference scan and the ground truth of `subject`."""
    modality = recipe.select_reference_modality(subject.scans)
    scan = ingest_scan(context, subject, modality)
    ground_truth = load_ground_truth(context, subject, label_mapping, modality)
    return ScoringReference(scan, ground_truth, recipe.target)


def compute_label_metrics(
    labels: np.ndarray, true_classes: np.ndarray, reference: ScoringReference, merged_classes: Collection[str]
) -> Metrics:
    """Return the metrics of the whole foreground, then the Dice and HD95 of each region and class.

    `labels` must be 0 where `true_classes` is `UNKNOWN_CLASS`, and those voxels enter no count. The subject's
    modalities cannot distinguish `merged_classes`, so a region or class that has only some of them gets None.
    """
    target, spacing_mm = reference.target, reference.scan.grid.spacing.tolist()
    metrics: Metrics = dict(compute_metrics(labels > 0, true_classes > 0, spacing_mm))
    tp, fp, fn, tn = (int(metrics[name] or 0) for name in ("tp", "fp", "fn", "tn"))
    tn -= int(np.count_nonzero(true_classes == UNKNOWN_CLASS))
    metrics |= {"tn": tn, "mcc": float(compute_mcc(tp, fp, fn, tn))}
    if len(target.classes) == 1:
        return metrics
    label_by_class = {name: label for label, name in enumerate(target.classes, 1)}
    for name, class_names in (target.regions | {name: (name,) for name in target.classes}).items():
        dice, hd95_mm = None, None
        if set(merged_classes).issubset(class_names) or set(merged_classes).isdisjoint(class_names):
            values = [label_by_class[class_name] for class_name in class_names]
            predicted_mask, true_mask = (
                np.isin(array, values, kind="table") for array in (labels, true_classes)
            )
            region_metrics = compute_metrics(predicted_mask, true_mask, spacing_mm)
            dice, hd95_mm = region_metrics["dice"], region_metrics["hd95_mm"]
        metrics |= {f"dice_{name}": dice, f"hd95_mm_{name}": hd95_mm}
    return metrics


def score_label_map(
    prediction: VoxelSource | None, reference: ScoringReference, merged_classes: Collection[str]
) -> LabelMapScore:
    """Score and draw `prediction`. Distances need whole masks, which take one byte a voxel each."""
    true_classes = reference.load_true_classes()
    labels = reference.load_predicted_labels(prediction, true_classes)
    return _score_labels(labels, true_classes, reference, merged_classes)


def evaluate_prediction(
    context: ExecutionContext,
    prediction: Volume,
    reference: ScoringReference,
    merged_classes: Sequence[str] = (),
) -> SubjectEvaluation:
    """Like `score_label_map`, but cached, and with the artifacts that the plots of `crossval` need."""
    return context.load_or_compute(
        "evaluation",
        [prediction.path, reference.ground_truth.key, reference.target.model_dump(), merged_classes],
        lambda _: context.run_task("score", _evaluate_prediction, prediction, reference, merged_classes),
    )


def evaluate_masks(predictions: Sequence[Volume], reference: ScoringReference) -> list[SubjectEvaluation]:
    """Compute only the metrics of several `predictions` for one subject."""
    true_classes = reference.load_true_classes()
    evaluations = []
    for prediction in predictions:
        labels = reference.load_predicted_labels(prediction, true_classes)
        evaluations.append(SubjectEvaluation(compute_label_metrics(labels, true_classes, reference, ())))
    return evaluations


def render_subject_errors(prediction: Volume, reference: ScoringReference) -> bytes:
    """Render the predicted and the true foreground as surfaces, with the errors in colour."""
    from chunkseg.reporting.surface_rendering import render_error_surfaces

    true_classes, grid = reference.load_true_classes(), reference.scan.grid
    labels = reference.load_predicted_labels(prediction, true_classes)
    return render_error_surfaces(Image(labels > 0, grid), Image(true_classes > 0, grid))


def _score_labels(
    labels: np.ndarray, true_classes: np.ndarray, reference: ScoringReference, merged_classes: Collection[str]
) -> LabelMapScore:
    from chunkseg.reporting.overlays import find_foreground_centre, render_overlay

    metrics = compute_label_metrics(labels, true_classes, reference, merged_classes)
    true_labels = Image(true_classes.clip(0).view(np.uint8), reference.scan.grid)
    thumbnail = render_overlay(
        reference.scan.select_level(1.0),
        prediction=true_labels.with_array(labels),
        ground_truth=true_labels,
        display_centre=find_foreground_centre(true_labels),
    )
    return LabelMapScore(metrics, thumbnail)


def _evaluate_prediction(
    prediction: Volume, reference: ScoringReference, merged_classes: Collection[str]
) -> SubjectEvaluation:
    true_classes, spacing_mm = reference.load_true_classes(), reference.scan.grid.spacing.tolist()
    labels = reference.load_predicted_labels(prediction, true_classes)
    score = _score_labels(labels, true_classes, reference, merged_classes)
    histogram = compute_distance_histogram(labels > 0, true_classes > 0, spacing_mm, DISTANCE_EDGES_MM)
    return SubjectEvaluation(score.metrics, EvaluationArtifacts(score.thumbnail, histogram, prediction))


def _iterate_slab_boxes(grid: Grid) -> Iterator[Box]:
    for slab_range in compute_slab_ranges(grid.shape):
        yield slice(slab_range.start, slab_range.stop), *grid.full_box[1:]
