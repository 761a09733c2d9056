"""Interpolation kernels, and interpolation at scattered points.

In the private kernels, `values` (C, Z, Y, X) is the region of a source that begins at the index
`values_start`, `indices` (3, N) holds continuous indices inside the whole source, and `output` is (C, N).
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.geometry.grid import Image
from chunkseg.jit import compile_kernel

EDGE_MARGIN_VOXELS = 0.501
"""A point is inside an image up to this far beyond the outermost voxel centres: half a voxel and rounding."""

MAX_KNOT_SPACING_NODES = 0.7
"""A warp is smooth, so each output row samples it at knots this far apart, and interpolates between them."""


def interpolate_points(image: Image, points: ArrayLike) -> np.ndarray:
    """Interpolate `image` linearly at scattered `points`. Edge values are replicated outside the image.

    Parameters
    ----------
    image : Image
        Input image. Leading axes are channels.
    points : (..., 3) array_like
        World points (x, y, z).

    Returns
    -------
    ndarray of float32
        The channel axes of `image`, followed by the leading axes of `points`.
    """
    indices = image.grid.world_to_index(points)
    clipped_indices = np.clip(indices.reshape(-1, 3), 0, np.array(image.grid.shape) - 1).T
    channels = np.ascontiguousarray(image.array, np.float32).reshape(-1, *image.grid.shape)
    output = np.empty((len(channels), clipped_indices.shape[1]), np.float32)
    _interpolate_linear(channels, np.zeros(3, np.int64), np.ascontiguousarray(clipped_indices), output)
    return output.reshape(image.array.shape[:-3] + indices.shape[:-1])


@compile_kernel()
def resample_channels(
    values: np.ndarray,
    values_start: np.ndarray,
    source_shape: np.ndarray,
    output_to_source_index: np.ndarray,
    warp: np.ndarray,
    output_to_warp_index: np.ndarray,
    output_start: np.ndarray,
    order: int,
    use_fill_value: bool,
    fill_value: float,
    output: np.ndarray,
) -> None:
    """Resample `values` into `output`, row by row.

    Parameters
    ----------
    values : (C, Z, Y, X) ndarray of float32
        Region of the source that covers every point to interpolate.
    values_start, source_shape : (3,) ndarray of int
        Index at which `values` begins in the source, and the shape of the whole source.
    output_to_source_index : (4, 4) ndarray
        Maps indices of the whole output grid to source indices.
    warp : (3, ...) or (0, 1, 1, 1) ndarray of float32
        Displacements that are added to the source indices, in source voxels. Empty if there is no warp.
    output_to_warp_index : (4, 4) ndarray
        Maps indices of the whole output grid to indices of `warp`.
    output_start : (3,) ndarray of int
        Index at which `output` begins in the whole output grid.
    order : {0, 1, 3}
        Order of the interpolation.
    use_fill_value : bool
        Whether points outside the source get `fill_value`, instead of the nearest edge value.
    fill_value : float32
        Value of points outside the source.
    output : (C, ...) ndarray of float32
        Receives the result.
    """
    width = output.shape[3]
    indices, is_outside = np.empty((3, width)), np.empty(width, np.bool_)
    row_values = np.empty((len(values), width), np.float32)
    rows_are_parallel = (
        len(warp) == 0 and output_to_source_index[0, 2] == 0 and output_to_source_index[1, 2] == 0
    )
    blended_row = np.zeros(values.shape[3] + 1, np.float32)

    # Knots are anchored to the whole output grid, so that the result does not depend on `output_start`.
    knot_stride = max(int(MAX_KNOT_SPACING_NODES / np.abs(output_to_warp_index[:3, 2]).max()), 1)
    first_knot = output_start[2] // knot_stride
    knot_count = (output_start[2] + width - 1) // knot_stride - first_knot + 2
    knot_indices, knot_displacements = np.empty((3, knot_count)), np.empty((3, knot_count), np.float32)
    knot_fractions = (np.arange(knot_stride) / knot_stride).astype(np.float32)
    displacements = np.zeros((3, knot_count * knot_stride), np.float32)
    warp_start = np.zeros(3, np.int64)

    for z in range(output.shape[1]):
        for y in range(output.shape[2]):
            grid_z, grid_y, first_x = z + output_start[0], y + output_start[1], output_start[2]
            if len(warp):
                matrix = output_to_warp_index
                for axis in range(3):
                    row_origin = matrix[axis, 0] * grid_z + matrix[axis, 1] * grid_y + matrix[axis, 3]
                    for knot in range(knot_count):
                        index = row_origin + matrix[axis, 2] * ((knot + first_knot) * knot_stride)
                        knot_indices[axis, knot] = min(max(index, 0.0), warp.shape[axis + 1] - 1.0)
                _interpolate_linear(warp, warp_start, knot_indices, knot_displacements)
                for axis in range(3):
                    for knot in range(knot_count - 1):
                        at_knot = knot_displacements[axis, knot]
                        difference = knot_displacements[axis, knot + 1] - at_knot
                        for offset in range(knot_stride):
                            column = np.uint64(knot * knot_stride + offset)
                            displacements[axis, column] = at_knot + difference * knot_fractions[offset]

            is_outside[:] = False
            matrix = output_to_source_index
            for axis in range(3):
                row_origin = matrix[axis, 0] * grid_z + matrix[axis, 1] * grid_y + matrix[axis, 3]
                step, last_index = matrix[axis, 2], source_shape[axis] - 1.0
                axis_displacements = displacements[axis, first_x - first_knot * knot_stride :]
                axis_indices = indices[axis]
                for x in range(width):
                    index = row_origin + step * (x + first_x) + axis_displacements[x]
                    is_outside[x] |= (index < -EDGE_MARGIN_VOXELS) | (index > last_index + EDGE_MARGIN_VOXELS)
                    axis_indices[x] = min(max(index, 0.0), last_index)

            if order == 0:
                _interpolate_nearest(values, values_start, indices, row_values)
            elif order == 3:
                _interpolate_cubic(values, values_start, indices, row_values)
            elif rows_are_parallel:
                _interpolate_linear_along_row(values, values_start, indices, blended_row, row_values)
            else:
                _interpolate_linear(values, values_start, indices, row_values)
            for channel in range(len(values)):
                interpolated_row, output_row = row_values[channel], output[channel, z, y]
                for x in range(width):
                    output_row[x] = fill_value if use_fill_value & is_outside[x] else interpolated_row[x]


@compile_kernel()
def _interpolate_nearest(
    values: np.ndarray, values_start: np.ndarray, indices: np.ndarray, output: np.ndarray
) -> None:
    for i in range(indices.shape[1]):
        z = int(indices[0, i] + 0.5) - values_start[0]
        y = int(indices[1, i] + 0.5) - values_start[1]
        x = int(indices[2, i] + 0.5) - values_start[2]
        for channel in range(len(values)):
            output[channel, i] = values[channel, z, y, x]


@compile_kernel()
def _interpolate_linear(
    values: np.ndarray, values_start: np.ndarray, indices: np.ndarray, output: np.ndarray
) -> None:
    # Offsets into the flat array are unsigned, so that Numba omits its check for negative indices.
    _, depth, height, width = values.shape
    flat = values.reshape(-1)
    start_z, start_y, start_x = values_start[0], values_start[1], values_start[2]
    for i in range(indices.shape[1]):
        z, y, x = int(indices[0, i]), int(indices[1, i]), int(indices[2, i])
        weight_z = np.float32(indices[0, i] - z)
        weight_y = np.float32(indices[1, i] - y)
        weight_x = np.float32(indices[2, i] - x)
        dz = np.uint64(height * width if weight_z > 0 else 0)
        dy = np.uint64(width if weight_y > 0 else 0)
        dx = np.uint64(1 if weight_x > 0 else 0)
        cell = np.uint64(((z - start_z) * height + y - start_y) * width + x - start_x)
        for channel in range(len(values)):
            z0_y0 = flat[cell] + weight_x * (flat[cell + dx] - flat[cell])
            z0_y1 = flat[cell + dy] + weight_x * (flat[cell + dy + dx] - flat[cell + dy])
            z1_y0 = flat[cell + dz] + weight_x * (flat[cell + dz + dx] - flat[cell + dz])
            z1_y1 = flat[cell + dz + dy] + weight_x * (flat[cell + dz + dy + dx] - flat[cell + dz + dy])
            z0 = z0_y0 + weight_y * (z0_y1 - z0_y0)
            z1 = z1_y0 + weight_y * (z1_y1 - z1_y0)
            output[channel, i] = z0 + weight_z * (z1 - z0)
            cell += np.uint64(depth * height * width)


@compile_kernel()
def _interpolate_linear_along_row(
    values: np.ndarray,
    values_start: np.ndarray,
    indices: np.ndarray,
    blended_row: np.ndarray,
    output: np.ndarray,
) -> None:
    """Interpolate points that share z and y: blend four source rows, then interpolate along x."""
    z, y = int(indices[0, 0]), int(indices[1, 0])
    weight_z, weight_y = np.float32(indices[0, 0] - z), np.float32(indices[1, 0] - y)
    z, y = z - values_start[0], y - values_start[1]
    next_z, next_y = z + (weight_z > 0), y + (weight_y > 0)
    x_indices, start_x = indices[2], values_start[2]
    for channel in range(len(values)):
        z0_y0, z0_y1 = values[channel, z, y], values[channel, z, next_y]
        z1_y0, z1_y1 = values[channel, next_z, y], values[channel, next_z, next_y]
        for x in range(len(z0_y0)):
            z0 = z0_y0[x] + weight_y * (z0_y1[x] - z0_y0[x])
            z1 = z1_y0[x] + weight_y * (z1_y1[x] - z1_y0[x])
            blended_row[x] = z0 + weight_z * (z1 - z0)
        output_row = output[channel]
        for i in range(len(output_row)):
            floor_x = np.int32(x_indices[i])
            weight_x = np.float32(x_indices[i] - floor_x)
            lower = np.uint64(floor_x - start_x)
            upper = lower + np.uint64(weight_x > 0)
            output_row[i] = blended_row[lower] + weight_x * (blended_row[upper] - blended_row[lower])


@compile_kernel()
def _interpolate_cubic(
    values: np.ndarray, values_start: np.ndarray, indices: np.ndarray, output: np.ndarray
) -> None:
    """Evaluate the cubic B-spline whose coefficients are `values`."""
    weights = np.empty((3, 4), np.float32)
    tap_indices = np.empty((3, 4), np.uint64)
    for i in range(indices.shape[1]):
        for axis in range(3):
            floor_index = math.floor(indices[axis, i])
            t = indices[axis, i] - floor_index
            weights[axis, 0] = (1 - t) ** 3 / 6
            weights[axis, 1] = (3 * t**3 - 6 * t**2 + 4) / 6
            weights[axis, 2] = (-3 * t**3 + 3 * t**2 + 3 * t + 1) / 6
            weights[axis, 3] = t**3 / 6
            first_tap_index = floor_index - 1 - values_start[axis]
            for tap in range(4):
                tap_indices[axis, tap] = min(max(first_tap_index + tap, 0), values.shape[axis + 1] - 1)
        for channel in range(len(values)):
            total = np.float32(0)
            for tap_z in range(4):
                for tap_y in range(4):
                    z, y = tap_indices[0, tap_z], tap_indices[1, tap_y]
                    row_sum = np.float32(0)
                    for tap_x in range(4):
                        row_sum += weights[2, tap_x] * values[channel, z, y, tap_indices[2, tap_x]]
                    total += weights[0, tap_z] * weights[1, tap_y] * row_sum
            output[channel, i] = total
