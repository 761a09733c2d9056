"""Bias field estimation by N3's histogram sharpening (Sled et al. 1998; Schmidt et al., step 3)."""

import math

import numpy as np
from scipy import linalg

from chunkseg.errors import SubjectError
from chunkseg.filters.regions import compute_bounding_box
from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.geometry import Image

FIELD_SPACING_MM = 6.0
KNOT_SPACING_MM = 60.0
SAMPLE_COUNT = 20_000
ITERATION_COUNT = 30
REWEIGHTING_INTERVAL = 5
MOMENTUM = 0.8
"""Nesterov momentum. Without it, N3 needs hundreds of iterations."""
CURVATURE_PENALTY = 0.02
GRADIENT_PENALTY = 0.004
"""Keeps the field constant where the mask gives no samples."""
OUTLIER_SIGMA_MM = 8.0
OUTLIER_DEVIATIONS = 3.0
"""A region this many median absolute deviations from the median intensity has weight 0.5."""
BIN_COUNT = 128
BLUR_FWHM = 0.2
"""Assumed width of the log field's histogram. N3 uses 0.15, which is less stable on whole heads."""
FWHM_PER_SIGMA = 2.355
WIENER_NOISE = 0.01


def estimate_bias_field(image: Image, mask: np.ndarray) -> Image:
    """Estimate the smooth multiplicative bias field of `image`.

    Parameters
    ----------
    image : Image
        Magnitude MR volume or slice.
    mask : ndarray
        Voxels to fit (above 0.5), on the grid of `image`. Voxels that are not positive are ignored.

    Returns
    -------
    Image
        The field to divide `image` by, on a coarse grid. Its logarithm has zero mean in `mask`.

    Raises
    ------
    SubjectError
        If `mask` contains no positive voxel.
    """
    valid_mask = (mask > 0.5) & (image.array > 0)
    if not valid_mask.any():
        raise SubjectError(
            "the scan has no positive voxel in the head. Check that it is a magnitude MR image."
        )
    box, spacing = compute_bounding_box(valid_mask), image.grid.spacing
    axes = list(image.grid.axes)
    sample_spacing_mm = (valid_mask.sum() * spacing[axes].prod() / SAMPLE_COUNT) ** (1 / len(axes))
    strides = np.maximum(np.round(sample_spacing_mm / spacing), 1).astype(int)
    sample_slices = tuple(slice(box[axis].start, box[axis].stop, strides[axis]) for axis in range(3))
    sample_mask = valid_mask[sample_slices]
    log_intensities = np.log(image.array[sample_slices][sample_mask], dtype=float)
    sample_bases = [
        _create_spline_basis(np.arange(extent.start, extent.stop, stride), extent, spacing_mm)
        for extent, stride, spacing_mm in zip(box, strides, spacing, strict=True)
    ]
    coefficients = _fit_log_field(log_intensities, sample_mask, sample_bases, strides * spacing)
    sampled_field = _apply_axis_matrices(sample_bases, coefficients)[sample_mask]

    steps = np.maximum(FIELD_SPACING_MM / spacing, 1)
    field_shape = np.ceil((np.array(image.grid.shape) - 1) / steps) + 1
    field_grid = image.grid.derive_grid(field_shape, 0, steps)
    field_bases = [
        _create_spline_basis(np.arange(length) * step, extent, spacing_mm)
        for length, step, extent, spacing_mm in zip(field_grid.shape, steps, box, spacing, strict=True)
    ]
    log_field = _apply_axis_matrices(field_bases, coefficients)
    log_field = np.clip(log_field, sampled_field.min(), sampled_field.max()) - sampled_field.mean()
    return Image(np.exp(log_field).astype(np.float32), field_grid)


def _fit_log_field(
    log_intensities: np.ndarray, sample_mask: np.ndarray, bases: list[np.ndarray], spacing: np.ndarray
) -> np.ndarray:
    """Return the spline coefficients of the log field that best sharpens the samples' histogram."""
    shape, sample_count = tuple(basis.shape[1] for basis in bases), len(log_intensities)
    basis_products = [np.einsum("ni,nj->ijn", basis, basis).reshape(-1, len(basis)) for basis in bases]
    gram = _apply_axis_matrices(basis_products, sample_mask / sample_count).reshape(np.repeat(shape, 2))
    penalty = (
        CURVATURE_PENALTY * _create_difference_penalty(shape, order=2)
        + GRADIENT_PENALTY * _create_difference_penalty(shape, order=1)
    ) / math.prod(shape)
    cholesky_factor = linalg.cho_factor(gram.transpose(0, 2, 4, 1, 3, 5).reshape(penalty.shape) + penalty)

    transposed_bases = [basis.T for basis in bases]
    flat_indices, residuals = np.flatnonzero(sample_mask), np.zeros(sample_mask.shape)
    coefficients, velocity = np.zeros(shape), np.zeros(shape)
    for iteration in range(ITERATION_COUNT):
        lookahead = coefficients + MOMENTUM * velocity
        corrected = log_intensities - _apply_axis_matrices(bases, lookahead).ravel()[flat_indices]
        if iteration % REWEIGHTING_INTERVAL == 0:
            weights = _compute_inlier_weights(corrected, sample_mask, spacing)
        residuals.ravel()[flat_indices] = weights * _estimate_residual_bias(corrected, weights) / sample_count
        descent = _apply_axis_matrices(transposed_bases, residuals).ravel() - penalty @ lookahead.ravel()
        update = linalg.cho_solve(cholesky_factor, descent, check_finite=False).reshape(shape)
        velocity = MOMENTUM * velocity + update
        coefficients = coefficients + velocity
    return coefficients


def _compute_inlier_weights(
    log_intensities: np.ndarray, sample_mask: np.ndarray, spacing: np.ndarray
) -> np.ndarray:
    """Return sample weights that fall to 0 in unusually bright or dark regions, such as a tumour."""
    deviations = np.zeros(sample_mask.shape, np.float32)
    deviations[sample_mask] = np.clip(log_intensities - np.median(log_intensities), -0.5, 0.5)
    regional_deviations = apply_gaussian_filter(deviations, OUTLIER_SIGMA_MM / spacing)[sample_mask]
    regional_deviations -= np.median(regional_deviations)
    half_weight_deviation = OUTLIER_DEVIATIONS * np.median(np.abs(regional_deviations)) + 1e-3
    return 1 / (1 + (regional_deviations / half_weight_deviation) ** 6)


def _estimate_residual_bias(log_intensities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each log intensity minus its expected true value under the deconvolved histogram."""
    bin_width = BLUR_FWHM / 8
    padded_bin_count = 2 * BIN_COUNT  # prevents wrap-around in the FFT
    positions = (log_intensities - log_intensities.mean()) / bin_width + BIN_COUNT / 2
    positions = np.clip(positions, 0, BIN_COUNT - 1.001)
    lower_bins = positions.astype(np.intp)
    fractions = positions - lower_bins
    upper_weights = np.bincount(lower_bins, weights * fractions, padded_bin_count)
    histogram = np.bincount(lower_bins, weights, padded_bin_count) - upper_weights + np.roll(upper_weights, 1)

    frequencies = np.fft.rfftfreq(padded_bin_count, bin_width)
    blur_spectrum = np.exp(-2 * (np.pi * frequencies * BLUR_FWHM / FWHM_PER_SIGMA) ** 2)
    sharpened_spectrum = np.fft.rfft(histogram) * blur_spectrum / (blur_spectrum**2 + WIENER_NOISE)
    sharpened = np.maximum(np.fft.irfft(sharpened_spectrum), 0) + 1e-6

    bin_centres = np.arange(padded_bin_count) * bin_width
    first_moment, mass = np.fft.irfft(np.fft.rfft([sharpened * bin_centres, sharpened]) * blur_spectrum)
    bias_by_bin = bin_centres - first_moment / mass
    bias_by_bin[:2] = bias_by_bin[BIN_COUNT - 2 :] = 0  # clipped samples carry no information on the field
    return bias_by_bin[lower_bins] + fractions * np.diff(bias_by_bin)[lower_bins]


def _create_spline_basis(indices: np.ndarray, extent: slice, spacing_mm: float) -> np.ndarray:
    """Return cubic B-splines that span `extent` and are constant outside it, with one row per index."""
    length = extent.stop - extent.start - 1
    if length == 0:
        return np.ones((len(indices), 1))
    span_count = max(round(length * spacing_mm / KNOT_SPACING_MM), 1)
    positions = np.clip((indices - extent.start) / length, 0, 1) * span_count
    knot_distances = np.abs(positions[:, None] - np.arange(-1, span_count + 2))
    return (np.maximum(2 - knot_distances, 0) ** 3 - 4 * np.maximum(1 - knot_distances, 0) ** 3) / 6


def _create_difference_penalty(shape: tuple[int, ...], order: int) -> np.ndarray:
    """Return the quadratic form that sums the squared differences of `order` along every axis."""
    penalty = np.zeros((math.prod(shape),) * 2)
    for axis in range(3):
        factors = [np.eye(length) for length in shape]
        differences = np.diff(factors[axis], order, axis=0)
        factors[axis] = differences.T @ differences
        penalty += np.kron(factors[0], np.kron(factors[1], factors[2]))
    return penalty


def _apply_axis_matrices(matrices: list[np.ndarray], array: np.ndarray) -> np.ndarray:
    """Multiply the 3D `array` by one of `matrices` along each axis."""
    matrix_z, matrix_y, matrix_x = matrices
    planes = (matrix_z @ array.reshape(len(array), -1)).reshape(len(matrix_z), *array.shape[1:])
    return matrix_y @ planes @ matrix_x.T
