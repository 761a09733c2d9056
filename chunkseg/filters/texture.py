"""Varma and Zisserman's MR8 filter bank, in the axial plane."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.filters.separable import TRUNCATE_SIGMAS
from chunkseg.jit import compile_kernel

SIGMAS_MM = (1.0, 2.0, 4.0)  # across an edge or a bar
ELONGATION = 3.0
ISOTROPIC_SIGMA_MM = 10.0
ORIENTATION_COUNT = 6
TAPS_PER_ITERATION = 4
TILE_VOXELS = 1024
MR8_HALO_MM = TRUNCATE_SIGMAS * ELONGATION * SIGMAS_MM[-1]
MR8_NAMES = (
    *(f"{kind} {sigma:g} mm" for kind in ("edge", "bar") for sigma in SIGMAS_MM),
    f"gaussian {ISOTROPIC_SIGMA_MM:g} mm",
    f"laplacian {ISOTROPIC_SIGMA_MM:g} mm",
)


def compute_mr8_responses(array: np.ndarray, spacing: ArrayLike) -> np.ndarray:
    """Compute the MR8 responses of each axial plane of `array`.

    Parameters
    ----------
    array : (Z, Y, X) ndarray
        Input. Edge values are replicated.
    spacing : float or (3,) array_like
        Voxel size along z, y and x, in mm.

    Returns
    -------
    (8, Z, Y, X) ndarray of float32
        The responses in the order of `MR8_NAMES`. Those of edges and bars are the largest magnitude over all
        orientations. The halo is `MR8_HALO_MM`.
    """
    spacing_y, spacing_x = (float(spacing_mm) for spacing_mm in np.broadcast_to(spacing, 3)[1:])
    radius_y, radius_x = int(MR8_HALO_MM / spacing_y), int(MR8_HALO_MM / spacing_x)
    depth, height, width = array.shape
    pad_widths = ((0, 0), (radius_y, radius_y), (radius_x, radius_x))
    padded = np.pad(np.asarray(array, np.float32), pad_widths, "edge")
    # With z as the fastest axis, each image row is one contiguous run of voxels without padding inside it.
    flat = np.ascontiguousarray(padded.transpose(1, 2, 0)).ravel()
    strides = np.array([padded.shape[2] * depth, depth])
    row_starts = (np.arange(height) + radius_y) * strides[0] + radius_x * depth

    responses = np.zeros((len(MR8_NAMES), height, width * depth), np.float32)
    edge_maxima, bar_maxima, (gaussian, laplacian) = np.split(responses, [len(SIGMAS_MM), 2 * len(SIGMAS_MM)])
    edge, bar = np.empty((2, height, width * depth), np.float32)
    for sigma_mm, edge_maximum, bar_maximum in zip(SIGMAS_MM, edge_maxima, bar_maxima, strict=True):
        for angle in np.arange(ORIENTATION_COUNT) * np.pi / ORIENTATION_COUNT:
            offsets, taps = _extract_half_taps(create_oriented_filters(sigma_mm, angle, spacing_y, spacing_x))
            _correlate_filter_pair(flat, row_starts, offsets @ strides, taps, np.float32(-1), edge, bar)
            np.maximum(edge_maximum, np.abs(edge, out=edge), out=edge_maximum)
            np.maximum(bar_maximum, np.abs(bar, out=bar), out=bar_maximum)
    offsets, taps = _extract_half_taps(create_isotropic_filters(spacing_y, spacing_x))
    _correlate_filter_pair(flat, row_starts, offsets @ strides, taps, np.float32(1), gaussian, laplacian)
    return np.ascontiguousarray(responses.reshape(len(MR8_NAMES), height, width, depth).transpose(0, 3, 1, 2))


@functools.lru_cache(maxsize=64)
def create_oriented_filters(sigma_mm: float, angle: float, spacing_y: float, spacing_x: float) -> np.ndarray:
    """Return an edge and a bar filter: the first and second derivative across an elongated Gaussian.

    `sigma_mm` is the width across the edge, whose normal is `angle` radians from the x axis.
    """
    y, x = _create_subpixel_coordinates(TRUNCATE_SIGMAS * ELONGATION * sigma_mm, spacing_y, spacing_x)
    across = (x * np.cos(angle) + y * np.sin(angle)) / sigma_mm
    along = (y * np.cos(angle) - x * np.sin(angle)) / (ELONGATION * sigma_mm)
    gaussian, edge, bar = _sample_gaussian_products(across**2 + along**2, [1, across, across**2 - 1])
    return np.stack([_normalise_filter(edge, gaussian), _normalise_filter(bar, gaussian)])


@functools.lru_cache(maxsize=4)
def create_isotropic_filters(spacing_y: float, spacing_x: float) -> np.ndarray:
    """Return a Gaussian of `ISOTROPIC_SIGMA_MM` and its Laplacian, for pixels of the given size in mm."""
    y, x = _create_subpixel_coordinates(TRUNCATE_SIGMAS * ISOTROPIC_SIGMA_MM, spacing_y, spacing_x)
    squared_radii = (x**2 + y**2) / ISOTROPIC_SIGMA_MM**2
    gaussian, laplacian = _sample_gaussian_products(squared_radii, [1, squared_radii - 2])
    return np.stack([gaussian / gaussian.sum(), _normalise_filter(laplacian, gaussian)])


def _create_subpixel_coordinates(
    radius_mm: float, spacing_y: float, spacing_x: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return y and x in mm of 5 × 5 points per pixel. A narrow filter would alias at pixel centres alone."""

    def create_axis(spacing_mm: float) -> np.ndarray:
        radius = int(radius_mm / spacing_mm)
        return (np.arange(-radius, radius + 1)[:, None] + np.arange(-2, 3) / 5) * spacing_mm

    return create_axis(spacing_y)[:, None, :, None], create_axis(spacing_x)[None, :, None, :]


def _sample_gaussian_products(squared_radii: np.ndarray, factors: list[np.ndarray | int]) -> list[np.ndarray]:
    """Return the pixel means of a truncated Gaussian times each of `factors`. Radii are in sigmas."""
    gaussian = np.exp(-squared_radii / 2) * (squared_radii <= TRUNCATE_SIGMAS**2)
    return [(gaussian * factor).mean(axis=(2, 3)) for factor in factors]


def _normalise_filter(taps: np.ndarray, gaussian: np.ndarray) -> np.ndarray:
    """Give `taps` a zero sum and a unit L1 norm. A filter whose support is one pixel becomes zero."""
    taps = taps - gaussian * taps.sum() / gaussian.sum()
    return taps / max(np.abs(taps).sum(), 1e-6)


def _extract_half_taps(filter_pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets (N, 2) and taps (2, N) of one half of two point-symmetric or antisymmetric filters.

    N is padded with zeros to a multiple of `TAPS_PER_ITERATION`.
    """
    centre = np.array(filter_pair.shape[1:]) // 2
    indices = np.argwhere(filter_pair.any(axis=0))
    indices = indices[(indices - centre) @ (filter_pair.shape[2], 1) >= 0]
    is_centre = (indices == centre).all(axis=1)  # its own mirror image, so it is counted twice
    taps = filter_pair[:, indices[:, 0], indices[:, 1]] * np.where(is_centre, 0.5, 1)
    pad_count = -len(indices) % TAPS_PER_ITERATION
    offsets = np.pad(indices - centre, ((0, pad_count), (0, 0)))
    return offsets, np.ascontiguousarray(np.pad(taps, ((0, 0), (0, pad_count))), np.float32)


@compile_kernel()
def _correlate_filter_pair(
    flat: np.ndarray,
    row_starts: np.ndarray,
    flat_offsets: np.ndarray,
    taps: np.ndarray,
    parity: float,
    first_output: np.ndarray,
    second_output: np.ndarray,
) -> None:
    """Apply two filters with shared loads. The first is odd if `parity` is −1; the second is always even."""
    sums = np.empty((2, TILE_VOXELS), np.float32)
    for row in range(len(row_starts)):
        for start in range(0, first_output.shape[1], TILE_VOXELS):
            voxel_count, centre = min(TILE_VOXELS, first_output.shape[1] - start), row_starts[row] + start
            sums[:] = 0
            for k in range(0, len(flat_offsets), TAPS_PER_ITERATION):
                after0, before0 = flat[centre + flat_offsets[k] :], flat[centre - flat_offsets[k] :]
                after1, before1 = flat[centre + flat_offsets[k + 1] :], flat[centre - flat_offsets[k + 1] :]
                after2, before2 = flat[centre + flat_offsets[k + 2] :], flat[centre - flat_offsets[k + 2] :]
                after3, before3 = flat[centre + flat_offsets[k + 3] :], flat[centre - flat_offsets[k + 3] :]
                first_tap0, first_tap1, first_tap2, first_tap3 = taps[0, k : k + TAPS_PER_ITERATION]
                second_tap0, second_tap1, second_tap2, second_tap3 = taps[1, k : k + TAPS_PER_ITERATION]
                for i in range(voxel_count):
                    term0 = first_tap0 * (after0[i] + parity * before0[i])
                    term1 = first_tap1 * (after1[i] + parity * before1[i])
                    term2 = first_tap2 * (after2[i] + parity * before2[i])
                    term3 = first_tap3 * (after3[i] + parity * before3[i])
                    sums[0, i] += (term0 + term1) + (term2 + term3)
                    term0 = second_tap0 * (after0[i] + before0[i])
                    term1 = second_tap1 * (after1[i] + before1[i])
                    term2 = second_tap2 * (after2[i] + before2[i])
                    term3 = second_tap3 * (after3[i] + before3[i])
                    sums[1, i] += (term0 + term1) + (term2 + term3)
            first_row, second_row = first_output[row, start:], second_output[row, start:]
            for i in range(voxel_count):
                first_row[i], second_row[i] = sums[0, i], sums[1, i]
