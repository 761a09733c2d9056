"""Resampling of a network's CT values to the subject's grid."""

from collections.abc import Iterator

import numpy as np

from chunkseg.anatomy.head_mask import AIR_HU
from chunkseg.geometry import Grid, Transform
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io.scan import compute_slab_ranges
from chunkseg.storage.volume import Volume


def read_hounsfield_slabs(
    hounsfield: Volume, grid: Grid, to_working_space: Transform
) -> Iterator[np.ndarray]:
    """Yield `hounsfield` on `grid` as int16 slabs along z, with air outside the working grid."""
    for slab_range in compute_slab_ranges(grid.shape):
        box = (slice(slab_range.start, slab_range.stop), *grid.full_box[1:])
        values = resample_to_array(hounsfield, grid, to_working_space, fill_value=AIR_HU, box=box)
        yield np.rint(values, out=values).astype(np.int16)
