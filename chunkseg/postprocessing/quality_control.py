"""Quality metrics that need no ground truth, and the warnings that mark a result as `check`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from chunkseg.execution.chunking import ChunkPlan
from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.inference.probability_map import HALF_PROBABILITY, ProbabilityMap
from chunkseg.inference.working_grid import WorkingSpace
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import Model
from chunkseg.postprocessing.label_map import LabelMap
from chunkseg.preprocessing.alignment import RegisteredSubject
from chunkseg.preprocessing.contrast_descriptors import TEMPLATE_CORRELATION_INDEX

MIN_RELATIVE_ALIGNMENT = 0.75  # of the training subjects' 5th percentile
MIN_COVERAGE = 0.5
MIN_PLAUSIBILITY = 0.45
MAX_UNCERTAINTY = 0.3
PLAUSIBILITY_SPACING_MM = 3.0
READ_CHUNK_VOXELS = 256
MIN_DESCRIPTOR_DEVIATION = 0.08  # a small training cohort underestimates the standard deviation
MAX_CONTRAST_MISFIT = 22.0  # a negative log-likelihood; that of a typical scan is about 4
MAX_SWAP_LOG_ODDS = 0.7

# Keys of `Model.training_statistics`, as model.json stores them.
DESCRIPTOR_MEAN_KEY, DESCRIPTOR_DEVIATION_KEY = "look.{}", "look.{}.deviation"

QualityMetrics = Mapping[str, float | None]


def compute_quality_metrics(
    context: ExecutionContext,
    subject: RegisteredSubject,
    model: Model,
    probabilities: ProbabilityMap,
    label_map: LabelMap,
) -> dict[str, float | None]:
    """Return the columns alignment, coverage, plausibility (if the model has a prior) and uncertainty."""
    metrics = {"alignment": subject.registration.alignment, "coverage": compute_coverage(subject, model)}
    if (prior_name := model.recipe.target.prior) in model.atlas.volumes:
        space = WorkingSpace.from_registration(subject, model.recipe)
        shared_atlas = context.broadcast_value("atlas", model.atlas.key, model.atlas)
        metrics["plausibility"] = context.run_task(
            "quality", compute_plausibility, probabilities, space, subject, shared_atlas, prior_name
        )
    return metrics | {"uncertainty": label_map.uncertainty}


def compute_coverage(subject: RegisteredSubject, model: Model) -> float | None:
    """Return the least fraction of the atlas's candidate region that a scan covers.

    It is None for a slice that is registered to a 3D atlas.
    """
    if len(subject.preprocessed.grid.axes) < len(model.atlas.grid.axes):
        return None
    volume_name = model.recipe.passes[0].candidates.volume_name
    atlas_points = model.atlas.find_region_points(volume_name, 0.5)
    if not len(atlas_points):
        atlas_points = model.atlas.find_region_points(volume_name, 0)
    points = subject.registration.atlas_to_subject.linear(atlas_points)
    fractions = []
    for scan in subject.preprocessed.scans.values():
        grid = scan.pyramid.grid
        indices = grid.world_to_index(scan.to_scan(points))
        is_inside = ((indices > -0.51) & (indices < np.array(grid.shape) - 0.49)).all(axis=1)
        fractions.append(float(is_inside.mean()))
    return min(fractions)


def compute_plausibility(
    probabilities: ProbabilityMap,
    space: WorkingSpace,
    subject: RegisteredSubject,
    atlas: Atlas,
    prior_name: str,
) -> float:
    """Return the Dice of the prediction with the part of the atlas's prior that lies inside the head."""
    volume = probabilities.volume
    grid = volume.grid.with_spacing(PLAUSIBILITY_SPACING_MM)
    chunk_size = max(int(READ_CHUNK_VOXELS * volume.grid.spacing.min() / PLAUSIBILITY_SPACING_MM), 1)
    plan = ChunkPlan.from_grid(grid, chunk_size)
    predicted_mask = np.empty(grid.shape, bool)
    for chunk_index in plan.list_indices():
        box = plan.get_bounds(chunk_index).core_box
        predicted_mask[box] = resample_to_array(volume, grid, order=0, box=box).sum(axis=0) > HALF_PROBABILITY
    prior_mask = resample_to_array(Image(atlas.volumes[prior_name], atlas.grid), grid, space.to_atlas) > 0.5
    prior_mask &= resample_to_array(subject.preprocessed.depth, grid, space.to_subject) > 0
    return float(2 * (predicted_mask & prior_mask).sum() / max(predicted_mask.sum() + prior_mask.sum(), 1))


def compute_training_statistics(subjects: Sequence[RegisteredSubject]) -> dict[str, list[float]]:
    """Summarise the training subjects for `find_quality_warnings`.

    ``alignment`` and ``stripped`` get their 5th, 50th and 95th percentiles, and the contrast descriptors of
    each modality their mean and standard deviation.
    """
    values_by_name = {
        "alignment": [subject.registration.alignment for subject in subjects],
        "stripped": [float(subject.preprocessed.is_stripped) for subject in subjects],
    }
    statistics = {name: np.quantile(values, [0.05, 0.5, 0.95]) for name, values in values_by_name.items()}
    descriptors_by_modality: dict[str, list[Sequence[float]]] = {}
    for subject in subjects:
        for modality, normalisation in subject.registration.normalisations.items():
            descriptors_by_modality.setdefault(modality, []).append(normalisation.contrast_descriptors)
    for modality, descriptors in descriptors_by_modality.items():
        rows = [row for row in descriptors if row] or [[]]
        statistics[DESCRIPTOR_MEAN_KEY.format(modality)] = np.mean(rows, axis=0)
        statistics[DESCRIPTOR_DEVIATION_KEY.format(modality)] = np.std(rows, axis=0)
    return {name: values.round(3).tolist() for name, values in statistics.items()}


def find_quality_warnings(
    subject: RegisteredSubject, model: Model, metrics: QualityMetrics, has_foreground: bool
) -> Iterator[str]:
    """Yield each reason to inspect a result. A result without any has the status `ok`."""
    _, _, stripped_95th_percentile = model.training_statistics["stripped"]
    needs_whole_head = stripped_95th_percentile == 0 and not model.recipe.alignment.strip
    if subject.preprocessed.is_stripped and needs_whole_head:
        yield "the scan is skull-stripped, and the model was trained on whole heads"
    alignment = subject.registration.alignment
    alignment_5th_percentile, median_alignment, _ = model.training_statistics["alignment"]
    if alignment < MIN_RELATIVE_ALIGNMENT * alignment_5th_percentile:
        yield f"the scan matches the template poorly ({alignment:.2f}; median {median_alignment:.2f})"
    yield from _detect_contrast_anomalies(subject, model.training_statistics)
    if (coverage := metrics["coverage"]) is not None and coverage < MIN_COVERAGE:
        yield f"the scan covers only {coverage:.0%} of the region"
    if not has_foreground:
        yield "nothing was found"
        return
    if (plausibility := metrics.get("plausibility")) is not None and plausibility < MIN_PLAUSIBILITY:
        yield f"the result is unlike the atlas (Dice {plausibility:.2f})"
    if (uncertainty := metrics["uncertainty"] or 0) > MAX_UNCERTAINTY:
        yield f"the model is unsure of {uncertainty:.0%} of the foreground"


def _detect_contrast_anomalies(
    subject: RegisteredSubject, statistics: Mapping[str, Sequence[float]]
) -> Iterator[str]:
    """Yield a warning for two scans that fit each other's modality better, or for each outlier."""
    descriptors = {
        modality: normalisation.contrast_descriptors
        for modality, normalisation in subject.registration.normalisations.items()
        if normalisation.contrast_descriptors and statistics[DESCRIPTOR_MEAN_KEY.format(modality)]
    }

    def compute_z_scores(modality: str, assumed_modality: str) -> np.ndarray:
        means = statistics[DESCRIPTOR_MEAN_KEY.format(assumed_modality)]
        deviations = statistics[DESCRIPTOR_DEVIATION_KEY.format(assumed_modality)]
        return np.subtract(descriptors[modality], means) / np.maximum(deviations, MIN_DESCRIPTOR_DEVIATION)

    def compute_misfit(modality: str, assumed_modality: str) -> float:
        # Student's t with four degrees of freedom, so that one outlying descriptor does not dominate.
        return float(2.5 * np.log1p(compute_z_scores(modality, assumed_modality) ** 2 / 4).sum())

    def has_inverted_contrast(modality: str) -> bool:
        correlation = descriptors[modality][TEMPLATE_CORRELATION_INDEX]
        mean_correlation = statistics[DESCRIPTOR_MEAN_KEY.format(modality)][TEMPLATE_CORRELATION_INDEX]
        z_score = compute_z_scores(modality, modality)[TEMPLATE_CORRELATION_INDEX]
        return correlation * mean_correlation < 0 and abs(z_score) > 3

    misfits = {modality: compute_misfit(modality, modality) for modality in descriptors}
    swap_log_odds = {}
    for first, second in itertools.combinations(descriptors, 2):
        swapped_misfit = compute_misfit(first, second) + compute_misfit(second, first)
        swap_log_odds[first, second] = misfits[first] + misfits[second] - swapped_misfit
    if max(swap_log_odds.values(), default=0) > MAX_SWAP_LOG_ODDS:
        first, second = max(swap_log_odds, key=swap_log_odds.__getitem__)
        yield f"the scans {first} and {second} look swapped"
        return
    for modality, misfit in misfits.items():
        if has_inverted_contrast(modality) or misfit > MAX_CONTRAST_MISFIT:
            yield f"the {modality} scan does not look like the {modality} scans that the model was trained on"
