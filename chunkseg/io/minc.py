"""MINC 1 and 2, read by nibabel, which applies each slice's own rescaling."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from chunkseg.io.raw import ByteStream
from chunkseg.io.scan import (
    RAS_TO_LPS,
    ImageFormatError,
    Scan,
    apply_rescaling,
    compute_slab_ranges,
    create_grid_from_header,
    select_volume,
)


def list_files(path: Path) -> list[Path]:
    """Return `path`, the format's only file."""
    return [path]


def read_scan(path: Path, selector: str | None) -> Scan:
    """Open the volume of `path` whose index is `selector`."""
    image: Any = nibabel.load(path)
    dimension_names = image.dataobj.minc_file._dim_names
    if len(dimension_names) < 3 or not all(name.endswith("space") for name in dimension_names[-3:]):
        raise ImageFormatError(
            "holds several values per voxel, or has no three axes in space. Export one volume."
        )
    volume_shape, spatial_shape = image.shape[:-3], image.shape[-3:]
    grid = create_grid_from_header(spatial_shape[::-1], RAS_TO_LPS @ image.affine[:, [2, 1, 0, 3]])
    flat_index = select_volume(math.prod(volume_shape), selector)
    volume_index = [int(index) for index in np.unravel_index(flat_index, volume_shape)]

    def read_slabs() -> Iterator[np.ndarray]:
        ByteStream.from_path(path).verify_checksum()
        for z_range in compute_slab_ranges(grid.shape):
            yield np.array(image.dataobj[*volume_index, z_range.start : z_range.stop], np.float32)

    return apply_rescaling(grid, np.dtype(np.float32), read_slabs)
