"""Training of a model: the atlas, then each pass in turn."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from chunkseg.atlas_building.builder import AtlasBuilder
from chunkseg.atlas_building.inputs import BRAIN_VOLUME_NAMES, AtlasConfig
from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.scheduling import map_subjects
from chunkseg.inference.pass_plan import PassInputs
from chunkseg.inference.passes import create_predictor
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import CalibratedClassifier, Model, Network
from chunkseg.models.plug_ins import hash_plug_in_code
from chunkseg.models.recipe import Recipe
from chunkseg.models.subject_set import SubjectSet
from chunkseg.pipeline import load_corrected_scans, predict_passes, preprocess_subject
from chunkseg.postprocessing.quality_control import compute_training_statistics
from chunkseg.preprocessing.alignment import RegisteredSubject
from chunkseg.preprocessing.corrected_scan import PreprocessedSubject
from chunkseg.preprocessing.ground_truth import GroundTruth, LabelMapping, load_ground_truth
from chunkseg.preprocessing.ingestion import find_missing_files
from chunkseg.reporting.redaction import redact_paths
from chunkseg.storage.volume import get_coarse_spacing_mm
from chunkseg.training.augmentation import augment_subject
from chunkseg.training.fitting import FitResult, fit_classifier
from chunkseg.training.network_fitting import check_training_packages, fit_network
from chunkseg.training.network_volumes import NetworkVolume, prepare_network_volume
from chunkseg.training.sampling import TrainingSamples, sample_voxels

JointSlices = Mapping[Subject, Sequence[Subject]]
"""For each slice that has them, the slices of the same patient with which it is registered."""


@dataclass(frozen=True)
class _TrainedPasses:
    """`recipe` has the selected features and parameters. `subject_names` contributed to some pass."""

    recipe: Recipe
    classifiers: Sequence[CalibratedClassifier]
    subject_names: set[str]
    network: Network | None


@dataclass(frozen=True)
class Trainer:
    """Trains `recipe` on `subjects`, and reads no other subject.

    A subject that fails is added to `failures`, with the reason, and is skipped from then on.
    """

    context: ExecutionContext
    recipe: Recipe
    label_mapping: LabelMapping
    subjects: Sequence[Subject]
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def remaining_subjects(self) -> list[Subject]:
        return [subject for subject in self.subjects if subject.name not in self.failures]

    def train_model(
        self, input_atlas: Atlas | None = None, fallback_modalities: Collection[str] = ()
    ) -> Model:
        """Train a model.

        Parameters
        ----------
        input_atlas
            An atlas. The volumes that it lacks are built from the subjects.
        fallback_modalities
            The optional modalities for whose absence fallback classifiers are trained.
        """
        if self.recipe.network_pass:
            check_training_packages(self.context.use_gpu)
            fallback_modalities = ()  # the network itself learns to do without a modality
        for modality in self.recipe.optional if self.recipe.feature_passes else ():
            if not any(modality in subject.scans for subject in self.subjects):
                reduced_trainer = replace(self, recipe=self.recipe.without_modality(modality))
                return reduced_trainer.train_model(input_atlas)
        self.exclude_missing_files()
        joint_slices = _find_joint_slices(self.map_remaining_subjects("Preprocessing", self._load_subject))
        atlas = self.complete_atlas(input_atlas)
        registered = self.map_remaining_subjects(
            "Aligning", lambda subject: self._load_variant(subject, 0, atlas, joint_slices)
        )

        passes = self._train_passes(self.recipe, atlas, joint_slices)
        subject_names, fallback_classifiers = passes.subject_names, {}
        for modality in self.recipe.optional:
            if modality in fallback_modalities:
                fallback_recipe = passes.recipe.without_modality(modality)
                fallback = self._train_passes(fallback_recipe, atlas, joint_slices, f" without {modality}")
                fallback_classifiers[modality] = fallback.classifiers
                subject_names = subject_names | fallback.subject_names
        return Model(
            passes.recipe,
            atlas,
            passes.classifiers,
            SubjectSet(tuple(subject.name for subject in self.subjects if subject.name in subject_names)),
            compute_training_statistics(list(registered.values())),
            fallback_classifiers,
            hash_plug_in_code(passes.recipe.feature_passes),
            passes.network,
        )

    def fine_tune_model(self, model: Model) -> Model:
        """Continue the training of the network of `model`, whose atlas and earlier passes stay as they are.

        `recipe` must equal the recipe of `model` but for the schedule and the augmentation.
        """
        check_training_packages(self.context.use_gpu)
        self.exclude_missing_files()
        volumes = self._prepare_network_volumes(self.recipe, model.atlas, lambda _: model.classifiers)
        network = fit_network(self.context, volumes, self.recipe, model.network)
        subjects = model.subjects.with_names(subject.name for subject in volumes)
        return replace(model, recipe=self.recipe, network=network, subjects=subjects)

    def exclude_missing_files(self) -> None:
        """Add to `failures` each subject that lacks a file, before any long computation."""

        def get_columns(subject: Subject) -> list[str]:
            return [*self.recipe.select_modalities(subject.scans), self.label_mapping.select_column(subject)]

        reasons = find_missing_files(self.remaining_subjects, get_columns)
        for subject in self.subjects:
            if subject.name in reasons:
                self.failures[subject.name] = redact_paths(reasons[subject.name], subject)

    def complete_atlas(self, input_atlas: Atlas | None) -> Atlas:
        """Return the volumes that the recipe needs: from `input_atlas`, or else built from the subjects."""
        recipe, atlas = self.recipe, input_atlas
        missing_names = [name for name in recipe.atlas_volume_names if not atlas or name not in atlas.volumes]
        if atlas is None or missing_names:
            atlas = self._build_atlas_volumes(missing_names, input_atlas)
        # An average is smooth, so a finer atlas gains nothing for the later passes.
        coarse_spacing_mm = get_coarse_spacing_mm(atlas.grid)
        if recipe.feature_passes:  # a network finds the detail in the scans
            coarse_spacing_mm = min(recipe.passes[0].spacing_mm, coarse_spacing_mm)
        spacing_mm = max(recipe.finest_spacing_mm, coarse_spacing_mm)
        volume_names = dict.fromkeys([*recipe.atlas_volume_names, "brain_mask", "field_of_view"])
        return atlas.reduce_for_model(volume_names, recipe.modalities, spacing_mm)

    def map_remaining_subjects[T](
        self, title: str, function: Callable[[Subject], T], subjects: Iterable[Subject] | None = None
    ) -> dict[Subject, T]:
        """Apply `function` to those of `subjects` (by default all) that have not failed, and record failures.

        Raises `UsageError` if there is no result at all.
        """
        subjects = self.subjects if subjects is None else subjects
        remaining = [subject for subject in subjects if subject.name not in self.failures]
        results = map_subjects(self.context, title, remaining, function)
        self.failures.update({result.subject.name: result.failure for result in results if result.failure})
        values = {result.subject: result.value for result in results if result.value is not None}
        if not values:
            name, reason = next(iter(self.failures.items()), ("", "the cohort is empty."))
            raise UsageError(f"No subject can be trained on. {name}: {reason}")
        return values

    def load_ground_truth(self, subject: Subject) -> GroundTruth:
        modality = self.recipe.select_reference_modality(subject.scans)
        return load_ground_truth(self.context, subject, self.label_mapping, modality)

    def _build_atlas_volumes(self, volume_names: Sequence[str], input_atlas: Atlas | None) -> Atlas:
        recipe = self.recipe
        buildable_names = {*recipe.modalities, *BRAIN_VOLUME_NAMES, recipe.target.prior}
        if unknown_names := [name for name in volume_names if name not in buildable_names]:
            raise UsageError(
                f"The recipe reads atlas.{unknown_names[0]}, which cannot be built from a cohort. "
                "Give an --atlas that has it."
            )
        log_message(f"Building {', '.join(volume_names)} for the atlas.")
        config = AtlasConfig(
            [
                name
                for name in recipe.modalities
                if name in (recipe.modalities[0], *recipe.required_modalities, *volume_names)
            ],
            volume_names,
            recipe.target.prior,
            self.label_mapping,
            recipe.preparation,
            recipe.alignment,
            recipe.finest_spacing_mm,
        )
        builder = AtlasBuilder(self.context, config, self.remaining_subjects)
        accumulator = builder.build(input_atlas).accumulator
        self.failures.update(builder.excluded_subjects)
        return accumulator.create_atlas(input_atlas, [subject.name for subject in self.remaining_subjects])

    def _train_passes(
        self, recipe: Recipe, atlas: Atlas, joint_slices: JointSlices, title_suffix: str = ""
    ) -> _TrainedPasses:
        """Train each pass of `recipe` on the subjects that have all of its modalities."""
        subjects = [
            subject for subject in self.remaining_subjects if set(recipe.modalities) <= set(subject.scans)
        ]
        index_by_patient = number_patients(subjects)
        fits: list[FitResult] = []
        subject_names: set[str] = set()

        def get_earlier_classifiers(subject: Subject) -> list[CalibratedClassifier]:
            # In use, the earlier passes will not have been trained on the patient either.
            return [fit.get_out_of_fold_classifier(index_by_patient[subject.patient]) for fit in fits]

        def sample_subject(recipe: Recipe, pass_index: int, subject: Subject) -> list[TrainingSamples]:
            ground_truth, samples = self.load_ground_truth(subject), []
            for augmentation_index in range(1 + recipe.copies):
                variant = self._load_variant(subject, augmentation_index, atlas, joint_slices)
                inputs = self._run_earlier_passes(variant, recipe, atlas, get_earlier_classifiers(subject))
                samples.append(sample_voxels(self.context, inputs, atlas, ground_truth, pass_index))
            return samples

        for pass_index in range(len(recipe.feature_passes)):
            samples_by_subject = self.map_remaining_subjects(
                f"Pass {pass_index + 1}{title_suffix}", partial(sample_subject, recipe, pass_index), subjects
            )
            samples, patient_indices = [], []
            for subject, variant_samples in samples_by_subject.items():
                samples += variant_samples
                patient_indices += [index_by_patient[subject.patient]] * len(variant_samples)
                subject_names.add(subject.name)
            fit = fit_classifier(
                self.context, samples, patient_indices, recipe, pass_index, len(atlas.grid.axes)
            )
            fits.append(fit)
            passes = list(recipe.passes)
            passes[pass_index] = fit.apply_selection(recipe.feature_passes[pass_index])
            recipe = recipe.replace(passes=passes)
        network = None
        if recipe.network_pass:
            volumes = self._prepare_network_volumes(recipe, atlas, get_earlier_classifiers)
            network = fit_network(self.context, volumes, recipe)
            subject_names.update(subject.name for subject in volumes)
        return _TrainedPasses(recipe, [fit.classifier for fit in fits], subject_names, network)

    def _prepare_network_volumes(
        self,
        recipe: Recipe,
        atlas: Atlas,
        get_classifiers: Callable[[Subject], Sequence[CalibratedClassifier]],
    ) -> dict[Subject, NetworkVolume]:
        def prepare_subject(subject: Subject) -> NetworkVolume:
            registered = preprocess_subject(self.context, subject, recipe, atlas)
            inputs = self._run_earlier_passes(registered, recipe, atlas, get_classifiers(subject))
            return prepare_network_volume(self.context, inputs, atlas, self.load_ground_truth(subject))

        return self.map_remaining_subjects("Preparing volumes", prepare_subject)

    def _run_earlier_passes(
        self,
        subject: RegisteredSubject,
        recipe: Recipe,
        atlas: Atlas,
        classifiers: Sequence[CalibratedClassifier],
    ) -> PassInputs:
        """Apply `classifiers` as the first passes of `recipe`, and return the inputs of the next pass."""
        predictors = [
            create_predictor(recipe, index, classifier) for index, classifier in enumerate(classifiers)
        ]
        previous = predict_passes(self.context, subject, recipe, atlas, predictors) if predictors else None
        return PassInputs(subject, recipe, recipe.passes[len(classifiers)], previous)

    def _load_subject(self, subject: Subject) -> PreprocessedSubject:
        self.load_ground_truth(subject)  # a subject without one must fail before it enters the atlas
        return load_corrected_scans(self.context, subject, self.recipe)

    def _load_variant(
        self, subject: Subject, augmentation_index: int, atlas: Atlas, joint_slices: JointSlices
    ) -> RegisteredSubject:
        # In odd variants a slice is registered alone, as it will be in use.
        partners = joint_slices.get(subject, ()) if augmentation_index % 2 == 0 else ()
        registered = preprocess_subject(self.context, subject, self.recipe, atlas, partners)
        return augment_subject(self.context, registered, augmentation_index, self.recipe, atlas)


def number_patients(subjects: Iterable[Subject]) -> dict[str, int]:
    """Return an index for each patient of `subjects`, in order of first occurrence."""
    patients = dict.fromkeys(subject.patient for subject in subjects)
    return {patient: index for index, patient in enumerate(patients)}


def _find_joint_slices(scans_by_subject: Mapping[Subject, PreprocessedSubject]) -> JointSlices:
    """Group the subjects of each patient who has only slices, all in different planes."""
    subjects_by_patient: dict[str, list[Subject]] = {}
    for subject in scans_by_subject:
        subjects_by_patient.setdefault(subject.patient, []).append(subject)
    joint_slices: dict[Subject, Sequence[Subject]] = {}
    for subjects in subjects_by_patient.values():
        planes = {scans_by_subject[subject].grid.to_canonical().axes for subject in subjects}
        if len(planes) == len(subjects) > 1 and all(len(axes) == 2 for axes in planes):
            joint_slices |= dict.fromkeys(subjects, subjects)
    return joint_slices
