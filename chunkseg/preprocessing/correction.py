"""Fitting of the corrections that need no atlas: noise, slice gains, bias, scale, and motion between scans.

Each is estimated from a coarse pyramid level.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from chunkseg.anatomy.head_mask import compute_head_mask, compute_signed_depth, is_skull_stripped
from chunkseg.errors import SubjectError
from chunkseg.execution.context import ExecutionContext
from chunkseg.filters.bias import estimate_bias_field
from chunkseg.filters.denoise import estimate_noise_level
from chunkseg.filters.gains import estimate_slice_gains
from chunkseg.geometry import IDENTITY, Image, Transform
from chunkseg.geometry.resample import downsample_image, resample_to_array
from chunkseg.models.recipe import PreprocessingConfig
from chunkseg.preprocessing.corrected_scan import HEAD_CELL_MM, CorrectedScan, PreprocessedSubject
from chunkseg.registration import compute_similarity, register_linear
from chunkseg.storage.volume import Pyramid, save_volume
from chunkseg.storage.workspace import Workspace

MIN_HEAD_WIDTH_MM, MAX_HEAD_WIDTH_MM = 60, 700
MAX_AIR_HU = -500
DEEP_TISSUE_FRACTION = 0.3  # of the greatest depth below the scalp


def correct_scans(
    context: ExecutionContext, pyramids: Mapping[str, Pyramid], config: PreprocessingConfig, spacing_mm: float
) -> PreprocessedSubject:
    """Fit the corrections of one subject's scans.

    Parameters
    ----------
    context
        The workspace and executor.
    pyramids
        The ingested scans by modality. The others are registered to the first.
    config
        The corrections to fit.
    spacing_mm
        The finest spacing at which the scans will be read.
    """

    def fit(key: str) -> PreprocessedSubject:
        return context.run_task(
            "correct", _fit_corrections, context.workspace, key, pyramids, config, spacing_mm
        )

    scan_keys = {modality: pyramid.key for modality, pyramid in pyramids.items()}
    subject = context.load_or_compute("correction", [scan_keys, config.model_dump(), spacing_mm], fit)
    # A corrupt scan is ingested again under the same key at another path, so the stored path may be stale.
    scans = {modality: replace(scan, pyramid=pyramids[modality]) for modality, scan in subject.scans.items()}
    return replace(subject, scans=scans)


def check_volumes(pyramids: Mapping[str, Pyramid]) -> None:
    """Raise `SubjectError` if one of the scans `pyramids` is a single slice, which a network cannot read."""
    for modality, pyramid in pyramids.items():
        if len(pyramid.grid.axes) < 3:
            raise SubjectError(
                f"the {modality} scan is one slice, and this model needs a volume. Give the whole scan, or "
                "train a model for slices: chunkseg train COHORT --recipe skull -o MODEL"
            )


def coregister_scans(reference: Image, other: Image) -> Transform:
    """Return the rigid transform from `reference` to `other`, or the identity unless it fits clearly better.

    Similarities are normalised mutual information, which is 1 for independent images.
    """
    header_similarity = compute_similarity(reference, other, IDENTITY)
    if reference.grid.matches(other.grid):  # the scans have probably been registered already
        refined = register_linear(reference, other, "rigid", initial_transform=IDENTITY)
        if refined.similarity - 1 < 1.15 * (header_similarity - 1) and header_similarity > 1.08:
            return IDENTITY
    registered = register_linear(reference, other, "rigid")
    return registered.transform if registered.similarity - 1 > 1.1 * (header_similarity - 1) else IDENTITY


def _fit_corrections(
    workspace: Workspace,
    key: str,
    pyramids: Mapping[str, Pyramid],
    config: PreprocessingConfig,
    spacing_mm: float,
) -> PreprocessedSubject:
    images = {modality: pyramid.load_coarse_image() for modality, pyramid in pyramids.items()}
    for modality, image in images.items():
        _check_scan(modality, image)
    reference = next(iter(images.values()))
    head_mask = compute_head_mask(reference)
    depth = reference.with_array(compute_signed_depth(reference.with_array(head_mask)).astype(np.float32))
    is_stripped = is_skull_stripped(reference, head_mask)
    min_tissue_depth_mm = 0 if is_stripped else DEEP_TISSUE_FRACTION * depth.array.max()

    scans = {}
    for modality, image in images.items():
        to_scan = IDENTITY if image is reference else coregister_scans(reference, image)
        depth_mm = resample_to_array(depth, image.grid, to_scan.inverse(), fill_value=-1)
        scan = CorrectedScan(pyramids[modality], to_scan, use_spline=config.spline)
        scan = _fit_intensity_corrections(scan, image, depth_mm > 0, config, spacing_mm)
        deep_tissue = scan.correct_intensities(image.array, image.grid)[depth_mm > min_tissue_depth_mm]
        if not deep_tissue.size or (median := np.median(deep_tissue)) <= 0:
            raise SubjectError(
                f"the {modality} scan has no signal inside the head. Check that it is an MR of this subject."
            )
        scans[modality] = replace(scan, gain=float(1 / median))
    cells = downsample_image(reference.with_array(head_mask), HEAD_CELL_MM)
    head_cells = cells.with_array(cells.array > 0)
    return PreprocessedSubject(key, scans, is_stripped, save_volume(workspace, key, depth), head_cells)


def _fit_intensity_corrections(
    scan: CorrectedScan,
    coarse_image: Image,
    head_mask: np.ndarray,
    config: PreprocessingConfig,
    spacing_mm: float,
) -> CorrectedScan:
    if config.denoise or config.slice_gains:
        fine_image = scan.pyramid.select_level(spacing_mm).load()
        if config.denoise:
            scan = replace(scan, noise_threshold=3 * estimate_noise_level(fine_image))
        if config.slice_gains and len(fine_image.grid.axes) == 3:
            scan = replace(scan, gain_fields=[_fit_slice_gain_field(fine_image)])
    if config.bias and head_mask.any():
        values = scan.correct_intensities(coarse_image.array, coarse_image.grid)
        bias_field = estimate_bias_field(coarse_image.with_array(values), head_mask)
        scan = replace(scan, gain_fields=[*scan.gain_fields, bias_field.with_array(1 / bias_field.array)])
    return scan


def _fit_slice_gain_field(image: Image) -> Image:
    """Return one gain for each acquired slice: along the thickest axis, or else the superior one."""
    spacing = image.grid.spacing
    is_anisotropic = spacing.max() > 1.2 * spacing.min()
    slice_axis = int(spacing.argmax() if is_anisotropic else np.abs(image.grid.direction[2]).argmax())
    grid = image.grid.downsample_grid(np.where(np.arange(3) == slice_axis, 1, image.grid.shape))
    return Image(estimate_slice_gains(image, slice_axis).astype(np.float32).reshape(grid.shape), grid)


def _check_scan(modality: str, image: Image) -> None:
    if image.array.min() == image.array.max():
        raise SubjectError(f"the {modality} scan is blank. Export the scan again.")
    width_mm = np.median(image.grid.spacing * image.grid.shape)
    if not MIN_HEAD_WIDTH_MM <= width_mm <= MAX_HEAD_WIDTH_MM:
        raise SubjectError(
            f"the {modality} scan is {width_mm:.3g} mm wide; expected {MIN_HEAD_WIDTH_MM} to "
            f"{MAX_HEAD_WIDTH_MM} mm for a head. Check its voxel size."
        )
    if modality != "ct" and np.quantile(image.array[::2, ::2, ::2], 0.1) < MAX_AIR_HU < image.array.max():
        raise SubjectError(f"the {modality} scan has the values of a CT. Give an MR in that column.")
