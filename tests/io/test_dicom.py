import copy
import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from chunkseg.errors import SubjectError
from chunkseg.io import list_source_files, open_scan, read_image
from chunkseg.io.dicom import read_source_datasets
from chunkseg.io.dicom.frames import read_frames
from chunkseg.io.dicom.stacks import group_frames
from tests.io.dicom_files import ENCODERS, convert_to_multi_frame, create_series, evaluate_ramp, save_series

UNEVEN_DEPTHS_MM = [0, 2.5, 5, 7.5, 10, 13.75, 18.75, 23.75, 28.75]
SYNTAXES = [
    *ENCODERS,
    uid.RLELossless,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
]


def compute_ramp_error(image):
    """Return the largest error in the ramp: up to 0.5 from rounding, and 1 for each 0.1 mm."""
    points = image.grid.index_to_world(np.moveaxis(np.indices(image.grid.shape), 0, -1))
    return np.abs(image.array - evaluate_ramp(points)).max()


@given(tilt=st.floats(-30, 30), gap=st.floats(0.4, 6), reverse=st.booleans())
def test_tilted_series_keeps_voxel_positions(tmp_path_factory, tilt, gap, reverse):
    directory = tmp_path_factory.mktemp("tilt")
    save_series(directory, create_series((gap * np.arange(4))[:: -1 if reverse else 1], tilt_degrees=tilt))
    image = read_image(directory)
    assert image.array.shape == (4, 10, 12) and image.array.dtype == np.int16
    assert compute_ramp_error(image) < 0.6


@pytest.mark.parametrize("tilt", [-20, 0, 15])
@pytest.mark.parametrize("depths", [UNEVEN_DEPTHS_MM, [0, 5, 10, 15, 17.5, 20, 22.5]])
def test_uneven_slices_are_interpolated_by_position(tmp_path, tilt, depths):
    save_series(tmp_path, create_series(depths, tilt_degrees=tilt))
    image = read_image(tmp_path)
    assert image.grid.spacing[0] == pytest.approx(2.5, abs=1e-3)
    assert depths[-1] - 2.5 < image.grid.index_to_world([image.grid.shape[0] - 1, 0, 0])[2] < depths[-1] + 0.1
    assert compute_ramp_error(image) < 0.6


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("convert", [list, convert_to_multi_frame])
def test_transfer_syntaxes_give_equal_values(tmp_path, syntax, convert):
    save_series(tmp_path, convert(create_series([4, 0, 2], shape=(32, 34))), syntax)
    assert compute_ramp_error(read_image(tmp_path)) < 0.6


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1, uid.RLELossless])
def test_signed_12_bit_pixels_keep_sign(tmp_path, syntax):
    (dataset,) = create_series([0], RescaleIntercept=0)
    values = np.arange(-600, 600, 10, dtype=np.int16).reshape(10, 12)
    dataset.set_pixel_data(values, "MONOCHROME2", 12)
    dataset.PixelData = (values & 0x0FFF).tobytes()
    save_series(tmp_path, [dataset], syntax)
    assert np.array_equal(read_image(tmp_path).array[0], values)


@pytest.mark.parametrize("convert", [list, convert_to_multi_frame])
def test_slope_is_applied_per_slice(tmp_path, convert):
    datasets = create_series([0, 2], modality="MR", RescaleIntercept=0)
    for dataset, slope in zip(datasets, [1, 0.5], strict=True):
        dataset.set_pixel_data(np.full((10, 12), 9, np.uint16), "MONOCHROME2", 16)
        dataset.RescaleSlope = slope
    save_series(tmp_path, convert(datasets))
    assert read_image(tmp_path).array[:, 0, 0].tolist() == [9, 4.5]


@pytest.mark.parametrize(("padding", "dtype"), [(-2000, np.int16), (63536, np.uint16)])
def test_padding_becomes_air(tmp_path, padding, dtype):
    (dataset,) = create_series([0])
    dataset.set_pixel_data(np.array([[padding, 1024]], dtype), "MONOCHROME2", 16)
    dataset.add_new("PixelPaddingValue", "US", padding % 2**16)
    save_series(tmp_path, [dataset])
    assert read_image(tmp_path).array.tolist() == [[[-1024, 0]]]


def test_select_stack_skips_scouts_reports_phase_and_other_files(tmp_path):
    save_series(tmp_path / "a", create_series())
    save_series(
        tmp_path / "a", create_series([0], series_number=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    )
    save_series(tmp_path / "b", create_series([0, 9, 18], series_number=3))
    save_series(tmp_path / "b", create_series(series_number=4, ImageType=["ORIGINAL", "PRIMARY", "P"]))
    (report,) = create_series([0], series_number=9, modality="SR", SOPClassUID=uid.BasicTextSRStorage)
    del report.PixelData, report.ImagePositionPatient
    save_series(tmp_path, [report])
    (tmp_path / "README.txt").write_text("Exported by the archive")
    assert read_image(tmp_path).grid.shape == (12, 10, 12)
    assert read_image(f"{tmp_path}#3").grid.shape == (3, 10, 12)


def test_select_stack_lists_series_without_identifiers(tmp_path):
    save_series(tmp_path, create_series(modality="MR", SeriesDescription="T1 Doe 19991231"))
    save_series(
        tmp_path, create_series(range(11), series_number=5, modality="MR", SeriesDescription="ax flair")
    )
    with pytest.raises(SubjectError, match=r"(?s)several series.*#2: 12 axial.*t1.*#5: 11.*flair") as error:
        open_scan(tmp_path)
    assert not any(identifier in str(error.value) for identifier in ("Doe", "MRN4711", "19991231"))
    assert open_scan(f"{tmp_path}#5").grid.shape[0] == 11
    with pytest.raises(SubjectError, match="no series #7"):
        open_scan(f"{tmp_path}#7")


def test_group_frames_separates_echoes(tmp_path):
    for echo_ms, first_instance_number in [(10, 1), (90, 13)]:
        datasets = create_series(
            modality="MR", SeriesInstanceUID="1.2.9", EchoTime=echo_ms, RescaleIntercept=echo_ms
        )
        for dataset in datasets:
            dataset.InstanceNumber += first_instance_number
        save_series(tmp_path, datasets)
    with pytest.raises(SubjectError, match=r"(?s)#2\.1.*TE 10.*#2\.2.*TE 90"):
        open_scan(f"{tmp_path}#2")
    assert np.all(read_image(f"{tmp_path}#2.2").array - read_image(f"{tmp_path}#2.1").array == 80)


@pytest.mark.parametrize("missing_indices", [[1], [5], [10], [4, 5], [4, 6]])
@pytest.mark.parametrize("renumbered", [False, True])
def test_missing_slice_is_refused(tmp_path, missing_indices, renumbered):
    datasets = [dataset for index, dataset in enumerate(create_series()) if index not in missing_indices]
    for index, dataset in enumerate(datasets if renumbered else []):
        dataset.InstanceNumber = index
    save_series(tmp_path, datasets)
    with pytest.raises(
        SubjectError, match=rf"no slice between z = {2 * missing_indices[0] - 2}\.0 mm .* 2\.0 mm apart"
    ):
        open_scan(tmp_path)


@pytest.mark.parametrize("missing_indices", range(1, len(UNEVEN_DEPTHS_MM) - 1))
def test_missing_slice_in_uneven_series_is_refused(tmp_path, missing_indices):
    save_series(tmp_path, create_series(UNEVEN_DEPTHS_MM))[missing_indices].unlink()
    with pytest.raises(SubjectError, match="no slice between"):
        open_scan(tmp_path)


@pytest.mark.parametrize(
    ("copied", "cause"), [(slice(3, 4), "repeated slice at z = 6.0"), (slice(12), "time")]
)
def test_different_slices_at_one_position_are_refused(tmp_path, copied, cause):
    datasets = create_series()
    repeats = copy.deepcopy(datasets[copied])
    for dataset in repeats:  # with the same UID, as some anonymisers write
        dataset.PixelData = (dataset.pixel_array + 1).tobytes()
    save_series(tmp_path, datasets + repeats)
    with pytest.raises(SubjectError, match=cause):
        open_scan(tmp_path)


def test_laterally_shifted_slice_is_refused(tmp_path):
    datasets = create_series()
    datasets[4].ImagePositionPatient[0] = -5
    save_series(tmp_path, datasets)
    with pytest.raises(SubjectError, match="shifted sideways"):
        open_scan(tmp_path)


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_last_slice_truncated_at_any_byte_is_refused(tmp_path, syntax):
    last_path = save_series(tmp_path, create_series([0, 2, 4]), syntax)[-1]
    content = last_path.read_bytes()
    for size in range(132, len(content), 13):
        last_path.write_bytes(content[:size])
        with pytest.raises(SubjectError, match=f"damaged or cut short: {last_path.name}"):
            open_scan(tmp_path)


def test_damaged_file_of_another_series_is_ignored(tmp_path):
    save_series(tmp_path, create_series())
    other_series_path = save_series(tmp_path, create_series(series_number=3))[0]
    other_series_path.write_bytes(other_series_path.read_bytes()[:-10])
    assert open_scan(f"{tmp_path}#2").grid.shape[0] == 12


def test_read_source_datasets_follows_slice_order(tmp_path):
    paths = save_series(tmp_path, create_series([4, 0, 2]))
    assert [dataset.InstanceNumber for dataset in read_source_datasets(tmp_path)] == [2, 3, 1]
    assert list_source_files(f"{tmp_path}#2") == sorted(paths)


def test_real_tilted_series_matches_header_positions(real_data_directory, tmp_path):
    shutil.unpack_archive(
        real_data_directory / "formats" / "dicom_tilt_uneven.tar.xz", tmp_path, filter="data"
    )
    image = read_image(tmp_path)
    for z, path in enumerate(sorted(tmp_path.rglob("*.dcm"))[:14]):  # the thin slices, which are kept
        dataset = pydicom.dcmread(path)
        diagonal_mm = (
            np.reshape(dataset.ImageOrientationPatient, (2, 3)).sum(0) * 511 * dataset.PixelSpacing[0]
        )
        assert np.allclose(
            image.grid.index_to_world([z, 511, 511]), diagonal_mm + dataset.ImagePositionPatient, atol=0.01
        )
        assert np.array_equal(image.array[z], np.maximum(dataset.pixel_array, -1024))


@pytest.mark.servers
def test_real_multi_frame_file_matches_dcm2niix(real_data_directory, tmp_path):
    if not shutil.which("dcm2niix"):
        pytest.skip("dcm2niix is not installed")
    shutil.unpack_archive(
        real_data_directory / "formats" / "dicom_enhanced_philips.tar.xz", tmp_path, filter="data"
    )
    actual = read_image(tmp_path)
    subprocess.run(["dcm2niix", "-p", "n", "-f", "peer", "-o", tmp_path, tmp_path], check=True)
    expected = read_image(tmp_path / "peer_e1.nii")
    assert np.abs(actual.grid.compute_corners() - expected.grid.to_canonical().compute_corners()).max() < 0.1
    assert np.allclose(actual.array, expected.array[:, ::-1, ::-1], atol=0.01)


@pytest.mark.parametrize("index", [0, 5, 11])
def test_one_file_gives_its_whole_series(tmp_path, index):
    paths = save_series(tmp_path, create_series())
    other_paths = save_series(tmp_path, create_series(range(15), series_number=3))
    image = read_image(paths[index])
    assert image.grid.shape[0] == 12 and compute_ramp_error(image) < 0.6
    assert list_source_files(paths[index]) == sorted(paths)
    assert open_scan(other_paths[index]).grid.shape[0] == 15


def test_one_file_gives_only_its_own_echo(tmp_path):
    first_echo, second_echo = (
        save_series(tmp_path, create_series(modality="MR", SeriesInstanceUID="1.2.9", EchoTime=echo_ms))
        for echo_ms in (10, 90)
    )
    assert list_source_files(first_echo[3]) == sorted(first_echo)
    assert list_source_files(second_echo[3]) == sorted(second_echo)


def test_one_file_is_refused_if_its_series_is_damaged(tmp_path):
    paths = save_series(tmp_path, create_series())
    assert open_scan(paths[0]).grid.shape[0] == 12
    paths[-1].write_bytes(paths[-1].read_bytes()[:-10])
    with pytest.raises(SubjectError, match="damaged or cut short"):
        open_scan(paths[0])


@pytest.mark.parametrize(("second_depths", "slice_count"), [(range(6, 12, 2), 6), (range(0, 6, 2), 3)])
def test_multi_frame_file_is_joined_with_continuation_but_not_with_repeat(
    tmp_path, second_depths, slice_count
):
    paths = [
        save_series(tmp_path, convert_to_multi_frame(create_series(depths, SeriesInstanceUID="1.2.9")))[0]
        for depths in (range(0, 6, 2), second_depths)
    ]
    assert open_scan(paths[0]).grid.shape[0] == slice_count


@pytest.mark.parametrize("name", ["DICOMDIR", "dicomdir", "dicomdir.;1"])
def test_dicomdir_gives_its_directory(tmp_path, name):
    save_series(tmp_path / "images", create_series())
    (tmp_path / name).touch()
    assert open_scan(tmp_path / name).grid.shape[0] == 12


@pytest.mark.parametrize("changed_count", [1, 4])
@pytest.mark.parametrize(
    "changes",
    [
        {"EchoTime": 3.4999},
        {"EchoTime": 3.7},
        {"ImageOrientationPatient": [1, 0, 0, 0, 1, 5e-4]},
        {"PixelSpacing": [2.0005, 1.5]},
        {"ImageType": ["ORIGINAL", "PRIMARY", "OTHER"]},
    ],
    ids=str,
)
def test_rounding_within_series_drops_no_slice(tmp_path, changes, changed_count):
    datasets = create_series(modality="MR", EchoTime=3.5)
    for dataset in datasets[-changed_count:]:
        dataset.update(changes)
    save_series(tmp_path, datasets)
    image = read_image(tmp_path)
    assert image.grid.shape[0] == 12 and compute_ramp_error(image) < 0.6


@pytest.mark.parametrize("changed_count", [1, 4])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.9988, 0.05]}, "only a part"),
        ({"PixelSpacing": [2.2, 1.5]}, "only a part"),
        ({"EchoTime": 90}, "echo times from 3.5 to 90"),
    ],
    ids=str,
)
def test_series_with_inconsistent_parts_is_refused(tmp_path, changes, cause, changed_count):
    datasets = create_series(range(0, 32, 2), modality="MR", EchoTime=3.5)
    for dataset in datasets[-changed_count:]:
        dataset.update(changes)
    paths = save_series(tmp_path, datasets)
    for source in (tmp_path, paths[0]):
        with pytest.raises(SubjectError, match=cause):
            open_scan(source)


@pytest.mark.parametrize("copied", [slice(3, 4), slice(12)])
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_duplicate_images_are_ignored(tmp_path, copied, syntax):
    datasets = create_series()
    save_series(tmp_path, datasets)
    duplicates = save_series(tmp_path, datasets[copied], syntax)
    for source in (tmp_path, duplicates[0]):
        image = read_image(source)
        assert image.grid.shape[0] == 12 and compute_ramp_error(image) < 0.6


def test_group_frames_separates_dixon_images(tmp_path):
    for index, code in enumerate(["W", "F", "IP", "OP"]):
        tags = {"ImageType": ["DERIVED", "PRIMARY", code, code], "RescaleIntercept": index - 1024}
        datasets = create_series(modality="MR", SeriesInstanceUID="1.2.9", **tags)
        for dataset in datasets:
            dataset.InstanceNumber += 12 * index
        save_series(tmp_path, datasets)
    with pytest.raises(SubjectError, match=r"(?s)#2\.1.*water.*#2\.2.*fat.*#2\.3.*in-phase.*#2\.4.*opposed"):
        open_scan(tmp_path)
    assert np.all(read_image(f"{tmp_path}#2.3").array - read_image(f"{tmp_path}#2.1").array == 2)


def create_item(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def test_enhanced_phase_frames_are_skipped(tmp_path):
    (dataset,) = convert_to_multi_frame(
        create_series(modality="MR", RescaleIntercept=0) + create_series(modality="MR")
    )
    for index, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        component = "PHASE" if index < 12 else "MAGNITUDE"
        groups.MRImageFrameTypeSequence = [create_item(ComplexImageComponent=component)]
    save_series(tmp_path, [dataset])
    assert compute_ramp_error(read_image(tmp_path)) < 0.6


@pytest.mark.parametrize(
    ("echo_ms", "inversion_ms", "is_administered", "expected"),
    [
        (125, 2800, "NO", "flair"),
        (125, [2800, 0], "NO", "flair"),
        (3, 900, "NO", "t1"),
        (3, 900, "YES", "t1c"),
    ],
)
def test_enhanced_timing_and_contrast_decide_column(
    tmp_path, echo_ms, inversion_ms, is_administered, expected
):
    (dataset,) = convert_to_multi_frame(create_series(modality="MR", RepetitionTime=5000))
    dataset.ContrastBolusAgentSequence = [create_item(ContrastBolusAgentNumber=1)]
    (groups,) = dataset.SharedFunctionalGroupsSequence
    groups.MREchoSequence = [create_item(EffectiveEchoTime=echo_ms)]
    groups.MRModifierSequence = [create_item(InversionRecovery="YES", InversionTimes=inversion_ms)]
    groups.ContrastBolusUsageSequence = [create_item(ContrastBolusAgentAdministered=is_administered)]
    (stack,) = group_frames(read_frames(save_series(tmp_path, [dataset])).frames)
    assert stack.series_type.column == expected


@given(st.permutations(range(8)))
def test_group_frames_is_independent_of_file_order(tmp_path_factory, order):
    datasets = [
        dataset
        for echo_ms in (10, 90)
        for dataset in create_series(range(4), modality="MR", SeriesInstanceUID="1.2.9", EchoTime=echo_ms)
    ]
    for instance_number, dataset in enumerate(datasets):
        dataset.InstanceNumber = instance_number
    paths = save_series(tmp_path_factory.mktemp("order"), datasets)
    stacks = group_frames(read_frames([paths[index] for index in order]).frames)
    assert [[frame.pixels.path for frame in stack.frames] for stack in stacks] == [paths[:4], paths[4:]]
