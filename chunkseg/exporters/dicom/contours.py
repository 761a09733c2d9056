"""The contours of a 2D mask, in a form that preserves holes in every reader.

Some readers fill each contour separately, which would turn the brain inside a skull into bone. So each hole
is joined to the contour around it by a channel of zero width: DICOM's keyhole technique (PS3.3, C.8.8.6.3).
"""

from collections import defaultdict

import numpy as np
from contourpy import contour_generator

CONTOUR_LEVEL = 0.52  # just inside the pixel edges, for readers that round a point to the nearest pixel


def trace_keyhole_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Trace one polygon for each 4-connected component of `mask`, including its holes.

    Parameters
    ----------
    mask : ndarray of bool, shape (row_count, column_count)

    Returns
    -------
    list of ndarray, shape (point_count, 2)
        Fractional (row, column) indices. The last point connects to the first.
    """
    padded = np.pad(mask, 1)
    lines = contour_generator(z=padded.astype(float), line_type="Separate").lines(CONTOUR_LEVEL)
    loops = [np.asarray(line)[:-1, ::-1] for line in lines]
    point_by_pixel = _index_upper_edges(loops)
    holes_by_loop: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    contours = []
    # From the bottom up, because a hole's channel runs upwards and may end in another hole.
    for loop_index in sorted(range(len(loops)), key=lambda index: -loops[index][:, 0].min()):
        loop = loops[loop_index]
        top_index = int(loop[:, 0].argmin())
        row, column = int(loop[top_index, 0]), int(loop[top_index, 1] + 0.5)  # the pixel above the loop
        polygon = _insert_holes(loop, top_index, holes_by_loop.pop(loop_index, {}))
        is_hole = padded[row, column]
        if is_hole:
            channel_end_row = int(np.flatnonzero(~padded[:row, column])[-1]) + 1
            parent_index, point_index = point_by_pixel[channel_end_row, column]
            holes_by_loop[parent_index][point_index] = np.vstack([polygon, polygon[:1]])
        else:
            contours.append(_remove_collinear_points(polygon) - 1)
    return contours


def _index_upper_edges(loops: list[np.ndarray]) -> dict[tuple[int, int], tuple[int, int]]:
    """Map each foreground pixel whose upper edge is on a loop to that loop's index and the point's index."""
    point_by_pixel = {}
    for loop_index, loop in enumerate(loops):
        is_on_upper_edge = np.abs(loop[:, 0] % 1 - CONTOUR_LEVEL) < 0.01
        for point_index in np.flatnonzero(is_on_upper_edge):
            row, column = loop[point_index]
            point_by_pixel[int(row) + 1, int(column + 0.5)] = (loop_index, int(point_index))
    return point_by_pixel


def _insert_holes(loop: np.ndarray, start_index: int, holes: dict[int, np.ndarray]) -> np.ndarray:
    """Rotate `loop` to begin at `start_index`, and insert each of `holes` at the point that is its key."""
    loop = np.roll(loop, -start_index, axis=0)
    rotated_holes = {(point_index - start_index) % len(loop): hole for point_index, hole in holes.items()}
    segments, segment_start = [], 0
    for point_index in sorted(rotated_holes):
        segments += [loop[segment_start : point_index + 1], rotated_holes[point_index]]
        segment_start = point_index  # repeats the point, which closes the channel
    return np.vstack([*segments, loop[segment_start:]])


def _remove_collinear_points(polygon: np.ndarray) -> np.ndarray:
    edges = np.diff(polygon, axis=0, prepend=polygon[-1:], append=polygon[:1])
    is_corner = np.abs(np.diff(edges, axis=0)).max(axis=1) > 1e-6
    return polygon[is_corner]
