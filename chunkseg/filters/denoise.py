"""Edge-preserving noise reduction with Smith and Brady's SUSAN filter (Schmidt et al., step 1)."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.geometry import Image
from chunkseg.jit import compile_kernel

SUSAN_HALO_VOXELS = 1
CENTRE_WEIGHT = 0.5
"""The original filter uses 0, which gives a thin bright layer the value of one dissimilar neighbour."""
MAX_RELATIVE_SPACING = 2.0
"""An axis is not filtered if its spacing is at least this multiple of the finest spacing."""
MAD_TO_SIGMA = 1.4826
TILE_VOXELS = 512


def estimate_noise_level(image: Image) -> float:
    """Estimate the standard deviation of the noise in the tissue of `image`.

    Parameters
    ----------
    image : Image
        Volume or slice, at the resolution at which it will be denoised: binning lowers the noise.

    Returns
    -------
    float
        Standard deviation in the units of `image`, or 0 if it is constant.
    """
    residuals = intensities = np.asarray(image.array, np.float32)
    usable_axes = [axis for axis in range(3) if intensities.shape[axis] > 2]
    finest_axes = sorted(usable_axes, key=lambda axis: image.grid.spacing[axis].round(2))[:2]
    for axis in finest_axes:  # Immerkær's operator: second differences along two axes cancel most anatomy
        residuals = np.diff(residuals, 2, axis) / np.float32(np.sqrt(6))
        intensities = intensities[(slice(None),) * axis + (slice(1, -1),)]
    tissue_mask = intensities > intensities.mean()
    if not tissue_mask.any():
        return 0.0
    return MAD_TO_SIGMA * float(np.median(np.abs(residuals[tissue_mask])))


def apply_susan_filter(array: np.ndarray, spacing: ArrayLike, threshold: float) -> np.ndarray:
    """Replace each voxel with a weighted mean of its neighbours of similar intensity.

    Parameters
    ----------
    array : (Z, Y, X) ndarray
        Input. Zeros are background: they stay zero, and are excluded from the means.
    spacing : float or (3,) array_like
        Voxel size along z, y and x.
    threshold : float
        Intensity difference at which a neighbour's weight falls to 1/e. Three times the noise level suits
        MR images. If it is not positive, `array` is not filtered.

    Returns
    -------
    (Z, Y, X) ndarray of float32
        Filtered array. The halo is `SUSAN_HALO_VOXELS`.
    """
    values = np.asarray(array, np.float32)
    if threshold <= 0 or values.size == 1:
        return values
    relative_spacing = np.where(np.array(values.shape) > 1, spacing, np.inf)
    relative_spacing = relative_spacing / relative_spacing.min()
    axis_offsets = [(-1, 0, 1) if ratio < MAX_RELATIVE_SPACING else (0,) for ratio in relative_spacing]
    offsets = np.array([offset for offset in itertools.product(*axis_offsets) if any(offset)])
    squared_distances = ((offsets * np.minimum(relative_spacing, MAX_RELATIVE_SPACING)) ** 2).sum(axis=1)
    spatial_weights = np.exp(-0.5 * squared_distances).astype(np.float32)

    padded = np.ascontiguousarray(np.pad(values, 1, "edge"))
    flat_offsets = offsets @ np.array([padded[0].size, padded.shape[2], 1])
    output = np.zeros_like(padded)
    _filter_flat_array(
        padded.ravel(), flat_offsets, spatial_weights, np.float32(0.25 / threshold), output.ravel()
    )
    return np.ascontiguousarray(output[1:-1, 1:-1, 1:-1])


@compile_kernel()
def _filter_flat_array(
    values: np.ndarray,
    flat_offsets: np.ndarray,
    spatial_weights: np.ndarray,
    intensity_scale: float,
    output: np.ndarray,
) -> None:
    """Apply SUSAN to a padded, flattened array. `intensity_scale` is 1 / (4 × threshold)."""
    zero, one, centre_weight = np.float32(0), np.float32(1), np.float32(CENTRE_WEIGHT)
    value_sums, weight_sums = np.empty(TILE_VOXELS, np.float32), np.empty(TILE_VOXELS, np.float32)
    sorted_neighbours = np.empty(len(flat_offsets), np.float32)
    stop = len(values) - flat_offsets[-1]
    for start in range(flat_offsets[-1], stop, TILE_VOXELS):
        centres = values[start : min(start + TILE_VOXELS, stop)]
        if not centres.any():
            continue
        value_sums[:], weight_sums[:] = 0, 0
        for k in range(len(flat_offsets)):
            neighbours, spatial_weight = values[start + flat_offsets[k] :], spatial_weights[k]
            for i in range(len(centres)):
                # (1 − x / 16)¹⁶ approximates exp(−x). It vectorises, and is 0 at four times the threshold.
                difference = (neighbours[i] - centres[i]) * intensity_scale
                weight = max(one - difference * difference, zero)
                weight = weight if weight > np.float32(0.1) and neighbours[i] != 0 else zero
                for _ in range(4):
                    weight *= weight
                value_sums[i] += spatial_weight * weight * neighbours[i]
                weight_sums[i] += spatial_weight * weight
        for i in range(len(centres)):
            centre = centres[i]
            if centre == 0:
                continue
            if weight_sums[i] > 0:
                output[start + i] = (value_sums[i] + centre_weight * centre) / (
                    weight_sums[i] + centre_weight
                )
                continue
            # No neighbour is similar. Impulse noise gets the neighbours' median; a steep edge is unchanged.
            count = 0
            for flat_offset in flat_offsets:  # insertion sort
                neighbour, rank = values[start + i + flat_offset], count
                if neighbour != 0:
                    while rank and sorted_neighbours[rank - 1] > neighbour:
                        sorted_neighbours[rank] = sorted_neighbours[rank - 1]
                        rank -= 1
                    sorted_neighbours[rank] = neighbour
                    count += 1
            is_impulse = count > 0 and not sorted_neighbours[0] < centre < sorted_neighbours[count - 1]
            output[start + i] = sorted_neighbours[count // 2] if is_impulse else centre
