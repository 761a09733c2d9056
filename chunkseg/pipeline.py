"""The steps that take one subject from its scan files to its result files, in order.

Every step returns its cached result if the workspace has one. docs/architecture.md gives shapes and spaces.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.execution.context import ExecutionContext
from chunkseg.inference.component_filter import filter_components
from chunkseg.inference.pass_plan import PassInputs
from chunkseg.inference.passes import create_predictors, predict_pass
from chunkseg.inference.predictors import Predictor
from chunkseg.inference.probability_map import PROBABILITY_SCALE, ProbabilityMap
from chunkseg.inference.working_grid import WorkingSpace
from chunkseg.io import write_nifti
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import Model
from chunkseg.models.recipe import Recipe
from chunkseg.outputs.result_rows import Row, compute_volume_columns, create_status_row
from chunkseg.outputs.results_directory import HOUNSFIELD_FILE, LABELS_FILE, PROBABILITY_FILE, THUMBNAIL_FILE
from chunkseg.postprocessing.hounsfield_map import read_hounsfield_slabs
from chunkseg.postprocessing.label_map import LABEL_CHANNEL, PROBABILITY_CHANNEL, LabelMap, create_label_map
from chunkseg.postprocessing.quality_control import compute_quality_metrics, find_quality_warnings
from chunkseg.postprocessing.thumbnail import create_thumbnail
from chunkseg.preprocessing.alignment import RegisteredSubject, register_subject
from chunkseg.preprocessing.corrected_scan import PreprocessedSubject
from chunkseg.preprocessing.correction import check_volumes, correct_scans
from chunkseg.preprocessing.ingestion import get_source, ingest_scan
from chunkseg.preprocessing.normalisation import normalise_intensities
from chunkseg.storage.volume import Volume


@dataclass(frozen=True)
class SegmentationResult:
    """The segmentation of one subject.

    Attributes
    ----------
    label_map
        The labels and the foreground probability, on the grid of the reference scan.
    metrics
        The volumes and quality metrics, by column of results.csv.
    warning
        Why the result should be inspected, or an empty string.
    merged_classes
        The classes that the subject's modalities cannot distinguish.
    hounsfield
        The predicted CT values on the working grid, if the model has that output.
    """

    label_map: LabelMap
    metrics: dict[str, float | None]
    warning: str
    merged_classes: tuple[str, ...]
    hounsfield: Volume | None


def write_subject_results(context: ExecutionContext, subject: Subject, model: Model, directory: Path) -> Row:
    """Segment `subject`, write its files into `directory`, and return its row of results.csv."""
    registered, result = segment_subject(context, subject, model)
    label_map = result.label_map
    source = get_source(subject, registered.preprocessed.reference_modality)
    label_slabs = label_map.read_slabs(LABEL_CHANNEL)
    write_nifti(directory / LABELS_FILE, label_map.grid, np.uint8, label_slabs, reference=source)
    probability_slabs = label_map.read_slabs(PROBABILITY_CHANNEL)
    write_nifti(
        directory / PROBABILITY_FILE,
        label_map.grid,
        np.uint8,
        probability_slabs,
        1 / PROBABILITY_SCALE,
        reference=source,
    )
    if result.hounsfield:
        space = WorkingSpace.from_registration(registered, model.recipe)
        slabs = read_hounsfield_slabs(result.hounsfield, label_map.grid, space.from_subject)
        write_nifti(directory / HOUNSFIELD_FILE, label_map.grid, np.int16, slabs, reference=source)
    (directory / THUMBNAIL_FILE).write_bytes(create_thumbnail(context, registered, label_map, model))
    labels_path = f"{subject.directory_name}/{LABELS_FILE}"
    return create_status_row(subject.name, "", result.warning) | {"labels": labels_path} | result.metrics


def segment_subject(
    context: ExecutionContext, subject: Subject, model: Model
) -> tuple[RegisteredSubject, SegmentationResult]:
    """Preprocess `subject`, run the passes of `model`, create the labels and assess their quality."""
    registered = preprocess_subject(context, subject, model.recipe, model.atlas)

    modalities = list(registered.preprocessed.scans)
    model = model.select_for_modalities(modalities)
    recipe, predictors = model.recipe, create_predictors(context, model, modalities)
    probabilities = predict_passes(context, registered, recipe, model.atlas, predictors)

    space, grid = WorkingSpace.from_registration(registered, recipe), registered.preprocessed.grid
    label_map = create_label_map(
        context, probabilities, space, grid, recipe.cleanup, len(recipe.target.classes)
    )

    quality_metrics = compute_quality_metrics(context, registered, model, probabilities, label_map)
    warnings = find_quality_warnings(registered, model, quality_metrics, any(label_map.voxel_counts))
    merged_classes = recipe.get_merged_classes(modalities)
    volumes = compute_volume_columns(label_map.voxel_counts, grid.voxel_ml, recipe.target, merged_classes)
    metrics = volumes | quality_metrics
    return registered, SegmentationResult(
        label_map, metrics, "; ".join(warnings), merged_classes, probabilities.hounsfield
    )


def preprocess_subject(
    context: ExecutionContext,
    subject: Subject,
    recipe: Recipe,
    atlas: Atlas,
    joint_slices: Sequence[Subject] = (),
) -> RegisteredSubject:
    """Ingest and correct the scans of `subject`, register them to `atlas`, and normalise their intensities.

    `joint_slices` are slices of one scan in different planes, `subject` among them, to register together.
    """
    corrected = load_corrected_scans(context, subject, recipe)
    corrected_slices = [load_corrected_scans(context, other, recipe) for other in joint_slices]
    transforms = register_subject(context, corrected, recipe, atlas, corrected_slices)
    return normalise_intensities(context, corrected, transforms, atlas, recipe.alignment.standardise)


def load_corrected_scans(context: ExecutionContext, subject: Subject, recipe: Recipe) -> PreprocessedSubject:
    """Run the part of preprocessing that needs no atlas."""
    modalities = recipe.select_modalities(subject.scans)
    pyramids = {modality: ingest_scan(context, subject, modality) for modality in modalities}
    if recipe.network_pass:
        check_volumes(pyramids)
    return correct_scans(context, pyramids, recipe.preparation, recipe.finest_spacing_mm)


def predict_passes(
    context: ExecutionContext,
    subject: RegisteredSubject,
    recipe: Recipe,
    atlas: Atlas,
    predictors: Sequence[Predictor],
) -> ProbabilityMap:
    """Apply each of `predictors` to `subject` and to the result of the one before. Return the last result."""
    probabilities = None
    for predictor in predictors:
        pass_config = predictor.pass_config
        inputs = PassInputs(subject, recipe, pass_config, previous_probabilities=probabilities)
        probabilities = predict_pass(context, inputs, atlas, predictor)
        if pass_config.weeding:
            probabilities = filter_components(context, probabilities, pass_config.weeding, recipe.target)
    if probabilities is None:
        raise ValueError("predictors is empty; expected at least one")
    return probabilities


def get_model_sources(subject: Subject, model: Model) -> dict[str, str]:
    """Return the source of each scan of `subject` that `model` reads, by modality."""
    modalities = model.recipe.select_modalities(subject.scans)
    return {modality: get_source(subject, modality) for modality in modalities}
