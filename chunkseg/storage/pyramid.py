"""Conversion of a scan to an OME-Zarr pyramid, one slab at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from chunkseg.geometry import Grid
from chunkseg.geometry.grid import create_box
from chunkseg.io import Scan
from chunkseg.storage.volume import ImageType, Pyramid, Volume, create_volume
from chunkseg.storage.workspace import WORKSPACE_FORMAT_VERSION, Workspace

MAX_CHUNK_SHAPE = (64, 256, 256)  # a 1 mm head is a few files, which spares cluster quotas
MAX_SLAB_VOXELS = 2**25
MAX_COARSEST_LEVEL_VOXELS = 2**21
MIN_COARSEST_VOLUME_SPACING_MM = 1.4
MIN_COARSEST_SLICE_SPACING_MM = 0.7
MAX_HALVED_SPACING_RATIO = 1.45  # axes within this factor of the finest are halved together
CACHE_RESIDENT_SLICE_COUNT = 4  # so many slices fit in the processor's cache as float32


def write_pyramid(workspace: Workspace, key: str, scan: Scan, image_type: ImageType) -> Pyramid:
    """Store a scan with its coarser levels, holding only one slab of each in memory.

    Parameters
    ----------
    workspace : Workspace
        Where to store the pyramid.
    key : str
        The cache key of the pyramid.
    scan : Scan
        The source of the voxels.
    image_type : {"intensity", "label"}
        Intensities are averaged, and labels are subsampled.

    Returns
    -------
    Pyramid
    """
    from chunkseg.storage.zarr_arrays import create_group

    workspace.check_accessible()
    group_path = workspace.generate_volume_path(key)
    grids = _create_level_grids(scan.grid, image_type)
    create_group(f"{workspace.url}/{group_path}", _create_group_attributes(grids, image_type))
    levels, slabs = [], scan.read_slabs()
    for level_index, grid in enumerate(grids):
        chunk_shape = _choose_chunk_shape(grid)
        level_path = f"{group_path}/{level_index}"
        level = create_volume(workspace, key, grid, scan.dtype, chunk_shape, path=level_path)
        slabs = _write_and_downsample(level, _rechunk_slabs(slabs, chunk_shape[0]), image_type)
        levels.append(level)
    deque(slabs, maxlen=0)  # exhausting the last generator drives all the levels
    return Pyramid(levels)


def _create_level_grids(finest_grid: Grid, image_type: ImageType) -> list[Grid]:
    grids = [finest_grid]
    while (factors := _choose_downsampling_factors(grids[-1])).max() > 1:
        binned_grid = grids[-1].downsample_grid(factors)
        subsampled_grid = grids[-1].derive_grid(binned_grid.shape, 0, factors)
        grids.append(binned_grid if image_type == "intensity" else subsampled_grid)
    return grids


def _choose_downsampling_factors(grid: Grid) -> np.ndarray:
    """Return 1 or 2 for each axis. The finest axes are halved until the level is both coarse and small."""
    spacing_mm = np.where(np.array(grid.shape) > 1, grid.spacing, np.inf)
    coarse_mm = MIN_COARSEST_VOLUME_SPACING_MM if len(grid.axes) == 3 else MIN_COARSEST_SLICE_SPACING_MM
    if spacing_mm.min() > coarse_mm and np.prod(grid.shape) <= MAX_COARSEST_LEVEL_VOXELS:
        return np.ones(3, int)
    return np.where(spacing_mm < MAX_HALVED_SPACING_RATIO * spacing_mm.min(), 2, 1)


def _choose_chunk_shape(grid: Grid) -> np.ndarray:
    """Return the shape of nearly equal chunks, of which one layer fits in a slab."""
    shape = np.array(grid.shape)
    is_small = shape.prod() <= MAX_COARSEST_LEVEL_VOXELS
    max_depth = MAX_CHUNK_SHAPE[0] * (2 if is_small else 1)
    slab_depth = np.clip(MAX_SLAB_VOXELS // (shape[1] * shape[2]), 2, max_depth)
    chunk_counts = np.ceil(shape / (slab_depth, *MAX_CHUNK_SHAPE[1:]))
    chunk_shape = np.ceil(shape / chunk_counts).astype(int)
    if chunk_shape[0] < shape[0]:
        chunk_shape[0] += chunk_shape[0] % 2  # each slab is halved separately, so its depth must be even
    return chunk_shape


def _rechunk_slabs(slabs: Iterable[np.ndarray], depth: int) -> Iterator[np.ndarray]:
    """Yield the same slices in slabs of `depth`. The last slab may be thinner."""
    parts: list[np.ndarray] = []
    for slab in slabs:
        while len(slab):
            missing_count = depth - sum(map(len, parts))
            parts.append(slab[:missing_count])
            slab = slab[missing_count:]
            if len(parts[-1]) == missing_count:
                yield parts[0] if len(parts) == 1 else np.concatenate(parts)
                parts = []
    if parts:
        yield np.concatenate(parts)


def _write_and_downsample(
    level: Volume, slabs: Iterable[np.ndarray], image_type: ImageType
) -> Iterator[np.ndarray]:
    """Write `slabs` to `level`, and yield the slabs of the next level."""
    factors, z = _choose_downsampling_factors(level.grid), 0
    for slab in slabs:
        level.write(create_box((z, 0, 0), (z + len(slab), *slab.shape[1:])), slab)
        z += len(slab)
        if image_type == "label" or factors.max() == 1:
            yield slab[:: factors[0], :: factors[1], :: factors[2]]
        else:
            for start in range(0, len(slab), CACHE_RESIDENT_SLICE_COUNT):
                yield _average_bins(slab[start : start + CACHE_RESIDENT_SLICE_COUNT], factors)


def _average_bins(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Like `bin_image`, but specialised for `factors` of 1 or 2, and in the dtype of `values`."""
    padding = [(0, remainder) for remainder in np.array(values.shape) % factors]
    bins = np.pad(values, padding, "edge")
    for axis in np.flatnonzero(factors > 1):
        leading_axes = (slice(None),) * axis
        even, odd = bins[*leading_axes, 0::2], bins[*leading_axes, 1::2]
        bins = np.add(even, odd, dtype=np.float32)
    bins /= np.float32(factors.prod())
    if values.dtype.kind != "f":
        np.rint(bins, out=bins)
    return bins.astype(values.dtype, copy=False)


def _create_group_attributes(grids: list[Grid], image_type: ImageType) -> dict[str, Any]:
    """OME-Zarr 0.5 holds only scale and translation, so the key `chunkseg` adds the full geometry."""
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    datasets = [_describe_level(level_index, grid) for level_index, grid in enumerate(grids)]
    return {
        "ome": {"version": "0.5", "multiscales": [{"name": image_type, "axes": axes, "datasets": datasets}]},
        "chunkseg": {
            "format": WORKSPACE_FORMAT_VERSION,
            "kind": image_type,
            "levels": [grid.to_json() for grid in grids],
        },
    }


def _describe_level(level_index: int, grid: Grid) -> dict[str, Any]:
    translation = np.linalg.solve(grid.direction, grid.origin)
    return {
        "path": str(level_index),
        "coordinateTransformations": [
            {"type": "scale", "scale": grid.spacing.tolist()},
            {"type": "translation", "translation": translation.tolist()},
        ],
    }
