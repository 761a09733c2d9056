"""Cross-validation of recipes that differ only in their features, classifier or postprocessing.

Each subject is preprocessed and sampled once, for the union of the features. One pass over a test subject
then applies every classifier.
"""

import importlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.evaluation.methods import TrainedFold
from chunkseg.evaluation.scoring import SubjectEvaluation, evaluate_masks, evaluate_prediction, load_reference
from chunkseg.execution.context import ExecutionContext
from chunkseg.inference.pass_plan import PassInputs
from chunkseg.inference.passes import run_predictor
from chunkseg.inference.probability_map import ProbabilityMap
from chunkseg.inference.voxel_predictor import ClassifierHead, VoxelClassifierPredictor
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import Model
from chunkseg.models.plug_ins import hash_plug_in_code
from chunkseg.models.recipe import Recipe
from chunkseg.models.subject_set import SubjectSet
from chunkseg.pipeline import preprocess_subject
from chunkseg.postprocessing.label_map import LABEL_CHANNEL, create_label_map
from chunkseg.preprocessing.ground_truth import LabelMapping
from chunkseg.storage.serialisation import compute_hash
from chunkseg.storage.volume import Volume
from chunkseg.training.fitting import fit_classifier, list_feature_columns
from chunkseg.training.sampling import TrainingSamples, sample_voxels
from chunkseg.training.trainer import Trainer, number_patients

THUMBNAIL_COUNT = 3  # only the last recipes keep their labels and get thumbnails; all would double the time
# Any other key may need training steps that `SharedFeatureMethod.train` lacks, so its recipe runs alone.
SHAREABLE_KEYS = {
    *("name", "modalities", "target", "preparation", "alignment", "passes", "cleanup", "seed"),
    *("spacing_mm", "candidates", "features", "sampling", "classifier"),
    *("per_subject", "foreground_share", "foreground_anywhere"),
}


def compute_sharing_key(recipe: Recipe) -> str:
    """Return a key that is equal for recipes that can be members of one `SharedFeatureMethod`."""
    settings = recipe.model_dump(exclude_defaults=True)
    first_pass = settings["passes"][0]
    used_keys = {*settings, *first_pass, *first_pass.get("sampling", ())}
    if len(recipe.passes) > 1 or len(recipe.target.classes) > 1 or not used_keys <= SHAREABLE_KEYS:
        return compute_hash(recipe.name)
    member_keys = {"name": True, "cleanup": True, "passes": {0: {"features", "classifier"}}}
    return compute_hash(recipe.model_dump(exclude=member_keys))  # type: ignore[arg-type]


@dataclass(frozen=True)
class SharedFeatureMethod:
    member_recipes: Sequence[Recipe]

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.member_recipes]

    @cached_property
    def recipe(self) -> Recipe:
        """The first member, with the features of all."""
        features = [
            feature for member in self.member_recipes for feature in member.feature_passes[0].features
        ]
        distinct_features = [
            feature for index, feature in enumerate(features) if feature not in features[:index]
        ]
        first_member = self.member_recipes[0]
        return first_member.replace(
            passes=[first_member.feature_passes[0].replace(features=distinct_features)]
        )

    def train(
        self,
        context: ExecutionContext,
        label_mapping: LabelMapping,
        atlas: Atlas | None,
        subjects: Sequence[Subject],
        absent_modalities: Collection[str],
    ) -> TrainedFold:
        trainer = Trainer(context, self.recipe, label_mapping, subjects)
        trainer.exclude_missing_files()
        fold_atlas = trainer.complete_atlas(atlas)

        def sample_subject(subject: Subject) -> TrainingSamples:
            inputs = self._load_pass_inputs(context, subject, fold_atlas)
            return sample_voxels(
                context, inputs, fold_atlas, trainer.load_ground_truth(subject), pass_index=0
            )

        samples = trainer.map_remaining_subjects("Sampling", sample_subject)
        # scikit-learn fails if it finds pandas half imported, so no thread may import dask-ml during a fit.
        configs = [member.feature_passes[0].classifier for member in self.member_recipes]
        if any(config.search or config.select for config in configs):
            importlib.import_module("dask_ml.model_selection")
        pool = context.create_thread_pool(context.executor.get_thread_count(), "fit")
        models = list(pool.map(partial(self._fit_member, context, fold_atlas, samples), self.member_recipes))
        pool.shutdown()
        evaluate_subject = partial(self._evaluate_subject, context, label_mapping, models)
        return TrainedFold(evaluate_subject, dict(zip(self.names, models, strict=True)), trainer.failures)

    def _load_pass_inputs(self, context: ExecutionContext, subject: Subject, atlas: Atlas) -> PassInputs:
        registered = preprocess_subject(context, subject, self.recipe, atlas)
        return PassInputs(registered, self.recipe, self.recipe.feature_passes[0], previous_probabilities=None)

    def _find_member_columns(self, member: Recipe, atlas: Atlas) -> np.ndarray:
        """Return the indices of the feature columns of `member` among those of `recipe`."""
        shared_pass = self.recipe.feature_passes[0]
        columns_by_feature = list_feature_columns(shared_pass, len(atlas.grid.axes))
        feature_indices = [
            shared_pass.features.index(feature) for feature in member.feature_passes[0].features
        ]
        return np.concatenate([columns_by_feature[index] for index in feature_indices])

    def _fit_member(
        self,
        context: ExecutionContext,
        atlas: Atlas,
        samples: Mapping[Subject, TrainingSamples],
        member: Recipe,
    ) -> Model:
        columns = self._find_member_columns(member, atlas)
        member_samples = [
            replace(part, key=compute_hash(part.key, columns), features=part.features.take(columns, axis=1))
            for part in samples.values()
        ]
        index_by_patient = number_patients(samples)
        patient_indices = [index_by_patient[subject.patient] for subject in samples]
        fit = fit_classifier(context, member_samples, patient_indices, member, 0, len(atlas.grid.axes))
        recipe = member.replace(passes=[fit.apply_selection(member.feature_passes[0])])
        subjects = SubjectSet(tuple(subject.name for subject in samples))
        return Model(
            recipe, atlas, [fit.classifier], subjects, plug_in_hashes=hash_plug_in_code(recipe.feature_passes)
        )

    def _evaluate_subject(
        self,
        context: ExecutionContext,
        label_mapping: LabelMapping,
        models: Sequence[Model],
        subject: Subject,
    ) -> dict[str, SubjectEvaluation]:
        atlas = models[0].atlas
        inputs = self._load_pass_inputs(context, subject, atlas)
        reference = load_reference(context, subject, label_mapping, self.recipe)

        def create_labels(
            label_context: ExecutionContext, probabilities: ProbabilityMap, model: Model
        ) -> Volume:
            grid, config = reference.scan.grid, model.recipe.cleanup
            label_map = create_label_map(
                label_context, probabilities, inputs.space, grid, config, class_count=1
            )
            return label_map.volume.select_channel(LABEL_CHANNEL)

        def evaluate(key: str) -> list[SubjectEvaluation]:
            heads = [
                ClassifierHead(model.classifiers[0], self._find_member_columns(model.recipe, atlas))
                for model in models
            ]
            predictor = VoxelClassifierPredictor.from_recipe(self.recipe, 0, heads)
            output_keys = [f"{key}-{index}" for index in range(len(models))]
            with context.use_temporary_workspace() as temporary_context:
                probability_maps = run_predictor(temporary_context, inputs, atlas, predictor, output_keys)
                pairs = list(zip(probability_maps, models, strict=True))
                temporary_labels = [
                    create_labels(temporary_context, *pair) for pair in pairs[:-THUMBNAIL_COUNT]
                ]
                stored_labels = [create_labels(context, *pair) for pair in pairs[-THUMBNAIL_COUNT:]]
                evaluations = []
                if temporary_labels:
                    evaluations = context.run_task("score", evaluate_masks, temporary_labels, reference)
            return evaluations + [evaluate_prediction(context, labels, reference) for labels in stored_labels]

        cache_inputs = [
            inputs.subject.registration.key,
            reference.ground_truth.key,
            [model.key for model in models],
        ]
        evaluations = context.load_or_compute("shared-evaluation", cache_inputs, evaluate)
        return dict(zip(self.names, evaluations, strict=True))
