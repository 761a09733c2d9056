"""Linear interpolation of an image and its gradient at scattered points."""

import numpy as np

from chunkseg.geometry import Image
from chunkseg.jit import compile_kernel

EDGE_MARGIN_VOXELS = 0.501
"""A point is inside an image up to this far beyond the outermost voxel centres: half a voxel and rounding."""


def interpolate_with_gradient(
    image: Image, points: np.ndarray, matrix: np.ndarray | None = None
) -> np.ndarray:
    """Interpolate `image` and its gradient at `points`.

    Parameters
    ----------
    image : Image
        One C-contiguous float32 channel.
    points : (3, N) ndarray
        World points, as columns.
    matrix : (4, 4) ndarray, optional
        Applied to `points` first.

    Returns
    -------
    (4, N) ndarray of float32
        The values, then their derivatives with respect to the indices z, y and x. A point outside the image
        or next to a NaN voxel has the value NaN and a zero gradient.
    """
    points_to_index = np.linalg.inv(image.grid.affine)
    if matrix is not None:
        points_to_index = points_to_index @ matrix
    return interpolate_array_with_gradient(image.array, points_to_index, points)


def interpolate_array_with_gradient(
    array: np.ndarray, points_to_index: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Like `interpolate_with_gradient`, with a 4 × 4 matrix that maps `points` to indices of `array`."""
    output = np.empty((4, points.shape[1]), np.float32)
    points = np.ascontiguousarray(points, np.float32)
    _interpolate_points(array, points_to_index.astype(np.float32), points, output)
    return output


@compile_kernel(fastmath={"contract"})
def _interpolate_points(
    array: np.ndarray, points_to_index: np.ndarray, points: np.ndarray, output: np.ndarray
) -> None:
    zero, one = np.float32(0), np.float32(1)
    point_count = points.shape[1]

    # Locate the cells in loops that vectorise. Until the second stage overwrites them, row 0 of `output`
    # holds the distance outside the array, and rows 1 to 3 the position within the cell.
    cells = np.zeros(point_count, np.uint32)
    output[0] = 0
    for axis in range(3):
        per_x, per_y, per_z = points_to_index[axis, 0], points_to_index[axis, 1], points_to_index[axis, 2]
        translation = points_to_index[axis, 3]
        length = np.uint32(array.shape[axis])
        last_index, last_cell = np.float32(length - 1), np.float32(max(array.shape[axis] - 2, 0))
        for i in range(point_count):
            index = per_x * points[0, i] + per_y * points[1, i] + per_z * points[2, i] + translation
            clipped_index = min(index if index > zero else zero, last_index)  # maps NaN to 0
            cell_index = min(np.floor(clipped_index), last_cell)
            cells[i] = cells[i] * length + np.uint32(np.int32(cell_index))
            output[axis + 1, i] = clipped_index - cell_index
            output[0, i] = max(output[0, i], abs(index - clipped_index))

    depth, height, width = array.shape
    dz, dy, dx = (
        np.uint64(height * width * (depth > 1)),
        np.uint64(width * (height > 1)),
        np.uint64(width > 1),
    )
    flat = array.reshape(-1)
    for i in range(point_count):
        cell = np.uint64(cells[i])
        weight_z, weight_y, weight_x = output[1, i], output[2, i], output[3, i]
        z0_y0, z0_y1, z1_y0, z1_y1 = flat[cell], flat[cell + dy], flat[cell + dz], flat[cell + dz + dy]
        z0_y0_dx = flat[cell + dx] - z0_y0
        z0_y1_dx = flat[cell + dy + dx] - z0_y1
        z1_y0_dx = flat[cell + dz + dx] - z1_y0
        z1_y1_dx = flat[cell + dz + dy + dx] - z1_y1
        z0_y0 += weight_x * z0_y0_dx
        z0_y1 += weight_x * z0_y1_dx
        z1_y0 += weight_x * z1_y0_dx
        z1_y1 += weight_x * z1_y1_dx
        z0 = z0_y0 + weight_y * (z0_y1 - z0_y0)
        z1 = z1_y0 + weight_y * (z1_y1 - z1_y0)
        value = z0 + weight_z * (z1 - z0)
        if output[0, i] > EDGE_MARGIN_VOXELS or np.isnan(value):
            output[0, i], output[1, i], output[2, i], output[3, i] = np.nan, zero, zero, zero
            continue
        z0_dx = z0_y0_dx + weight_y * (z0_y1_dx - z0_y0_dx)
        z1_dx = z1_y0_dx + weight_y * (z1_y1_dx - z1_y0_dx)
        output[0, i] = value
        output[1, i] = z1 - z0
        output[2, i] = (one - weight_z) * (z0_y1 - z0_y0) + weight_z * (z1_y1 - z1_y0)
        output[3, i] = z0_dx + weight_z * (z1_dx - z0_dx)
