import os
import re
import shutil

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chunkseg.errors import SubjectError
from chunkseg.io import list_source_files, open_scan, read_image, split_source
from chunkseg.io.registry import mark_unconfirmed
from tests.io.scan_files import (
    ITK_FILE_NAMES,
    VOXELS,
    assert_scan_equal,
    create_oblique_grid,
    get_ras_affine,
    write_with_itk,
    write_with_nibabel,
)


@given(seed=st.integers(0, 999), dtype=st.sampled_from(["u1", "i1", "u2", "i2", "i4", "i8", "f4", "f8"]))
def test_read_image_matches_itk_writer(tmp_path_factory, seed, dtype):
    for name in ITK_FILE_NAMES:
        path = tmp_path_factory.mktemp("itk") / name
        assert_scan_equal(
            write_with_itk(path, create_oblique_grid(seed), VOXELS.astype(dtype), seed % 2 == 1),
            create_oblique_grid(seed),
        )


def test_read_image_gives_same_scan_for_header_variants(tmp_path):
    grid = create_oblique_grid()
    nibabel.MGHImage(VOXELS.T, get_ras_affine(grid)).to_filename(tmp_path / "a.mgz")
    big_endian = nibabel.Nifti1Image(VOXELS.T, get_ras_affine(grid), nibabel.Nifti1Header(endianness=">"))
    big_endian.to_filename(tmp_path / "big_endian.nii")
    metres = nibabel.Nifti1Image(VOXELS.T, np.diag([1e-3, 1e-3, 1e-3, 1]) @ get_ras_affine(grid))
    metres.header.set_xyzt_units("meter", "sec")
    metres.to_filename(tmp_path / "metres.nii")
    write_with_nibabel(tmp_path / "two.nii.gz", image_class=nibabel.Nifti2Image)
    write_with_nibabel(tmp_path / "fourth axis.NII", VOXELS[None])
    write_with_nibabel(tmp_path / "qform.nii", sform_code=0, qform_code=1, srow_x=0)
    write_with_nibabel(tmp_path / "scan #1.nii").rename(tmp_path / "not compressed#1.nii.gz")
    for path in tmp_path.iterdir():
        assert_scan_equal(path, grid)


def test_open_scan_requires_selector_for_time_series(tmp_path):
    path = write_with_nibabel(tmp_path / "a.nii.gz", np.stack([VOXELS + 1, VOXELS, VOXELS + 2]))
    with pytest.raises(SubjectError, match=r"3 volumes.*#0 to #2"):
        open_scan(path)
    with pytest.raises(SubjectError, match="no volume #3"):
        open_scan(f"{path}#3")
    assert split_source(f"{path}#1") == (path, "1")
    assert_scan_equal(f"{path}#1", create_oblique_grid())


def test_open_scan_refuses_missing_orientation(tmp_path):
    write_with_nibabel(tmp_path / "a.nii", sform_code=0, qform_code=0)
    write_with_nibabel(tmp_path / "flat.nii", srow_x=0)
    nibabel.AnalyzeImage(VOXELS, np.eye(4)).to_filename(tmp_path / "a.hdr")
    mgh = nibabel.MGHImage(VOXELS, np.eye(4)).to_bytes()
    (tmp_path / "a.mgh").write_bytes(mgh[:28] + bytes(2) + mgh[30:])
    for name, line in [("a.nrrd", rb"space: .*\n"), ("a.mha", rb"TransformMatrix.*\n")]:
        path = write_with_itk(tmp_path / name, create_oblique_grid())
        path.write_bytes(re.sub(line, b"", path.read_bytes(), count=1))
    for path in tmp_path.iterdir():
        with pytest.raises(SubjectError, match="left and right in doubt"):
            open_scan(path)


@pytest.mark.parametrize("name", ITK_FILE_NAMES)
@pytest.mark.parametrize("compressed", [False, True])
def test_read_image_refuses_truncated_or_missing_file(tmp_path, name, compressed):
    path = write_with_itk(tmp_path / name, create_oblique_grid(), compressed=compressed)
    assert set(list_source_files(path)) == set(tmp_path.iterdir())
    data_file = list_source_files(path)[-1]
    content = data_file.read_bytes()
    for size in (0, 100, len(content) // 2, len(content) - 2):
        data_file.write_bytes(content[:size])
        with pytest.raises(SubjectError, match=re.escape(str(path))):
            read_image(path)
    data_file.unlink()
    with pytest.raises(SubjectError, match=f"{data_file.name} does not exist"):
        open_scan(path)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_read_image_detects_flipped_bit_in_compressed_data(tmp_path, name):
    path = write_with_itk(tmp_path / name, create_oblique_grid(), compressed=True)
    content = path.read_bytes()
    for position in range(len(content) - 500, len(content), 7):
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(SubjectError, match=r"damaged|cut short"):
            read_image(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.nii", "a.nrrd", "a.mha"])
def test_read_image_gives_valid_scan_or_subject_error_for_corrupt_header(tmp_path, name):
    path = write_with_itk(tmp_path / name, create_oblique_grid())
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    for position in rng.integers(0, 350, 150):
        path.write_bytes(content[:position] + rng.bytes(2) + content[position + 2 :])
        try:
            image = read_image(path)
        except SubjectError as error:
            assert str(tmp_path) in str(error)
        else:
            assert np.isfinite(image.array).all() and image.grid.voxel_ml > 0


def test_open_scan_lists_suffixes_for_unknown_format(tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG" * 100)
    with pytest.raises(SubjectError, match=r"no DICOM.*\.nii\.gz"):
        open_scan(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dicom_enhanced_philips", (32, 64, 64)),
        ("dicom_tilt_uneven", (37, 512, 512)),
        ("minc2", (18, 28, 29)),
        ("nifti_big_endian", (25, 41, 33)),
        ("nifti_scl_slope", (91, 109, 91)),
        ("nrrd_sheared", (237, 512, 512)),
        ("nifti2", "2 volumes"),
        ("nifti_4d_series", "20 volumes"),
        ("nifti_qform_sform_differ", "left and right in doubt"),
    ],
)
def test_real_files_are_read_or_refused_with_cause(real_data_directory, tmp_path, name, expected):
    shutil.unpack_archive(real_data_directory / "formats" / f"{name}.tar.xz", tmp_path, filter="data")
    source = tmp_path / name if name.startswith("dicom") else next((tmp_path / name).iterdir())
    if isinstance(expected, str):
        with pytest.raises(SubjectError, match=expected):
            open_scan(source)
    else:
        image = read_image(source)
        assert image.grid.shape == expected and image.array.any()


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(("size", "cause"), [(30000, "the limit is"), (900, "cut short")])
def test_open_scan_refuses_impossible_size_in_text_header(tmp_path, name, compressed, size, cause):
    path = write_with_itk(tmp_path / name, create_oblique_grid(), compressed=compressed)
    path.write_bytes(path.read_bytes().replace(b"11 10 9", b"%d %d %d" % (size, size, size), 1))
    with pytest.raises(SubjectError, match=cause):
        open_scan(path)


@pytest.mark.parametrize("name", ["a.nhdr", "a.mhd"])
@pytest.mark.parametrize(
    ("data_file", "cause"),
    [
        ("../other.raw", "outside its directory"),
        ("{root}/other.raw", "outside its directory"),
        ("LIST", "many files"),
        ("a%d.raw 1 9 1", "many files"),
        ("pipe", "not a regular file"),
    ],
)
def test_header_cannot_name_arbitrary_data_file(tmp_path, name, data_file, cause):
    (directory := tmp_path / "scan").mkdir()
    (tmp_path / "other.raw").write_bytes(VOXELS.tobytes())
    os.mkfifo(directory / "pipe")
    path = write_with_itk(directory / name, create_oblique_grid())
    path.write_text(path.read_text().replace("a.raw", data_file.format(root=tmp_path)))
    for read in (list_source_files, read_image):
        with pytest.raises(SubjectError, match=cause):
            read(path)


@pytest.mark.parametrize(("name", "field"), [("a.mha", b"ElementType = "), ("a.nrrd", b"type: ")])
@pytest.mark.parametrize("value", [b"short\rdata file: ", b"x" * 9000], ids=["control character", "long"])
def test_malformed_field_does_not_reach_itk(tmp_path, name, field, value):
    path = write_with_itk(tmp_path / name, create_oblique_grid())
    path.write_bytes(path.read_bytes().replace(field, field + value, 1))
    with pytest.raises(SubjectError, match="damaged header"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
@pytest.mark.parametrize("name", ["Müller 50%.{}", "SCAN.{}"])
def test_itk_formats_accept_any_file_name(tmp_path, suffix, name):
    path = write_with_itk(tmp_path / f"a.{suffix}", create_oblique_grid())
    renamed = path.rename(tmp_path / name.format(suffix.upper() if name.isupper() else suffix))
    assert_scan_equal(renamed, create_oblique_grid())


@pytest.mark.parametrize("selector", ["", "#0"])
def test_unconfirmed_source_is_refused_until_mark_is_removed(tmp_path, selector):
    source = mark_unconfirmed(f"{write_with_nibabel(tmp_path / 'a.nii')}{selector}")
    for read in (list_source_files, open_scan):
        with pytest.raises(SubjectError, match="needs confirmation"):
            read(source)
    assert_scan_equal(source.removesuffix("?"), create_oblique_grid())
