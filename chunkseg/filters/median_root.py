"""The median root of a mask, with which Schmidt et al. postprocess their labels."""

import numpy as np

from chunkseg.filters.regions import compute_bounding_box
from chunkseg.jit import compile_kernel

MAJORITY_COUNT = 14  # of 27 voxels


def compute_median_root(mask: np.ndarray, max_iterations: int) -> np.ndarray:
    """Apply the 3 × 3 × 3 median filter to `mask` repeatedly, until it no longer changes.

    Parameters
    ----------
    mask : (Z, Y, X) ndarray of bool
        Input. Edge values are replicated.
    max_iterations : int
        Limit on the repetitions, and so the halo in voxels. A whole volume needs a limit too, because a few
        voxels can oscillate indefinitely.

    Returns
    -------
    (Z, Y, X) ndarray of bool
        Filtered copy of `mask`.
    """
    output = np.zeros(mask.shape, bool)
    if mask.any():
        box = compute_bounding_box(mask, margin=1)  # the median cannot grow beyond the bounding box
        cropped_mask = np.array(mask[box], bool, order="C")
        _iterate_median_filter(cropped_mask.view(np.uint8), max_iterations)
        output[box] = cropped_mask
    return output


@compile_kernel()
def _iterate_median_filter(mask: np.ndarray, max_iterations: int) -> None:
    """Filter `mask` in place. A row is recomputed only if it or an adjacent row has changed."""
    depth, height, width = mask.shape
    filtered = np.empty_like(mask)
    has_changed = np.zeros((depth, height), np.bool_)
    needs_update = np.ones((depth + 2, height + 2), np.bool_)  # padded by one row on each side
    left_sums = np.empty(width + 2, np.uint8)  # 3 × 3 sums over z and y, padded along x
    centre_sums, right_sums = left_sums[1:], left_sums[2:]
    for _ in range(max_iterations):
        for z in range(depth):
            below, plane, above = mask[max(z - 1, 0)], mask[z], mask[min(z + 1, depth - 1)]
            for y in range(height):
                if not needs_update[z + 1, y + 1]:
                    continue
                needs_update[z + 1, y + 1] = False
                previous_y, next_y = max(y - 1, 0), min(y + 1, height - 1)
                for x in range(width):
                    centre_sums[x] = (
                        (below[previous_y, x] + below[y, x] + below[next_y, x])
                        + (plane[previous_y, x] + plane[y, x] + plane[next_y, x])
                        + (above[previous_y, x] + above[y, x] + above[next_y, x])
                    )
                left_sums[0], left_sums[width + 1] = left_sums[1], left_sums[width]
                row_differs = np.uint8(0)
                for x in range(width):
                    foreground_count = np.uint8(left_sums[x] + centre_sums[x] + right_sums[x])
                    median = np.uint8(foreground_count >= MAJORITY_COUNT)
                    filtered[z, y, x] = median
                    row_differs = np.uint8(row_differs | (median ^ plane[y, x]))
                has_changed[z, y] = row_differs
        if not has_changed.any():
            return
        for z in range(depth):
            for y in range(height):
                if has_changed[z, y]:
                    has_changed[z, y] = False
                    needs_update[z : z + 3, y : y + 3] = True
                    for x in range(width):
                        mask[z, y, x] = filtered[z, y, x]
