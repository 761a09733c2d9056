"""Closed surfaces as binary STL, in LPS millimetres."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from skimage.measure import marching_cubes

from chunkseg.exporters.subject import ExportSubject
from chunkseg.filters.regions import compute_bounding_box
from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.geometry import Image

STL_HEADER = b"chunkseg, for research only. SPACE=LPS".ljust(80)  # 3D Slicer reads the space from here
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attribute_byte_count", "<u2")])
PADDING_VOXELS = 2
SMOOTHING_SIGMA_VOXELS = 0.8
MIN_CLEARANCE_VOXELS = 0.05  # between a vertex and a voxel centre, so that no two vertices coincide
VOLUME_TOLERANCE = 0.002  # relative
MAX_OFFSET_STEP_VOXELS = 0.2
MAX_ITERATIONS = 20


def write_files(directory: Path, export: ExportSubject) -> None:
    """Write ``<subject>/<structure>.stl`` below `directory`, for each structure of `export`."""
    labels = export.read_labels()
    subject_directory = directory / export.subject.directory_name
    subject_directory.mkdir()
    for name, structure_labels in export.find_structures(labels).items():
        vertices, triangles = extract_surface(labels.with_array(np.isin(labels.array, structure_labels)))
        (subject_directory / f"{name}.stl").write_bytes(_encode_stl(vertices.astype(np.float32)[triangles]))


def extract_surface(mask: Image) -> tuple[np.ndarray, np.ndarray]:
    """Extract a closed, smoothed surface that encloses the volume of `mask`.

    Each vertex lies on the edge between a foreground and a background voxel, so thin sheets stay intact. It
    is placed where the smoothed mask is 0.5. A common offset along the edges then restores the volume.

    Parameters
    ----------
    mask : Image of bool
        Must not be empty.

    Returns
    -------
    vertices : ndarray, shape (vertex_count, 3)
        LPS coordinates in mm.
    triangles : ndarray of int, shape (triangle_count, 3)
        Indices into `vertices`, counter-clockwise as seen from outside.
    """
    mask = mask.crop(compute_bounding_box(mask.array))
    padded, voxel_count = np.pad(mask.array, PADDING_VOXELS), np.count_nonzero(mask.array)
    # Lewiner's method, the default, can join four triangles at one edge.
    midpoints, triangles, _, _ = marching_cubes(padded.astype(np.float32), 0.5, method="lorensen")
    lower_indices, upper_indices = np.floor(midpoints).astype(np.int32), np.ceil(midpoints).astype(np.int32)
    is_lower_inside = padded[tuple(lower_indices.T)][:, None]
    inner_indices = np.where(is_lower_inside, lower_indices, upper_indices)
    outer_indices = np.where(is_lower_inside, upper_indices, lower_indices)

    smoothed = apply_gaussian_filter(padded, SMOOTHING_SIGMA_VOXELS)
    inner_values, outer_values = smoothed[tuple(inner_indices.T)], smoothed[tuple(outer_indices.T)]
    edge_fractions = np.clip((inner_values - 0.5) / np.maximum(inner_values - outer_values, 0.05), 0.2, 0.8)
    edge_starts = (inner_indices - PADDING_VOXELS).astype(np.float32)
    edge_directions = (outer_indices - inner_indices).astype(np.float32)

    def compute_vertex_indices(offset: float) -> np.ndarray:
        fractions = (edge_fractions + np.float32(offset)).clip(MIN_CLEARANCE_VOXELS, 1 - MIN_CLEARANCE_VOXELS)
        return edge_starts + edge_directions * fractions[:, None]

    def compute_volume_error(offset: float) -> float:
        return abs(_compute_signed_volume(compute_vertex_indices(offset), triangles)) / voxel_count - 1

    vertices = mask.grid.index_to_world(compute_vertex_indices(_solve_offset(compute_volume_error)))
    is_wound_outwards = _compute_signed_volume(vertices, triangles) > 0
    return vertices, triangles if is_wound_outwards else triangles[:, ::-1]


def _solve_offset(compute_error: Callable[[float], float]) -> float:
    """Find a root of the increasing function `compute_error`, by the secant method with bounded steps."""
    offset, error = 0.0, compute_error(0)
    slope = (compute_error(0.1) - error) / 0.1
    for _ in range(MAX_ITERATIONS):
        if abs(error) < VOLUME_TOLERANCE or slope <= 0:
            break
        step = float(np.clip(-error / slope, -MAX_OFFSET_STEP_VOXELS, MAX_OFFSET_STEP_VOXELS))
        offset += step
        previous_error, error = error, compute_error(offset)
        slope = (error - previous_error) / step
    return offset


def _compute_signed_volume(vertices: np.ndarray, triangles: np.ndarray) -> float:
    """Apply the divergence theorem along the last axis. The sign is that of the winding."""
    x, y, z = (np.ascontiguousarray(coordinates).take(triangles.T) for coordinates in vertices.T)
    doubled_projected_areas = (x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])
    return float((doubled_projected_areas * z.sum(axis=0)).sum(dtype=float) / 6)


def _encode_stl(triangle_vertices: np.ndarray) -> bytes:
    first, second, third = triangle_vertices.transpose(1, 0, 2)
    normals = np.cross(second - first, third - first)
    records = np.zeros(len(triangle_vertices), STL_TRIANGLE)
    records["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    records["vertices"] = triangle_vertices
    return STL_HEADER + len(records).to_bytes(4, "little") + records.tobytes()
