"""The interface of what cross-validation compares, and its implementation for any one recipe."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from chunkseg.cohorts import Subject
from chunkseg.evaluation.scoring import SubjectEvaluation, evaluate_prediction, load_reference
from chunkseg.execution.context import ExecutionContext
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import Model
from chunkseg.models.recipe import Recipe
from chunkseg.pipeline import segment_subject
from chunkseg.postprocessing.label_map import LABEL_CHANNEL
from chunkseg.preprocessing.ground_truth import LabelMapping
from chunkseg.training.trainer import Trainer


@dataclass(frozen=True)
class TrainedFold:
    """The result of training a method on one fold.

    Attributes
    ----------
    evaluate_subject
        Segments and scores a test subject. The result is by recipe name.
    models
        By recipe name. A baseline has none.
    excluded_subjects
        By subject name, why a training subject could not be used.
    """

    evaluate_subject: Callable[[Subject], Mapping[str, SubjectEvaluation]]
    models: Mapping[str, Model] = field(default_factory=dict)
    excluded_subjects: Mapping[str, str] = field(default_factory=dict)


class Method(Protocol):
    """One recipe, a baseline, or several recipes that share their features."""

    @property
    def names(self) -> Sequence[str]:
        """The names under which the results are reported."""

    @property
    def recipe(self) -> Recipe:
        """The recipe that gives the modalities and the target."""

    def train(
        self,
        context: ExecutionContext,
        label_mapping: LabelMapping,
        atlas: Atlas | None,
        subjects: Sequence[Subject],
        absent_modalities: Collection[str],
    ) -> TrainedFold:
        """Train on `subjects`, none of whom belongs to a patient of the fold's test subjects.

        `absent_modalities` are the optional modalities that some test subject lacks.
        """


@dataclass(frozen=True)
class RecipeMethod:
    """Trains a model as `train` does, and applies it as `segment` does."""

    recipe: Recipe

    @property
    def names(self) -> list[str]:
        return [self.recipe.name]

    def train(
        self,
        context: ExecutionContext,
        label_mapping: LabelMapping,
        atlas: Atlas | None,
        subjects: Sequence[Subject],
        absent_modalities: Collection[str],
    ) -> TrainedFold:
        trainer = Trainer(context, self.recipe, label_mapping, subjects)
        model = trainer.train_model(atlas, fallback_modalities=absent_modalities)

        def evaluate_subject(subject: Subject) -> dict[str, SubjectEvaluation]:
            _, result = segment_subject(context, subject, model)
            labels = result.label_map.volume.select_channel(LABEL_CHANNEL)
            reference = load_reference(context, subject, label_mapping, self.recipe)
            evaluation = evaluate_prediction(context, labels, reference, result.merged_classes)
            return {self.recipe.name: replace(evaluation, warning=result.warning)}

        return TrainedFold(evaluate_subject, {self.recipe.name: model}, trainer.failures)
