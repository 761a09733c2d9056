"""Linear attenuation coefficients at 511 keV, for PET attenuation correction."""

from pathlib import Path

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.errors import ChunksegError, SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.exporters import pseudo_ct
from chunkseg.exporters.skull_atlas import (
    MAX_UNCOVERED_BRAIN_FRACTION,
    compute_field_of_view_mask,
    load_skull_model,
    register_to_skull_atlas,
)
from chunkseg.exporters.subject import ExportSubject
from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.interpolation import interpolate_points
from chunkseg.geometry.resample import downsample_image, resample_to_image
from chunkseg.io import read_image, write_image
from chunkseg.outputs.results_directory import LABELS_FILE
from chunkseg.preprocessing.alignment import RegisteredSubject
from chunkseg.reporting.redaction import redact_paths
from chunkseg.storage.volume import Volume

BONE_BREAKPOINT_HU = 47
MIN_SIGMA_VOXELS = 0.1
CHECK_SPACING_MM = 4.0
SCALP_TOLERANCE_MM = 8.0  # PET's point spread carries signal this far beyond the skin
MAX_EXTERNAL_SIGNAL_FRACTION = 0.2


def compute_attenuation_per_cm(hu: np.ndarray) -> np.ndarray:
    """Convert CT values to attenuation at 511 keV (Carney et al., Med. Phys. 33, 2006).

    Parameters
    ----------
    hu : ndarray
        Hounsfield units at 120 kVp.

    Returns
    -------
    ndarray of float32
        In cm⁻¹, and never negative.
    """
    hu_above_air = np.maximum(hu.astype(np.float32) + 1000, 0)
    return np.where(hu <= BONE_BREAKPOINT_HU, 9.6e-5 * hu_above_air, 5.10e-5 * hu_above_air + 0.0471)


def average_onto_grid(image: Image, grid: Grid) -> Image:
    """Resample `image` to `grid` with anti-aliasing, so that thin bone keeps its total attenuation."""
    target_to_source = np.linalg.solve(image.grid.affine[:3, :3], grid.affine[:3, :3])
    widths_voxels = np.linalg.norm(target_to_source, axis=1)
    sigmas_voxels = np.sqrt(np.maximum(widths_voxels**2 - 1, 0) / 12)  # a box of width w has variance w² / 12
    sigmas_voxels[sigmas_voxels <= MIN_SIGMA_VOXELS] = 0
    return resample_to_image(image.with_array(apply_gaussian_filter(image.array, sigmas_voxels)), grid)


def collect_inputs(context: ExecutionContext, export: ExportSubject) -> tuple[Volume | None, Grid | None]:
    """Return the inputs of the pseudo-CT and the grid of the checked reference image, for `write_files`."""
    if not export.options.reference:
        return *pseudo_ct.collect_inputs(context, export), None
    reference = _read_reference(export.options.reference, export.subject.name)
    registered = register_to_skull_atlas(context, export)
    _check_brain_coverage(reference.grid, registered)
    _check_signal_inside_head(reference, registered)
    return *pseudo_ct.collect_inputs(context, export), reference.grid


def write_files(
    directory: Path, export: ExportSubject, predicted: Volume | None, reference_grid: Grid | None
) -> None:
    """Write ``<subject>/mu-map.nii.gz`` below `directory`, on `reference_grid` or else on the T1's grid."""
    hounsfield = pseudo_ct.compute_pseudo_ct(export, predicted)
    mu_map = hounsfield.with_array(compute_attenuation_per_cm(hounsfield.array))
    if reference_grid:
        mu_map = average_onto_grid(mu_map, reference_grid)
        if not mu_map.array.any():
            raise SubjectError(
                "the head lies outside the grid of --reference. Pass an image in the coordinates of the t1."
            )
    path = directory / export.subject.directory_name / "mu-map.nii.gz"
    write_image(path, mu_map, reference=export.results_directory / LABELS_FILE)


def _read_reference(path_template: str, subject_name: str) -> Image:
    source = path_template.replace("{subject}", subject_name)
    try:
        return read_image(source)
    except ChunksegError as error:  # the message goes into the export's table, which must hold no path
        raise SubjectError(redact_paths(str(error), Subject(subject_name, {"reference": source}))) from None


def _check_brain_coverage(reference_grid: Grid, registered: RegisteredSubject) -> None:
    """Refuse a T1 that omits brain inside `reference_grid`, where the attenuation would be that of air."""
    atlas_points = load_skull_model().atlas.find_region_points("brain_mask", 0.5)
    points = registered.registration.atlas_to_subject(atlas_points)
    is_in_reference = compute_field_of_view_mask(reference_grid, points)
    is_in_t1 = compute_field_of_view_mask(registered.preprocessed.grid, points)
    uncovered_fraction = np.mean(is_in_reference & ~is_in_t1)
    if uncovered_fraction > MAX_UNCOVERED_BRAIN_FRACTION:
        raise SubjectError(
            f"{uncovered_fraction:.0%} of the brain lies inside --reference but outside the t1, and would "
            "attenuate like air. Use a T1 that covers the whole head."
        )


def _check_signal_inside_head(reference: Image, registered: RegisteredSubject) -> None:
    """Refuse a reference whose foreground lies where the T1 shows air. A constant image has no foreground."""
    coarse = downsample_image(reference.with_array(np.nan_to_num(reference.array)), CHECK_SPACING_MM)
    points = coarse.grid.index_to_world(np.moveaxis(np.indices(coarse.grid.shape), 0, -1))
    is_in_t1 = compute_field_of_view_mask(registered.preprocessed.grid, points)
    if np.ptp(coarse.array) == 0 or not is_in_t1.any():
        return
    points, intensities = points[is_in_t1], coarse.array[is_in_t1]
    for _ in range(2):  # the first threshold removes air, and the second scatter and the patient table
        is_foreground = intensities >= min(intensities.mean(), intensities.max())
        points, intensities = points[is_foreground], intensities[is_foreground]
    depths_mm = interpolate_points(registered.preprocessed.depth.load(), points)
    external_fraction = np.mean(depths_mm < -SCALP_TOLERANCE_MM)
    if external_fraction > MAX_EXTERNAL_SIGNAL_FRACTION:
        raise SubjectError(
            f"{external_fraction:.0%} of the foreground of --reference lies outside the head in the t1, so "
            "the two images are in different coordinates. Register the reference to the T1 first."
        )
