import tracemalloc

import numpy as np
import pytest

from chunkseg.geometry import Grid
from chunkseg.io import open_scan, write_nifti
from tests.io.scan_files import write_with_itk


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_read_slabs_has_bounded_memory(tmp_path, name):
    grid = Grid.from_spacing((256, 256, 256))
    if name == "a.nii.gz":
        write_nifti(tmp_path / name, grid, np.int16, [np.ones((1, 256, 256))] * 256, slope=2)
    else:
        write_with_itk(tmp_path / name, grid, np.full(grid.shape, 2, np.int16), compressed=True)
    scan = open_scan(tmp_path / name)
    tracemalloc.start()
    total = sum(int(slab.sum()) for slab in scan.read_slabs())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 2 * 256**3 and peak_bytes < 4e6
