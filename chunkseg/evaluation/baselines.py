"""The skull paper's baselines that have no classifier, and so no recipe (Sjölund et al., section III).

Both use the atlas and the registration of the recipe skull-svm.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.evaluation.dogdas import estimate_brain_from_prior, segment_skull_dogdas
from chunkseg.evaluation.methods import TrainedFold
from chunkseg.evaluation.scoring import SubjectEvaluation, evaluate_prediction, load_reference
from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.metrics import find_best_threshold
from chunkseg.models.atlas import Atlas
from chunkseg.models.recipe import Recipe
from chunkseg.models.recipe_io import read_recipe
from chunkseg.pipeline import preprocess_subject
from chunkseg.preprocessing.alignment import RegisteredSubject
from chunkseg.preprocessing.ground_truth import UNKNOWN_CLASS, GroundTruth, LabelMapping
from chunkseg.storage.volume import Volume, save_volume
from chunkseg.storage.workspace import Workspace
from chunkseg.training.trainer import Trainer


@dataclass(frozen=True)
class Baseline:
    """A `Method` that learns only the atlas. `segment` returns a boolean image in subject space."""

    name: str
    segment: Callable[[RegisteredSubject, Atlas, GroundTruth], Image]

    @property
    def names(self) -> list[str]:
        return [self.name]

    @cached_property
    def recipe(self) -> Recipe:
        return read_recipe("skull-svm")

    def train(
        self,
        context: ExecutionContext,
        label_mapping: LabelMapping,
        atlas: Atlas | None,
        subjects: Sequence[Subject],
        absent_modalities: Collection[str],
    ) -> TrainedFold:
        fold_atlas = Trainer(context, self.recipe, label_mapping, subjects).complete_atlas(atlas)

        def evaluate_subject(subject: Subject) -> dict[str, SubjectEvaluation]:
            registered = preprocess_subject(context, subject, self.recipe, fold_atlas)
            reference = load_reference(context, subject, label_mapping, self.recipe)
            mask = self._predict_mask(context, registered, fold_atlas, reference.ground_truth)
            return {self.name: evaluate_prediction(context, mask, reference)}

        return TrainedFold(evaluate_subject)

    def _predict_mask(
        self, context: ExecutionContext, subject: RegisteredSubject, atlas: Atlas, ground_truth: GroundTruth
    ) -> Volume:
        def predict(key: str) -> Volume:
            shared_atlas = context.broadcast_value("atlas", atlas.key, atlas)
            return context.run_task(
                "baseline", self._write_mask, context.workspace, key, subject, shared_atlas, ground_truth
            )

        return context.load_or_compute(
            "baseline", [self.name, subject.registration.key, ground_truth.key], predict
        )

    def _write_mask(
        self,
        workspace: Workspace,
        key: str,
        subject: RegisteredSubject,
        atlas: Atlas,
        ground_truth: GroundTruth,
    ) -> Volume:
        mask = self.segment(subject, atlas, ground_truth)
        return save_volume(workspace, key, mask.with_array(mask.array.view(np.uint8)))


def segment_with_best_prior(subject: RegisteredSubject, atlas: Atlas, ground_truth: GroundTruth) -> Image:
    """Threshold the prior where its MCC with `ground_truth` is highest: an upper bound for any threshold."""
    grid = subject.preprocessed.grid
    prior, true_classes = _resample_prior(subject, atlas, grid), ground_truth.resample_to_grid(grid)
    valid_mask = true_classes != UNKNOWN_CLASS
    threshold, _ = find_best_threshold(prior[valid_mask], true_classes[valid_mask] > 0, "mcc")
    return Image(prior > threshold, grid)


def segment_with_morphology(subject: RegisteredSubject, atlas: Atlas, _: GroundTruth) -> Image:
    """Apply Dogdas's method, with a brain mask that is estimated from the prior."""
    scan, depth = subject.preprocessed.reference_scan, subject.preprocessed.depth
    coarse_t1, grid = scan.load_coarse_image(), subject.preprocessed.grid.with_spacing(1.0)
    coarse_prior = _resample_prior(subject, atlas, coarse_t1.grid)
    coarse_brain_mask = estimate_brain_from_prior(coarse_t1, coarse_prior, depth.load().array)
    brain_mask = resample_to_array(coarse_t1.with_array(coarse_brain_mask), grid) > 0.5
    # The method's thresholds are means of the non-zero voxels, which noise in the air would lower.
    head_mask = resample_to_array(depth, grid, fill_value=None) > 0
    t1 = Image(scan.resample_to_grid(grid) * head_mask, grid)
    return t1.with_array(segment_skull_dogdas(t1, brain_mask))


def _resample_prior(subject: RegisteredSubject, atlas: Atlas, grid: Grid) -> np.ndarray:
    return resample_to_array(atlas.get_image("bone", 1.0), grid, subject.registration.subject_to_atlas)


BASELINES = {
    baseline.name: baseline
    for baseline in (
        Baseline("skull-best-prior", segment_with_best_prior),
        Baseline("skull-morphology", segment_with_morphology),
    )
}
