import numpy as np
import pytest

from chunkseg.errors import SubjectError
from chunkseg.io import open_scan, read_image
from tests.io.scan_files import VOXELS, assert_scan_equal, create_oblique_grid, write_with_nibabel


@pytest.mark.parametrize(
    ("stored", "slope", "intercept", "dtype"),
    [
        ("u2", 1, 0, "u2"),
        ("u1", 1, -1000, "i2"),
        ("u2", 1, -1024, "f4"),
        ("u1", 0.5, 3, "f4"),
        ("f8", 1, 0, "f4"),
    ],
)
def test_rescaling_selects_sufficient_dtype(tmp_path, stored, slope, intercept, dtype):
    path = write_with_nibabel(tmp_path / "a.nii", VOXELS.astype(stored), scl_slope=slope, scl_inter=intercept)
    assert (
        {slab.dtype for slab in open_scan(path).read_slabs()} == {open_scan(path).dtype} == {np.dtype(dtype)}
    )
    assert_scan_equal(path, create_oblique_grid(), VOXELS * slope + intercept)


@pytest.mark.parametrize(("minimum", "background"), [(5, 0), (-1000, -1000)])
def test_non_finite_values_become_background(tmp_path, minimum, background):
    voxels = VOXELS.astype(np.float32) + 10
    voxels[0, 0, :2], voxels[-1, 0, 0] = (np.nan, np.inf), minimum
    assert (
        read_image(write_with_nibabel(tmp_path / "a.nii", voxels)).array[0, 0, :2].tolist()
        == [background] * 2
    )


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize(("size", "cause"), [(30000, "the limit is"), (900, "cut short"), (0, "no voxels")])
def test_open_scan_refuses_impossible_size_from_header(tmp_path, name, size, cause):
    with pytest.raises(SubjectError, match=cause):
        open_scan(write_with_nibabel(tmp_path / name, dim=[3, size, size, size, 1, 1, 1, 1]))


def test_open_scan_refuses_implausible_extent(tmp_path):
    with pytest.raises(SubjectError, match="m long"):
        open_scan(write_with_nibabel(tmp_path / "a.nii", xyzt_units=1))
