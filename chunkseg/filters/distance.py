"""The Euclidean distance transform, and binary morphology with balls.

Distances are between voxel centres. The edge of the array is not a boundary of the mask.
"""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from chunkseg.jit import compile_kernel

RADIUS_TOLERANCE_MM = 0.01
"""Added to a ball's radius, so that a header's spacing of 2.0000001 mm acts like 2 mm."""


def compute_distance(
    mask: np.ndarray, spacing: ArrayLike, limit_mm: float = np.inf, query_mask: np.ndarray | None = None
) -> np.ndarray:
    """Compute the distance from each voxel to the nearest voxel of `mask`, in double precision.

    Parameters
    ----------
    mask : (Z, Y, X) ndarray of bool
        Voxels to which distances are measured.
    spacing : (3,) array_like
        Voxel size along z, y and x, in mm.
    limit_mm : float, optional
        Larger distances are clipped to this value. A lower limit is faster.
    query_mask : (Z, Y, X) ndarray of bool, optional
        Compute only these voxels, which is faster if they are few or close to `mask`.

    Returns
    -------
    ndarray of float64
        Distances in mm: an array of the shape of `mask` or, with `query_mask`, that array's selected
        elements.
    """
    squared_distances = _transform_mask(mask, spacing, limit_mm, query_mask, np.float64)
    return np.sqrt(squared_distances, out=squared_distances)


def compute_squared_distance(mask: np.ndarray, spacing: np.ndarray, limit_mm: float) -> np.ndarray:
    """Compute the square of `compute_distance` for all voxels, in single precision, which is faster."""
    # Transposed, so that terms are summed in the order x, y, z. Stored models were trained on that rounding.
    return np.ascontiguousarray(_transform_mask(mask.T, spacing[::-1], limit_mm, None, np.float32).T)


def dilate_mask(mask: np.ndarray, spacing: np.ndarray, radius_mm: float) -> np.ndarray:
    """Dilate the 3D boolean `mask`, of voxel size `spacing` in mm, with a ball of `radius_mm`."""
    limit_mm = radius_mm + RADIUS_TOLERANCE_MM
    return compute_squared_distance(mask, spacing, limit_mm) < np.float32(limit_mm**2)


def erode_mask(mask: np.ndarray, spacing: np.ndarray, radius_mm: float) -> np.ndarray:
    """Erode the 3D boolean `mask`, of voxel size `spacing` in mm, with a ball of `radius_mm`."""
    return ~dilate_mask(~mask, spacing, radius_mm)


def _transform_mask(
    mask: np.ndarray, spacing: ArrayLike, limit_mm: float, query_mask: np.ndarray | None, dtype: DTypeLike
) -> np.ndarray:
    """Return squared distances of `dtype`, summed in the order of the array's axes."""
    if query_mask is not None and query_mask.shape != mask.shape:
        raise ValueError(f"query_mask has shape {query_mask.shape}; expected the mask's shape {mask.shape}")
    output = np.empty(mask.shape if query_mask is None else np.count_nonzero(query_mask), dtype)
    if not output.size:
        return output

    # Moving the axes of length 1 to the front preserves the order of the voxels, and lets a slice vectorise.
    axes = sorted(range(3), key=lambda axis: mask.shape[axis] > 1)
    mask = np.ascontiguousarray(mask.transpose(axes), bool)
    if query_mask is not None:
        query_mask = np.ascontiguousarray(query_mask.transpose(axes), bool)

    # squared_offsets[axis, n] is the squared length of n voxels along that axis, clipped to the limit.
    squared_offsets = np.square(np.outer(np.asarray(spacing, float)[axes], np.arange(max(mask.shape) + 1)))
    squared_offsets[0, len(mask) :] = np.inf
    squared_offsets = np.minimum(squared_offsets, limit_mm**2).astype(dtype)
    _search_planes(_count_steps_along_z(mask), squared_offsets, query_mask, output.reshape(-1))
    return output


def _count_steps_along_z(mask: np.ndarray) -> np.ndarray:
    """Return the number of voxels along z to the nearest voxel of `mask`, or `len(mask)` if there is none."""
    steps = np.multiply(~mask, len(mask), dtype=np.uint16 if len(mask) < 2**16 - 1 else np.uint32)
    for planes in steps, steps[::-1]:
        for z in range(1, len(planes)):
            np.minimum(planes[z], planes[z - 1] + 1, out=planes[z])
    return steps


@compile_kernel()
def _search_planes(
    z_steps: np.ndarray, squared_offsets: np.ndarray, query_mask: np.ndarray | None, output: np.ndarray
) -> None:
    """Complete the separable transform along y and x, and append each row's result to the flat `output`.

    Each row tries increasing offsets until no larger one can lower a queried voxel. That is quadratic in the
    distance, but it vectorises, unlike the lower envelope of parabolas.
    """
    depth, height, width = z_steps.shape
    plane = np.empty((height, width), output.dtype)
    padded_row = np.full(3 * width, np.inf, output.dtype)
    row = padded_row[width : 2 * width]
    output_count = 0
    for z in range(depth):
        for y in range(height):
            for x in range(width):
                plane[y, x] = squared_offsets[0, z_steps[z, y, x]]
        for y in range(height):
            query_count = width
            if query_mask is not None:
                query_count = 0
                for x in range(width):
                    query_count += query_mask[z, y, x]
            if query_count == 0:
                continue
            for x in range(width):
                row[x] = plane[y, x]
            for offset in range(1, max(y + 1, height - y)):
                before, after = np.uintp(max(y - offset, 0)), np.uintp(min(y + offset, height - 1))
                cost, next_cost = squared_offsets[1, offset], squared_offsets[1, offset + 1]
                can_decrease = False
                for x in range(width):
                    minimum = min(row[x], min(plane[before, x], plane[after, x]) + cost)
                    row[x] = minimum
                    can_decrease |= (minimum > next_cost) & (query_mask is None or query_mask[z, y, x])
                if not can_decrease:
                    break
            if query_mask is None:
                _search_whole_row(padded_row, squared_offsets[2], output[output_count : output_count + width])
                output_count += width
            else:
                for x in range(width):
                    if query_mask[z, y, x]:
                        minimum = row[x]
                        for offset in range(1, width):
                            cost = squared_offsets[2, offset]
                            if cost >= minimum:
                                break
                            left, right = np.uintp(width + x - offset), np.uintp(width + x + offset)
                            minimum = min(minimum, min(padded_row[left], padded_row[right]) + cost)
                        output[output_count] = minimum
                        output_count += 1


@compile_kernel()
def _search_whole_row(padded_row: np.ndarray, squared_offsets: np.ndarray, output: np.ndarray) -> None:
    """Transform a row along x. `padded_row` has `len(output)` infinite values on each side."""
    width = len(output)
    for x in range(width):
        output[x] = padded_row[np.uintp(width + x)]
    for offset in range(1, width):
        left, right = np.uintp(width - offset), np.uintp(width + offset)
        cost, next_cost = squared_offsets[offset], squared_offsets[offset + 1]
        can_decrease = False
        for x in range(width):
            nearest = min(padded_row[left + np.uintp(x)], padded_row[right + np.uintp(x)])
            minimum = min(output[x], nearest + cost)
            output[x] = minimum
            can_decrease |= minimum > next_cost
        if not can_decrease:
            break
