"""Intensity augmentation, which imitates other scanners: contrast, shading and slice thickness."""

from dataclasses import replace

import numpy as np

from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Image
from chunkseg.models.atlas import Atlas
from chunkseg.models.recipe import NormalisationMethod, Recipe
from chunkseg.preprocessing.alignment import AtlasRegistration, RegisteredSubject
from chunkseg.preprocessing.corrected_scan import CorrectedScan
from chunkseg.preprocessing.intensity_normalisation import IntensityNormalisation
from chunkseg.preprocessing.normalisation import evaluate_registration
from chunkseg.storage.cache_versions import get_scan_seed
from chunkseg.storage.serialisation import compute_hash

# The standard deviations of the logarithms of the random factors.
GAMMA_SIGMA, SHADING_SIGMA, SCALE_SIGMA, DEVIATION_SIGMA = 0.2, 0.07, 0.04, 0.1
SHADING_KNOT_COUNT = 3  # along each axis
BLUR_PROBABILITY = 0.35
BLUR_RANGE_MM = (0.5, 2.5)  # the largest sigma corresponds to slices of 5 mm


def augment_subject(
    context: ExecutionContext,
    subject: RegisteredSubject,
    augmentation_index: int,
    recipe: Recipe,
    atlas: Atlas,
) -> RegisteredSubject:
    """Return a random variant of `subject`, or for `augmentation_index` 0 the subject itself.

    The variant depends only on `augmentation_index`, `recipe.seed` and the content of the reference scan.
    """
    if augmentation_index == 0:
        return subject
    original, registration, method = subject.preprocessed, subject.registration, recipe.alignment.standardise
    scan_seed = int(compute_hash(get_scan_seed(original.reference_scan.pyramid.key)), 16)
    rng = np.random.default_rng([recipe.seed, augmentation_index, scan_seed])
    scans = {modality: _augment_scan(scan, rng) for modality, scan in original.scans.items()}
    augmented = replace(original, scans=scans)

    def normalise(key: str) -> AtlasRegistration:
        shared_atlas = context.broadcast_value("atlas", atlas.key, atlas)
        fitted = context.run_task(
            "normalise", evaluate_registration, key, augmented, registration, shared_atlas, method
        )
        normalisations = {
            modality: _perturb_normalisation(normalisation, method, rng)
            for modality, normalisation in fitted.normalisations.items()
        }
        return replace(fitted, normalisations=normalisations)

    inputs = [registration.key, augmentation_index, recipe.seed]
    return RegisteredSubject(augmented, context.load_or_compute("augmentation", inputs, normalise))


def _augment_scan(scan: CorrectedScan, rng: np.random.Generator) -> CorrectedScan:
    grid = scan.pyramid.grid
    gamma = rng.lognormal(0, GAMMA_SIGMA)
    knot_grid = grid.downsample_grid(-(-np.array(grid.shape) // SHADING_KNOT_COUNT))
    shading = Image(rng.lognormal(0, SHADING_SIGMA, knot_grid.shape).astype(np.float32), knot_grid)
    blur_axis, sigma_mm = rng.choice(grid.axes), rng.uniform(*BLUR_RANGE_MM)
    blur_mm = [0.0, 0.0, 0.0]
    if rng.random() < BLUR_PROBABILITY:
        blur_mm[blur_axis] = sigma_mm
    return replace(scan, gain_fields=[*scan.gain_fields, shading], gamma=gamma, blur_mm=blur_mm)


def _perturb_normalisation(
    normalisation: IntensityNormalisation, method: NormalisationMethod, rng: np.random.Generator
) -> IntensityNormalisation:
    deviation = normalisation.standard_deviation
    # "spread" divides by the deviation, which would amplify the error in a scan of low contrast.
    scale_sigma = SCALE_SIGMA * deviation / 0.4 if method == "spread" else SCALE_SIGMA
    return replace(
        normalisation,
        scale=normalisation.scale * rng.lognormal(0, scale_sigma),
        standard_deviation=deviation * rng.lognormal(0, DEVIATION_SIGMA),
    )
