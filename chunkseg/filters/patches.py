"""Gering's diagonalised nearest neighbour: the distance from a patch to normal brains at its position."""

import numpy as np

from chunkseg.jit import compile_kernel


def compute_nearest_patch_distance(
    subject: np.ndarray, normals: np.ndarray, patch_radius: int, search_radius: int
) -> np.ndarray:
    """Compute the RMS difference between each axial patch of `subject` and its best match in `normals`.

    Parameters
    ----------
    subject : (C, Z, Y, X) ndarray
        Channels of the subject.
    normals : (N, C, Z, Y, X) ndarray
        The same channels of N normal brains. A patch that contains NaN is never a match.
    patch_radius : int
        Half-width of the square patch, in voxels.
    search_radius : int
        Largest in-plane shift of a match along y and x, in voxels.

    Returns
    -------
    (Z, Y, X) ndarray of float32
        Distances, with NaN where nothing matches. The halo is the sum of the two radii.
    """
    if normals.shape[1:] != subject.shape:
        raise ValueError(
            f"normals has shape {normals.shape}; each normal must have the subject's shape {subject.shape}"
        )
    channel_count, depth, height, width = subject.shape
    halo = patch_radius + search_radius

    def flatten_planes(channels: np.ndarray) -> np.ndarray:
        pad_widths = ((0, 0), (0, 0), (halo, halo), (halo, halo))
        padded = np.pad(np.asarray(channels, np.float32), pad_widths, "edge")
        return np.ascontiguousarray(padded).reshape(channel_count, depth, -1)

    subject_planes = flatten_planes(subject)
    min_errors = np.full(subject_planes.shape[1:], np.inf, np.float32)
    for normal in normals:
        _update_min_errors(
            subject_planes, flatten_planes(normal), width + 2 * halo, patch_radius, search_radius, min_errors
        )
    min_errors = min_errors.reshape(depth, height + 2 * halo, -1)[
        :, halo : halo + height, halo : halo + width
    ]
    value_count = np.float32(channel_count * (2 * patch_radius + 1) ** 2)
    return np.sqrt(np.where(np.isinf(min_errors), np.nan, min_errors) / value_count)


@compile_kernel()
def _update_min_errors(
    subject: np.ndarray,
    normal: np.ndarray,
    padded_width: int,
    patch_radius: int,
    search_radius: int,
    min_errors: np.ndarray,
) -> None:
    """Lower `min_errors` to the sums of squared differences from `normal`. Padded planes are flattened."""
    search_offset = search_radius * (padded_width + 1)
    squared_errors = np.empty(subject.shape[2] - 2 * search_offset, np.float32)
    column_sums = np.empty(len(squared_errors) - 2 * patch_radius * padded_width, np.float32)
    patch_sums = np.empty(len(column_sums) - 2 * patch_radius, np.float32)
    for z in range(subject.shape[1]):
        minima = min_errors[z, search_offset + patch_radius * (padded_width + 1) :]
        for shift_y in range(2 * search_radius + 1):
            for shift_x in range(2 * search_radius + 1):
                squared_errors[:] = 0
                for channel in range(len(subject)):
                    subject_plane = subject[channel, z, search_offset:]
                    normal_plane = normal[channel, z, shift_y * padded_width + shift_x :]
                    for i in range(len(squared_errors)):
                        difference = subject_plane[i] - normal_plane[i]
                        squared_errors[i] += difference * difference
                _sum_windows(squared_errors, padded_width, patch_radius, column_sums)
                _sum_windows(column_sums, 1, patch_radius, patch_sums)
                for i in range(len(patch_sums)):
                    minima[i] = patch_sums[i] if patch_sums[i] < minima[i] else minima[i]


@compile_kernel()
def _sum_windows(values: np.ndarray, stride: int, radius: int, output: np.ndarray) -> None:
    # Not a running sum, whose rounding would depend on where the block starts.
    for i in range(len(output)):
        output[i] = values[i]
    for tap in range(1, 2 * radius, 2):
        first, second = values[tap * stride :], values[(tap + 1) * stride :]
        for i in range(len(output)):
            output[i] += first[i] + second[i]
