"""Registration of a cohort to a template or to its own mean, and averaging in that space."""

import itertools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from chunkseg.atlas_building.accumulator import AtlasAccumulator, encode_contribution
from chunkseg.atlas_building.inputs import AtlasConfig, AtlasInput, load_atlas_input
from chunkseg.atlas_building.reference_space import (
    ReferenceSpace,
    compute_mean_transform,
    create_enclosing_grid,
)
from chunkseg.atlas_building.template_registration import register_bone_to_template
from chunkseg.cohorts import Subject
from chunkseg.errors import SubjectError, UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.scheduling import iterate_subjects, map_subjects
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.resample import resample_to_array
from chunkseg.models.atlas import Atlas
from chunkseg.models.recipe import AlignmentConfig
from chunkseg.preprocessing.alignment import check_matching_planes, register_to_template
from chunkseg.preprocessing.contrast_descriptors import compute_template_correlation
from chunkseg.storage.cache_versions import create_cache_key
from chunkseg.storage.serialisation import compute_hash, register_record
from chunkseg.storage.volume import get_coarse_spacing_mm

TEMPLATE_SUBJECT_COUNT = 24
REFINEMENT_ROUND_COUNT = 2
MIN_RELATIVE_ALIGNMENT = 0.55  # of the median
CHECKPOINT_INTERVAL_S = 30


@register_record("Placed", key="key", template_to_subject="to_subject", alignment="alignment")
@dataclass(frozen=True)
class TemplateRegistration:
    """`key` identifies the scans, the template and the settings. `alignment` is the resulting correlation."""

    key: str
    template_to_subject: Transform
    alignment: float


Registrations = Mapping[str, TemplateRegistration]
"""By subject name."""


@dataclass(frozen=True)
class AtlasBuild:
    """The sums of an atlas, its space, and the registrations of the subjects that were just added."""

    accumulator: AtlasAccumulator
    reference_space: ReferenceSpace
    registrations: Registrations


@dataclass(frozen=True)
class AtlasBuilder:
    """Averages `subjects`. One that fails is added to `excluded_subjects`, with the reason."""

    context: ExecutionContext
    config: AtlasConfig
    subjects: Sequence[Subject]
    excluded_subjects: dict[str, str] = field(default_factory=dict)

    @property
    def remaining_subjects(self) -> list[Subject]:
        return [subject for subject in self.subjects if subject.name not in self.excluded_subjects]

    def build(self, base: Atlas | None) -> AtlasBuild:
        """Build in the space of `base`, or for None in the cohort's mean space."""
        volume_names = [name for name in (self.config.reference_modality, self.config.prior_name) if name]
        if base is None:
            space, initial_registrations = self._build_mean_template(volume_names[0])
            space, registrations = self._register_subjects(space, initial_registrations, "Aligning")
            space = self._centre_space(space, registrations, self.config.spacing_mm)
        elif shared_name := next((name for name in volume_names if name in base.volumes), None):
            space = ReferenceSpace.from_atlas(base, shared_name)
            space, registrations = self._register_subjects(space, {}, "Aligning")
        elif "t1" in base.volumes and not self.config.modalities:
            space, initial_registrations = self._build_mean_template(volume_names[0])
            space = self._link_space_to_atlas(space, base)
            space, registrations = self._register_subjects(space, initial_registrations, "Aligning")
        else:
            raise UsageError(
                f"The atlas has {', '.join(base.volumes)}, and no volume to register this cohort to. "
                f"Give one with a {volume_names[0]}."
            )
        accumulator = self._add_subjects(AtlasAccumulator(space.grid), space, registrations, "Averaging")
        return AtlasBuild(accumulator, space, registrations)

    def extend(self, space: ReferenceSpace, accumulator: AtlasAccumulator) -> AtlasBuild:
        """Add the subjects to the sums of an earlier atlas, with its template and its limit on alignment."""
        if not self.remaining_subjects:
            return AtlasBuild(accumulator, space, {})
        space, registrations = self._register_subjects(space, {}, "Aligning")
        return AtlasBuild(
            self._add_subjects(accumulator, space, registrations, "Averaging"), space, registrations
        )

    def _build_mean_template(self, volume_name: str) -> tuple[ReferenceSpace, Registrations]:
        """Build an unbiased template: register a sample to its subject of median size, then to its mean."""
        shuffled_subjects = sorted(self.subjects, key=lambda subject: compute_hash(subject.name))
        size_by_subject: dict[Subject, float] = {}
        for batch in itertools.batched(shuffled_subjects, TEMPLATE_SUBJECT_COUNT, strict=False):
            size_by_subject = self._map_inputs(
                "Reading", batch, lambda atlas_input, _: self._measure_size(atlas_input, volume_name)
            )
            if size_by_subject:
                break
        self._require_results(size_by_subject)
        sample = sorted(size_by_subject, key=size_by_subject.__getitem__)
        median_subject = sample[len(sample) // 2]
        images = self._map_inputs(
            None, [median_subject], lambda atlas_input, _: atlas_input.load_registration_image(volume_name)
        )
        self._require_results(images)

        template = images[median_subject]
        space = ReferenceSpace(template, None, volume_name, template.grid)
        registrations: Registrations = {}
        for _ in range(REFINEMENT_ROUND_COUNT):
            # Exclusions last for one round only: a subject that fails against one template may fit the next.
            round_builder = replace(self, subjects=sample, excluded_subjects=dict(self.excluded_subjects))
            space, registrations = round_builder._refine_template(space, registrations)
        return space, registrations

    def _refine_template(
        self, space: ReferenceSpace, initial_registrations: Registrations
    ) -> tuple[ReferenceSpace, Registrations]:
        """Return the space of the registered subjects' mean, and their registrations to that mean."""
        space, registrations = self._register_subjects(space, initial_registrations, "Refining the template")
        space = self._centre_space(space, registrations, get_coarse_spacing_mm(space.template.grid))
        accumulator = self._add_subjects(
            AtlasAccumulator(space.grid), space, registrations, None, only_template=True
        )
        mean = Image(accumulator.compute_means(np.nan)[space.volume_name], space.grid)
        registrations = {
            name: replace(
                entry, template_to_subject=space.to_template.append_transform(entry.template_to_subject)
            )
            for name, entry in registrations.items()
        }
        return ReferenceSpace(mean, None, space.volume_name, mean.grid), registrations

    def _measure_size(self, atlas_input: AtlasInput, volume_name: str) -> float:
        return self.context.load_or_compute(
            "atlas-size",
            [atlas_input.key, volume_name],
            lambda _: self.context.run_task("size", _measure_foreground_ml, atlas_input, volume_name),
        )

    def _centre_space(
        self, space: ReferenceSpace, registrations: Registrations, spacing_mm: float
    ) -> ReferenceSpace:
        """Move `space` to the subjects' mean size and pose. An atlas without a prior is made symmetric."""
        is_symmetric = self.config.prior_name is None and 2 in space.template.grid.to_canonical().axes
        transforms = [registration.template_to_subject for registration in registrations.values()]
        to_template = compute_mean_transform(space.template, transforms, is_symmetric)
        grid = create_enclosing_grid(space.template, to_template, spacing_mm)
        return replace(space, grid=grid, to_template=to_template, is_symmetric=is_symmetric)

    def _link_space_to_atlas(self, space: ReferenceSpace, atlas: Atlas) -> ReferenceSpace:
        """Move `space`, whose template is a mean skull, to that of the T1 of `atlas`."""
        bone = space.template
        try:
            check_matching_planes(bone.grid, atlas.grid)
        except SubjectError as error:
            raise UsageError(f"The cohort does not fit the template: {error}") from None
        t1 = atlas.get_image("t1", get_coarse_spacing_mm(bone.grid))
        atlas_to_bone = self.context.load_or_compute(
            "bone-registration",
            [t1, bone],
            lambda _: self.context.run_task("register-bone", register_bone_to_template, t1, bone),
        )
        return replace(space, grid=atlas.grid, to_template=atlas_to_bone)

    def _register_subjects(
        self, space: ReferenceSpace, initial_registrations: Registrations, title: str
    ) -> tuple[ReferenceSpace, Registrations]:
        """Register each subject to `space.template`, and exclude those that correlate poorly with it.

        Returns `space` with its `median_alignment`, and the registrations of the other subjects.
        """
        context, config = self.context, self.config.alignment
        template_key = compute_hash(space.template, space.brain_mask, space.volume_name)

        def register_subject(atlas_input: AtlasInput, subject: Subject) -> TemplateRegistration:
            check_matching_planes(atlas_input.grid, space.template.grid)
            initial = initial_registrations.get(subject.name)
            initial_transform = initial.template_to_subject if initial else None

            def register(key: str) -> TemplateRegistration:
                shared_space = context.broadcast_value("template", template_key, space)
                return context.run_task(
                    "register", _register_input, key, atlas_input, shared_space, config, initial_transform
                )

            inputs = [atlas_input.key, template_key, config.model_dump(), initial_transform]
            return context.load_or_compute("atlas-registration", inputs, register)

        results = self._map_inputs(title, self.subjects, register_subject)
        self._require_results(results)
        median = space.median_alignment or float(np.median([result.alignment for result in results.values()]))
        registrations = {}
        for subject, registration in results.items():
            if registration.alignment < MIN_RELATIVE_ALIGNMENT * median:
                self.excluded_subjects[subject.name] = (
                    f"the registration failed (correlation {registration.alignment:.2f}; "
                    f"median {median:.2f}). Check that the scan shows a head."
                )
            else:
                registrations[subject.name] = registration
        return replace(space, median_alignment=median), registrations

    def _add_subjects(
        self,
        accumulator: AtlasAccumulator,
        space: ReferenceSpace,
        registrations: Registrations,
        title: str | None,
        only_template: bool = False,
    ) -> AtlasAccumulator:
        """Add each subject's volumes, or only its registration image. A checkpoint lets this be resumed."""
        context, config = self.context, self.config
        registration_keys = {name: registrations[name].key for name in sorted(registrations)}
        checkpoint_key = create_cache_key(
            "atlas-sums",
            [config.volume_names, config.prior_name, only_template, space, accumulator, registration_keys],
        )
        added_names: list[str] = []
        if checkpoint := context.workspace.load_record(checkpoint_key):
            added_names, sums = checkpoint
            accumulator = AtlasAccumulator.from_checkpoint(accumulator.grid, sums)

        def compute_contributions(subject: Subject) -> dict[str, bytes]:
            atlas_input = load_atlas_input(context, subject, config)
            to_subject = space.to_template.append_transform(registrations[subject.name].template_to_subject)
            if only_template:
                return context.run_task(
                    "resample",
                    _encode_registration_image,
                    atlas_input,
                    space.volume_name,
                    space.grid,
                    to_subject,
                )
            return context.run_task("resample", _encode_volumes, atlas_input, config, space.grid, to_subject)

        skipped_names, checkpoint_time = set(added_names), time.monotonic()
        pending = [subject for subject in self.remaining_subjects if subject.name not in skipped_names]
        results = iterate_subjects(context, title, pending, compute_contributions) if pending else ()
        for finished_count, result in enumerate(results, 1):
            if result.failure:
                self.excluded_subjects[result.subject.name] = result.failure
            elif result.value:
                accumulator.add_contributions(result.value, space.is_symmetric)
                added_names.append(result.subject.name)
            if finished_count == len(pending) or time.monotonic() - checkpoint_time > CHECKPOINT_INTERVAL_S:
                context.workspace.save_record(checkpoint_key, [added_names, accumulator.to_checkpoint()])
                checkpoint_time = time.monotonic()
        self._require_results(accumulator.totals)
        return accumulator

    def _map_inputs[T](
        self, title: str | None, subjects: Sequence[Subject], function: Callable[[AtlasInput, Subject], T]
    ) -> dict[Subject, T]:
        """Apply `function` to the input of each of `subjects` that is not excluded, and record failures."""
        results = map_subjects(
            self.context,
            title,
            [subject for subject in subjects if subject.name not in self.excluded_subjects],
            lambda subject: function(load_atlas_input(self.context, subject, self.config), subject),
        )
        self.excluded_subjects.update(
            {result.subject.name: result.failure for result in results if result.failure}
        )
        return {result.subject: result.value for result in results if result.value is not None}

    def _require_results(self, results: Collection[object]) -> None:
        if not results:
            name, reason = next(iter(self.excluded_subjects.items()), ("", "the cohort is empty."))
            raise UsageError(f"No subject can be used for the atlas. {name}: {reason}")


def _measure_foreground_ml(atlas_input: AtlasInput, volume_name: str) -> float:
    image = atlas_input.load_registration_image(volume_name)
    return float((image.array > 0.3).sum() * image.grid.voxel_ml)


def _register_input(
    key: str,
    atlas_input: AtlasInput,
    space: ReferenceSpace,
    config: AlignmentConfig,
    initial_template_to_subject: Transform | None,
) -> TemplateRegistration:
    template, image = space.template, atlas_input.load_registration_image(space.volume_name)
    if space.brain_mask and atlas_input.preprocessed and atlas_input.preprocessed.is_stripped:
        template = template.with_array(template.array * space.brain_mask.array)
    initial_transform = initial_template_to_subject.linear.inverse() if initial_template_to_subject else None
    subject_to_template = register_to_template(
        image,
        template,
        config,
        "nmi" if atlas_input.has_modality(space.volume_name) else "correlation",
        initial_transform,
    )
    template_to_subject = subject_to_template.inverse()
    registered = resample_to_array(image, template.grid, template_to_subject, fill_value=np.nan)
    return TemplateRegistration(
        key, template_to_subject, compute_template_correlation(registered, template.array, -1)
    )


def _encode_registration_image(
    atlas_input: AtlasInput, volume_name: str, grid: Grid, to_subject: Transform
) -> dict[str, bytes]:
    # A label image may be cropped to its foreground, so what lies beyond it is background, not unknown.
    fill_value = None if atlas_input.has_only_label_image else np.nan
    values = resample_to_array(
        atlas_input.load_registration_image(volume_name), grid, to_subject, fill_value=fill_value
    )
    return {volume_name: encode_contribution(values)}


def _encode_volumes(
    atlas_input: AtlasInput, config: AtlasConfig, grid: Grid, to_subject: Transform
) -> dict[str, bytes]:
    volumes = atlas_input.resample_volumes(config, grid, to_subject)
    return {name: encode_contribution(values) for name, values in volumes.items()}
