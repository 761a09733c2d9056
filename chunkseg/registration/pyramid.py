"""Preprocessing for registration: a smoothed pyramid of three levels, with intensities in [0, 1]."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from chunkseg.errors import SubjectError
from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import downsample_image

FOREGROUND_THRESHOLD = 0.1
"""The scaled intensity above which a voxel is not air."""

MIN_FOREGROUND_VOXELS = 8
RANGE_SAMPLE_COUNT = 20_000
MIN_RANGE_SAMPLE_COUNT = 64

_BLANK_IMAGE_MESSAGE = (
    "an image is blank or too small, so it cannot be registered. Check the scan and its mask."
)


@dataclass(frozen=True)
class RegistrationPyramid:
    """One image at three resolutions.

    Attributes
    ----------
    levels : tuple of Image
        From coarse to fine. Unknown voxels are NaN.
    foreground_mask : ndarray of bool
        Foreground of the coarsest level.
    cells : (N, 3) ndarray of int
        Indices of the coarsest level's voxels in or adjacent to the foreground.
    """

    levels: tuple[Image, ...]
    foreground_mask: np.ndarray
    cells: np.ndarray

    @classmethod
    def from_image(cls, image: Image, finest_mm: float) -> Self:
        """Build levels of `image` at about 8 mm, 4 mm and `finest_mm`, none finer than `finest_mm`."""
        if image.array.ndim != 3 or len(image.grid.axes) < 2:
            raise SubjectError(
                f"an image of shape {image.array.shape} cannot be registered. Use one volume or one slice."
            )
        image = image.with_array(np.ascontiguousarray(image.array, np.float32))
        valid_mask = np.isfinite(image.array)
        if not valid_mask.all():  # after binning, the second channel is the valid fraction of each voxel
            valid_values = np.where(valid_mask, image.array, 0)
            image = image.with_array(np.stack([valid_values, valid_mask], dtype=np.float32))
        levels: list[Image] = []
        for spacing_mm in (finest_mm, max(finest_mm, 4.0), max(finest_mm, 8.0)):
            if get_finest_spacing(image.grid) < spacing_mm / 1.5:
                image = downsample_image(image, spacing_mm)
            levels.insert(0, _smooth_level(image, spacing_mm))

        minimum, maximum = _estimate_intensity_range(levels[-1].array)
        for level in levels:
            array = level.array
            array -= minimum
            array /= maximum - minimum
            np.clip(array, 0, 1, out=array)

        coarsest = levels[0]
        foreground_mask = coarsest.array > min(FOREGROUND_THRESHOLD, np.nan_to_num(coarsest.array).max() / 2)
        if foreground_mask.sum() < MIN_FOREGROUND_VOXELS or len(coarsest.grid.axes) < 2:
            raise SubjectError(_BLANK_IMAGE_MESSAGE)
        dilated_mask = apply_gaussian_filter(foreground_mask, 0.8) > 0.1
        return cls(tuple(levels), foreground_mask, np.argwhere(dilated_mask))

    def get_foreground_points(self) -> np.ndarray:
        """Return the world points (N, 3) of the coarsest level's foreground voxels."""
        return self.levels[0].grid.index_to_world(np.argwhere(self.foreground_mask))


def normalise_local_contrast(image: Image, sigma_voxels: float = 2.0, min_deviation: float = 0.05) -> Image:
    """Replace each voxel with its local z-score, which removes gain and bias field.

    Parameters
    ----------
    image : Image
        A pyramid level. NaN voxels are ignored, and stay NaN.
    sigma_voxels : float, optional
        Standard deviation of the Gaussian window, in voxels of the finest axis.
    min_deviation : float, optional
        Added in quadrature to the local standard deviation, so that noise in flat regions is not amplified.

    Returns
    -------
    Image
        Z-scores from −3 to 3, mapped to [0, 1].
    """
    sigmas = sigma_voxels * get_finest_spacing(image.grid) / image.grid.spacing
    valid_mask = np.isfinite(image.array)
    valid_weights = None if valid_mask.all() else np.maximum(apply_gaussian_filter(valid_mask, sigmas), 1e-6)

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        if valid_weights is None:
            return apply_gaussian_filter(values, sigmas)
        return apply_gaussian_filter(np.where(valid_mask, values, 0), sigmas) / valid_weights

    residuals = image.array - compute_local_mean(image.array)
    variance = compute_local_mean(residuals**2) + min_deviation**2
    six_deviations = np.sqrt(36 * variance)
    return image.with_array(np.clip(0.5 + residuals / six_deviations, 0, 1))


def get_finest_spacing(grid: Grid) -> float:
    """Return the smallest voxel size of `grid` in mm, ignoring the thickness of a slice."""
    return float(grid.spacing[list(grid.axes)].min())


def _smooth_level(image: Image, spacing_mm: float) -> Image:
    """Smooth one channel, or the two channels (values, valid fraction) into one with NaN where unknown."""
    sigma_voxels = np.minimum(0.6 * spacing_mm / image.grid.spacing, 0.66)
    if image.array.ndim == 3:
        return image.with_array(apply_gaussian_filter(image.array, sigma_voxels))
    values, valid_fraction = image.array
    weights = np.where(valid_fraction >= 0.5, apply_gaussian_filter(valid_fraction, sigma_voxels), np.nan)
    return image.with_array(apply_gaussian_filter(values, sigma_voxels) / weights)


def _estimate_intensity_range(array: np.ndarray) -> tuple[float, float]:
    """Return the 1st percentile of `array` and the 99th of its foreground, which exclude metal."""
    stride = max(round((array.size / RANGE_SAMPLE_COUNT) ** (1 / 3)), 1)
    values = array[::stride, ::stride, ::stride]
    values = np.sort(values[np.isfinite(values)])
    if len(values) < MIN_RANGE_SAMPLE_COUNT or values[0] == values[-1]:
        raise SubjectError(_BLANK_IMAGE_MESSAGE)
    minimum = values[len(values) // 100]
    foreground_values = values[values > minimum + 0.02 * (values[-1] - minimum)]
    if not len(foreground_values):
        return values[0], minimum
    return minimum, foreground_values[len(foreground_values) * 99 // 100]
