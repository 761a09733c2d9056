"""Separable filters with finite kernels, and so with a finite halo. Edge values are replicated."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.jit import compile_kernel

TRUNCATE_SIGMAS = 3.0
SPLINE_RADIUS_VOXELS = 6
"""Radius of the B-spline prefilter. The exact filter has fallen to 0.04% of its peak there."""
TILE_VOXELS = 2048


def compute_gaussian_radius(sigma_voxels: float) -> int:
    """Return the kernel radius, and so the halo, of `apply_gaussian_filter` in voxels."""
    return math.ceil(TRUNCATE_SIGMAS * sigma_voxels - 1e-6)


def apply_gaussian_filter(array: np.ndarray, sigma_voxels: ArrayLike) -> np.ndarray:
    """Smooth `array` with a Gaussian that is truncated at `TRUNCATE_SIGMAS`.

    Parameters
    ----------
    array : (Z, Y, X) ndarray
        Input.
    sigma_voxels : float or (3,) array_like
        Standard deviation in voxels, for all axes or for each. An axis with 0 is not smoothed.

    Returns
    -------
    (Z, Y, X) ndarray of float32
        Smoothed array. It may be `array` itself if no axis is smoothed.
    """
    half_kernels = []
    for sigma in np.broadcast_to(sigma_voxels, 3):
        offsets = np.arange(compute_gaussian_radius(sigma) + 1)
        half_kernels.append(np.exp(-0.5 * (offsets / (sigma or 1)) ** 2))
    return _apply_symmetric_kernels(array, half_kernels)


def compute_spline_coefficients(array: np.ndarray) -> np.ndarray:
    """Return the float32 coefficients of the cubic B-spline that interpolates the 3D `array`."""
    pole = math.sqrt(3) - 2
    return _apply_symmetric_kernels(array, [pole ** np.arange(SPLINE_RADIUS_VOXELS + 1)] * 3)


def _apply_symmetric_kernels(array: np.ndarray, half_kernels: Sequence[np.ndarray]) -> np.ndarray:
    """Convolve each axis with a symmetric kernel, given from its centre outwards and normalised here."""
    values = np.ascontiguousarray(array, np.float32)
    half_kernels = [
        taps if length > 1 else taps[:1] for taps, length in zip(half_kernels, values.shape, strict=True)
    ]
    if max(map(len, half_kernels)) == 1:
        return values
    normalised_kernels = [(taps / (2 * taps.sum() - taps[0])).astype(np.float32) for taps in half_kernels]
    output = np.empty_like(values)
    _convolve_axes(values, *normalised_kernels, output)
    return output


@compile_kernel()
def _convolve_axes(
    values: np.ndarray, taps_z: np.ndarray, taps_y: np.ndarray, taps_x: np.ndarray, output: np.ndarray
) -> None:
    """Convolve one plane at a time, within the CPU cache. Flat padded planes let the loops vectorise."""
    depth, height, width = values.shape
    radius_y, radius_x = len(taps_y) - 1, len(taps_x) - 1
    padded_width = width + 2 * radius_x
    y_input = np.empty((height + 2 * radius_y, width), np.float32)
    y_output = np.empty((height, width), np.float32)
    x_input = np.zeros((height + 1, padded_width), np.float32)
    x_output = np.empty((height, padded_width), np.float32)
    for z in range(depth):
        z_output = y_input[radius_y : radius_y + height]
        _sum_weighted_rows(values.reshape(-1), z, depth - 1, height * width, taps_z, z_output.reshape(-1))

        for y in range(radius_y):
            for x in range(width):
                y_input[y, x] = y_input[radius_y, x]
                y_input[radius_y + height + y, x] = y_input[radius_y + height - 1, x]
        _sum_weighted_rows(y_input.reshape(-1), radius_y, 2 * radius_y, width, taps_y, y_output.reshape(-1))

        for y in range(height):
            row = y_output[y]
            left_pad, interior, right_pad = x_input[y], x_input[y, radius_x:], x_input[y, radius_x + width :]
            for x in range(radius_x):
                left_pad[x], right_pad[x] = row[0], row[width - 1]
            for x in range(width):
                interior[x] = row[x]
        _sum_weighted_rows(x_input.reshape(-1), radius_x, 2 * radius_x, 1, taps_x, x_output.reshape(-1))

        for y in range(height):
            for x in range(width):
                output[z, y, x] = x_output[y, x]


@compile_kernel()
def _sum_weighted_rows(
    flat: np.ndarray, centre_row: int, last_row: int, stride: int, taps: np.ndarray, output: np.ndarray
) -> None:
    """Sum the rows around `centre_row`, weighted by `taps`. Row r begins at `flat[r * stride]`.

    Row indices are clipped to `last_row`. The order of summation is fixed, so that results are reproducible.
    """
    last_tap = len(taps) - 1
    for start in range(0, len(output), TILE_VOXELS):
        total, rows = output[start : start + TILE_VOXELS], flat[start:]
        centre, centre_weight = rows[centre_row * stride :], taps[0]
        for i in range(len(total)):
            total[i] = centre_weight * centre[i]
        for tap0 in range(1, len(taps), 3):  # unrolled by three, which saves two thirds of the stores
            tap1, tap2 = min(tap0 + 1, last_tap), min(tap0 + 2, last_tap)
            weight0 = taps[tap0]
            weight1 = taps[tap1] * np.float32(tap1 > tap0)
            weight2 = taps[tap2] * np.float32(tap2 > tap1)
            before0 = rows[max(centre_row - tap0, 0) * stride :]
            before1 = rows[max(centre_row - tap1, 0) * stride :]
            before2 = rows[max(centre_row - tap2, 0) * stride :]
            after0 = rows[min(centre_row + tap0, last_row) * stride :]
            after1 = rows[min(centre_row + tap1, last_row) * stride :]
            after2 = rows[min(centre_row + tap2, last_row) * stride :]
            for i in range(len(total)):
                total[i] = (
                    total[i]
                    + weight0 * (before0[i] + after0[i])
                    + weight1 * (before1[i] + after1[i])
                    + weight2 * (before2[i] + after2[i])
                )
