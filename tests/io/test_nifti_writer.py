import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from chunkseg.geometry import Grid, Image
from chunkseg.io import read_image, write_image, write_nifti
from tests.io.scan_files import (
    VOXELS,
    assert_scan_equal,
    create_oblique_grid,
    get_ras_affine,
    write_with_itk,
    write_with_nibabel,
)


@given(seed=st.integers(0, 999), shape=st.tuples(*[st.integers(1, 9)] * 3), shear=st.sampled_from([0, 0.3]))
def test_write_image_round_trips_through_chunkseg_and_nibabel(tmp_path_factory, seed, shape, shear):
    shear_matrix = np.eye(4)
    shear_matrix[1, 0] = shear
    grid = Grid(shape, create_oblique_grid(seed).affine @ shear_matrix)
    voxels = VOXELS[tuple(map(slice, shape))]
    path = tmp_path_factory.mktemp("written") / "a.nii.gz"
    write_image(path, Image(voxels, grid))
    assert_scan_equal(path, grid, voxels)
    nibabel_image = nibabel.load(path)
    assert np.allclose(nibabel_image.affine, get_ras_affine(grid), atol=1e-4) and np.array_equal(
        nibabel_image.dataobj, voxels.T
    )
    qform, code = nibabel_image.get_qform(coded=True)
    assert code or shear
    assert (
        not code
        or np.abs(nibabel.affines.apply_affine(qform - nibabel_image.affine, np.array(shape[::-1]) - 1)).max()
        < 0.1
    )


def test_write_nifti_is_reproducible_and_stores_slope(tmp_path):
    for name in ("a.nii.gz", "b.nii.gz"):
        write_nifti(tmp_path / name, create_oblique_grid(), np.uint8, [VOXELS[:2], VOXELS[2:]], slope=0.25)
    written = (tmp_path / "a.nii.gz").read_bytes()
    assert written == (tmp_path / "b.nii.gz").read_bytes() and written[4:8] == bytes(4)  # no time stamp
    assert_scan_equal(tmp_path / "a.nii.gz", create_oblique_grid(), VOXELS / 4)


def test_write_nifti_keeps_existing_file_on_failure(tmp_path):
    path = write_with_nibabel(tmp_path / "a.nii")
    with pytest.raises(ValueError, match="2 slices"):
        write_nifti(path, create_oblique_grid(), np.int16, [VOXELS[:2]])
    assert list(tmp_path.iterdir()) == [path]
    assert_scan_equal(path, create_oblique_grid())


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("sform_code", [1, 2, 4])
def test_output_overlays_reference_whose_forms_differ(tmp_path, image_class, sform_code):
    scan_path, labels_path = tmp_path / "scan.nii", tmp_path / "labels.nii.gz"
    write_with_nibabel(scan_path, image_class=image_class, qform_code=1, qoffset_x=40, sform_code=sform_code)
    write_image(labels_path, read_image(scan_path), reference=scan_path)
    scan, labels = nibabel.load(scan_path), nibabel.load(labels_path)
    assert np.allclose(labels.affine, scan.affine, atol=1e-4)
    assert np.allclose(labels.get_qform(), scan.get_qform(), atol=1e-4)
    if image_class is nibabel.Nifti1Image:  # ITK does not read NIfTI-2
        assert sitk.ReadImage(labels_path).GetOrigin() == sitk.ReadImage(scan_path).GetOrigin()


def test_reference_is_ignored_if_forms_agree_or_grid_differs(tmp_path):
    image = Image(VOXELS, create_oblique_grid())
    write_image(tmp_path / "expected.nii", image)
    references = [
        write_with_nibabel(tmp_path / "same.nii", qform_code=1),
        write_with_nibabel(tmp_path / "cropped.nii", VOXELS[1:], qform_code=1, qoffset_x=40),
        write_with_itk(tmp_path / "a.nrrd", image.grid),
    ]
    for reference in references:
        write_image(tmp_path / "actual.nii", image, reference=reference)
        assert (tmp_path / "actual.nii").read_bytes() == (tmp_path / "expected.nii").read_bytes()
