"""Fitting of each modality's intensity normalisation, from the voxels inside the registered atlas brain."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.filters.gains import estimate_symmetric_gain
from chunkseg.geometry import IDENTITY, Grid, Transform
from chunkseg.geometry.resample import resample_to_array
from chunkseg.models.atlas import Atlas
from chunkseg.models.channel_spec import BRAIN_DEPTH
from chunkseg.models.recipe import NormalisationMethod
from chunkseg.preprocessing.alignment import (
    AtlasRegistration,
    AtlasTransforms,
    RegisteredSubject,
    create_symmetric_grid,
    select_template,
)
from chunkseg.preprocessing.contrast_descriptors import (
    compute_contrast_descriptors,
    compute_template_correlation,
)
from chunkseg.preprocessing.corrected_scan import PreprocessedSubject
from chunkseg.preprocessing.intensity_normalisation import IntensityNormalisation

VOLUME_SPACING_MM, SLICE_SPACING_MM = 4.0, 2.0
MIN_BRAIN_INTENSITY = 0.02
MIN_BRAIN_VOXEL_COUNT = 20
MAX_SCALED_INTENSITY = 4
MIN_STANDARD_DEVIATION = 0.02


def normalise_intensities(
    context: ExecutionContext,
    subject: PreprocessedSubject,
    transforms: AtlasTransforms,
    atlas: Atlas,
    method: NormalisationMethod,
) -> RegisteredSubject:
    """Fit the normalisation of each scan of `subject`, and measure its correlation with the template."""

    def fit(key: str) -> AtlasRegistration:
        shared_atlas = context.broadcast_value("atlas", atlas.key, atlas)
        return context.run_task(
            "normalise", evaluate_registration, key, subject, transforms, shared_atlas, method
        )

    registration = context.load_or_compute("normalisation", [subject.key, transforms.key, method], fit)
    return RegisteredSubject(subject, registration)


def evaluate_registration(
    key: str,
    subject: PreprocessedSubject,
    transforms: AtlasTransforms | AtlasRegistration,
    atlas: Atlas,
    method: NormalisationMethod,
) -> AtlasRegistration:
    """Compare `subject` with `atlas`: in atlas space, or for a slice of a 3D atlas in the slice's plane."""
    if len(subject.grid.axes) < len(atlas.grid.axes):
        grid = subject.grid.to_canonical().with_spacing(SLICE_SPACING_MM)
        to_subject, to_atlas = IDENTITY, transforms.subject_to_atlas
    else:
        grid = create_symmetric_grid(
            atlas, VOLUME_SPACING_MM if len(subject.grid.axes) == 3 else SLICE_SPACING_MM
        )
        to_subject, to_atlas = transforms.atlas_to_subject, IDENTITY
    unfiltered_scans = {
        modality: replace(scan, use_spline=False, noise_threshold=0)
        for modality, scan in subject.scans.items()
    }
    arrays = replace(subject, scans=unfiltered_scans).resample_to_grid(
        list(subject.scans), grid, to_subject, None, fill_value=np.nan
    )
    reference = arrays[subject.reference_modality]
    template = resample_to_array(select_template(subject, atlas), grid, to_atlas)
    # A defaced region is exactly 0, which says nothing about the alignment.
    alignment = compute_template_correlation(np.where(reference == 0, np.nan, reference), template, 0.1)
    normalisations = _fit_normalisations(arrays, subject.reference_modality, atlas, grid, to_atlas, method)
    return AtlasRegistration(
        key, transforms.subject_to_atlas, transforms.atlas_to_subject, normalisations, alignment
    )


def _fit_normalisations(
    arrays: Mapping[str, np.ndarray],
    reference_modality: str,
    atlas: Atlas,
    grid: Grid,
    to_atlas: Transform,
    method: NormalisationMethod,
) -> dict[str, IntensityNormalisation]:
    """`arrays` are the scans on `grid` by modality, with NaN outside their field of view."""
    if "brain_mask" not in atlas.volumes:
        return {modality: IntensityNormalisation() for modality in arrays}

    def resample_atlas_volume(name: str) -> np.ndarray:
        return resample_to_array(atlas.get_image(name, grid.spacing.max()), grid, to_atlas)

    atlas_brain_mask = resample_atlas_volume("brain_mask") > 0.5
    template = resample_atlas_volume(atlas.select_template_name(reference_modality))
    depth_mm = resample_atlas_volume(BRAIN_DEPTH)
    normalisations = {}
    for modality, values in arrays.items():
        brain_mask = atlas_brain_mask & (values > MIN_BRAIN_INTENSITY)
        if brain_mask.sum() < MIN_BRAIN_VOXEL_COUNT:
            raise SubjectError(
                f"the {modality} scan shows no brain where the atlas has one. Check that it shows a head."
            )
        scale = float(1 / np.median(values[brain_mask]))
        # A modality that the atlas lacks uses the template of its weighting: t1 for t1c.
        template_name = next((name for name in (modality, modality[:2]) if name in atlas.volumes), None)
        if method == "symmetry" and template_name:
            modality_template = resample_atlas_volume(template_name)
            scale *= estimate_symmetric_gain(np.nan_to_num(values * scale), modality_template, brain_mask)
        brain_values = values[brain_mask] * scale
        standard_deviation = float(np.minimum(brain_values, MAX_SCALED_INTENSITY).std())
        normalisations[modality] = IntensityNormalisation(
            scale,
            max(standard_deviation, MIN_STANDARD_DEVIATION),
            compute_contrast_descriptors(brain_values, template[brain_mask], depth_mm[brain_mask]),
        )
    return normalisations
