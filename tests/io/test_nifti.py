import nibabel
import numpy as np
import pytest

from chunkseg.errors import SubjectError
from chunkseg.geometry import Grid
from chunkseg.io import open_scan
from tests.io.scan_files import RAS_TO_LPS, VOXELS, assert_scan_equal, create_oblique_grid, write_with_nibabel


@pytest.mark.parametrize("flip", [(-1, 1, 1, 1), (-1, 1, -1, 1), (1, -1, 1, 1)])
def test_forms_with_opposite_sides_are_refused(tmp_path, flip):
    image = nibabel.Nifti1Image(VOXELS, np.eye(4))
    image.set_qform(np.diag(flip), 1)
    image.set_sform(np.eye(4), 2)
    image.to_filename(tmp_path / "a.nii")
    with pytest.raises(SubjectError, match="left and right in doubt"):
        open_scan(tmp_path / "a.nii")


def test_sform_takes_precedence_over_qform(tmp_path):
    assert_scan_equal(
        write_with_nibabel(tmp_path / "a.nii", qform_code=1, qoffset_x=40), create_oblique_grid()
    )


@pytest.mark.parametrize("sform_code", [0, 1])
@pytest.mark.parametrize("component", [1.0000003, 1.0001])
def test_quaternion_rounded_above_one_is_normalised(tmp_path, sform_code, component):
    affine = np.diag([-1.0, 1, 1, 1])
    image = nibabel.Nifti1Image(VOXELS.T, affine)
    image.set_qform(affine, 1)
    image.to_filename(path := tmp_path / "a.nii")
    header = image.header.copy()
    header["quatern_c"], header["sform_code"] = component, sform_code
    path.write_bytes(header.binaryblock + path.read_bytes()[header.sizeof_hdr :])
    assert_scan_equal(path, Grid(VOXELS.shape, (RAS_TO_LPS @ affine)[:, [2, 1, 0, 3]]))


def test_invalid_quaternion_requires_sform(tmp_path):
    assert_scan_equal(
        write_with_nibabel(tmp_path / "a.nii", qform_code=1, quatern_b=2), create_oblique_grid()
    )
    with pytest.raises(SubjectError, match="left and right in doubt"):
        open_scan(write_with_nibabel(tmp_path / "b.nii", qform_code=1, quatern_b=2, sform_code=0))
