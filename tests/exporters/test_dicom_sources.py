"""DICOM-SEG and RTSTRUCT of each form of series that the reader accepts, with overlapping structures."""

import shutil
import subprocess
import tarfile

import numpy as np
import pydicom
import pytest

from chunkseg import Subject, read_recipe
from chunkseg.exporters.dicom import rtstruct, segmentation
from chunkseg.exporters.subject import ExportSubject
from chunkseg.geometry.interpolation import interpolate_points
from chunkseg.io import read_image, write_image
from tests.io import dicom_files

SHAPE = (9, 11)  # not a multiple of 8 pixels, so most packed frames start inside a byte
LABELS_BY_STRUCTURE = {"necrosis": [1], "oedema": [2], "enhancing": [3], "whole": [1, 2, 3], "core": [1, 3]}


def create_classic_series(depths_mm=range(0, 24, 2), **attributes):
    attributes |= {"FrameOfReferenceUID": "1.2.3.4", "RescaleIntercept": 0}
    return dicom_files.create_series(depths_mm, shape=SHAPE, modality="MR", **attributes)


def create_enhanced_instance(slices):
    (dataset,) = dicom_files.convert_to_multi_frame(slices)
    dataset.SOPClassUID = pydicom.uid.EnhancedMRImageStorage
    return dataset


def create_rounded_orientation_series():
    slices = create_classic_series()
    for dataset in slices[::2]:
        dataset.ImageOrientationPatient = [1, 1e-6, 0, 0, 1, 0]
    return slices


def create_per_frame_geometry_series():
    """Philips repeats the orientation and the pixel spacing in each frame, and shares neither."""
    dataset = create_enhanced_instance(create_classic_series())
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        groups.update(dataset.SharedFunctionalGroupsSequence[0])
    dataset.SharedFunctionalGroupsSequence = [pydicom.Dataset()]
    return [dataset]


def create_interleaved_instances():
    slices = create_classic_series()
    return [create_enhanced_instance(slices[::2]), create_enhanced_instance(slices[::-2])]


def create_instance_with_phase_frames():
    phase_slices = create_classic_series()
    dataset = create_enhanced_instance(phase_slices + create_classic_series())
    for index, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        frame_type = pydicom.Dataset()
        frame_type.FrameType = ["ORIGINAL", "PRIMARY", "P" if index < len(phase_slices) else "M", "NONE"]
        groups.MRImageFrameTypeSequence = [frame_type]
    return [dataset]


SERIES_FACTORIES = {
    "classic": create_classic_series,
    "one slice": lambda: create_classic_series([0]),
    "gantry tilt": lambda: create_classic_series(tilt_degrees=15),
    "uneven spacing": lambda: create_classic_series([*range(0, 12, 2), *range(12, 30, 3)]),
    "no slice thickness": lambda: create_classic_series(SliceThickness=None),
    "rounded orientation": create_rounded_orientation_series,
    "enhanced": lambda: [create_enhanced_instance(create_classic_series())],
    "per-frame geometry": create_per_frame_geometry_series,
    "interleaved instances": create_interleaved_instances,
    "phase frames": create_instance_with_phase_frames,
}


def export_random_labels(source, directory, target=None):
    """Write `a/seg.dcm` and `a/rtstruct.dcm` in `directory`, and return the labels.

    They lie in one small box, so that a large scan has few contours, and only label 2 is in the last slice.
    """
    scan = read_image(source)
    labels = scan.with_array(np.zeros(scan.grid.shape, np.uint8))
    box = labels.array[-8:, :12, :12]
    box[:] = np.random.default_rng(0).integers(4, size=box.shape)
    box[1:][-1:] &= 2
    write_image(directory / "labels.nii.gz", labels)
    target = target or read_recipe("tumour").target
    export = ExportSubject(Subject("a", {"t1": str(source)}), "t1", target, directory, directory)
    segmentation.write_files(directory, export)
    rtstruct.write_files(directory, export)
    return labels


@pytest.fixture(params=SERIES_FACTORIES)
def source_directory(request, tmp_path):
    dicom_files.save_series(tmp_path / "series", SERIES_FACTORIES[request.param]())
    return tmp_path / "series"


def read_positions(source_directory):
    """Map each (SOP instance UID, frame number) to its position. A single-frame file has the number None."""
    positions = {}
    for path in source_directory.iterdir():
        header = pydicom.dcmread(path, stop_before_pixels=True)
        positions[header.SOPInstanceUID, None] = header.get("ImagePositionPatient")
        for number, groups in enumerate(header.get("PerFrameFunctionalGroupsSequence", ()), 1):
            positions[header.SOPInstanceUID, number] = groups.PlanePositionSequence[0].ImagePositionPatient
    return positions


def get_reference_key(reference):
    return reference.ReferencedSOPInstanceUID, reference.get("ReferencedFrameNumber")


def assert_exports_match_labels(directory, source_directory, labels):
    positions = read_positions(source_directory)
    dataset = pydicom.dcmread(directory / "a/seg.dcm")
    names = [segment.SegmentLabel for segment in dataset.SegmentSequence]
    assert names == list(LABELS_BY_STRUCTURE) and dataset.SegmentsOverlap == "YES"
    (shared_groups,) = dataset.SharedFunctionalGroupsSequence
    directions = np.reshape(shared_groups.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    steps_mm = directions[::-1] * np.array(shared_groups.PixelMeasuresSequence[0].PixelSpacing)[:, None]
    offsets_mm = np.moveaxis(np.indices((dataset.Rows, dataset.Columns)), 0, -1) @ steps_mm
    frame_keys = set()
    for groups, pixels in zip(dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array, strict=True):
        key = get_reference_key(groups.DerivationImageSequence[0].SourceImageSequence[0])
        position = np.array(groups.PlanePositionSequence[0].ImagePositionPatient)
        assert position == pytest.approx(positions[key], abs=1e-4)
        name = names[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
        mask = labels.with_array(np.isin(labels.array, LABELS_BY_STRUCTURE[name]))
        expected = interpolate_points(mask, position + offsets_mm)  # 0.5 halfway between two slices
        assert pixels.any() and np.abs(pixels - expected).max() < 0.51
        frame_keys.add((name, key))

    structure_set, contour_keys = pydicom.dcmread(directory / "a/rtstruct.dcm"), set()
    for roi, contours in zip(
        structure_set.StructureSetROISequence, structure_set.ROIContourSequence, strict=True
    ):
        for contour in contours.ContourSequence:
            key = get_reference_key(contour.ContourImageSequence[0])
            distances_mm = (np.reshape(contour.ContourData, (-1, 3)) - positions[key]) @ np.cross(*directions)
            assert np.abs(distances_mm).max() < 0.01
            contour_keys.add((roi.ROIName, key))
    assert contour_keys == frame_keys and len(frame_keys) == dataset.NumberOfFrames


def test_exports_match_labels_on_referenced_frames(source_directory, tmp_path):
    assert_exports_match_labels(tmp_path, source_directory, export_random_labels(source_directory, tmp_path))


@pytest.mark.parametrize("is_source_one_file", [False, True])
def test_exports_refer_to_whole_series_despite_duplicate_file(tmp_path, is_source_one_file):
    paths = dicom_files.save_series(tmp_path / "series", create_classic_series())
    shutil.copy(paths[-2], tmp_path / "series/copy")
    labels = export_random_labels(paths[-2] if is_source_one_file else tmp_path / "series", tmp_path)
    assert labels.grid.shape == (len(paths), *SHAPE)
    assert_exports_match_labels(tmp_path, tmp_path / "series", labels)


@pytest.mark.parametrize("name", ["dicom_enhanced_philips", "dicom_tilt_uneven"])
def test_exports_match_labels_of_real_series(real_data_directory, tmp_path, name):
    with tarfile.open(real_data_directory / "formats" / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    labels = export_random_labels(tmp_path / name, tmp_path)
    assert_exports_match_labels(tmp_path, tmp_path / name, labels)


@pytest.mark.parametrize(
    ("anatomy", "expected_types", "interpreted_type"),
    [
        ("skull", ["Skull"] * 5, "ORGAN"),
        ("tumour", ["Necrosis", "Edema", "Neoplasm", "Neoplasm", "Neoplasm"], ""),
        ("other", ["Tissue"] * 5, ""),
    ],
)
def test_codes_follow_anatomy_of_recipe(tmp_path, anatomy, expected_types, interpreted_type):
    dicom_files.save_series(tmp_path / "series", create_classic_series())
    export_random_labels(tmp_path / "series", tmp_path, read_recipe("tumour").target.replace(anatomy=anatomy))
    segments = pydicom.dcmread(tmp_path / "a/seg.dcm").SegmentSequence
    assert [
        segment.SegmentedPropertyTypeCodeSequence[0].CodeMeaning for segment in segments
    ] == expected_types
    observations = pydicom.dcmread(tmp_path / "a/rtstruct.dcm").RTROIObservationsSequence
    assert {observation.RTROIInterpretedType for observation in observations} == {interpreted_type}


def test_segmentation_inherits_lossy_compression(tmp_path):
    attributes = {"LossyImageCompression": "01", "LossyImageCompressionRatio": 8}
    dicom_files.save_series(tmp_path / "series", create_classic_series(**attributes))
    export_random_labels(tmp_path / "series", tmp_path)
    dataset = pydicom.dcmread(tmp_path / "a/seg.dcm")
    assert {keyword: dataset[keyword].value for keyword in attributes} == attributes


@pytest.mark.servers
def test_dciodvfy_reports_no_error_in_segmentation(source_directory, tmp_path, find_program):
    export_random_labels(source_directory, tmp_path)
    process = subprocess.run(
        [find_program("dciodvfy"), tmp_path / "a/seg.dcm"], capture_output=True, text=True
    )
    lines = process.stderr.splitlines()
    assert "Segmentation" in lines and [line for line in lines if "Error" in line] == []


@pytest.mark.servers
@pytest.mark.parametrize("is_enhanced", [False, True])
def test_highdicom_reads_segments_by_source_and_as_volume(tmp_path, is_enhanced):
    highdicom = pytest.importorskip("highdicom")
    slices = create_classic_series()
    dicom_files.save_series(
        tmp_path / "series", [create_enhanced_instance(slices)] if is_enhanced else slices
    )
    labels = export_random_labels(tmp_path / "series", tmp_path)
    expected = np.stack([np.isin(labels.array, values) for values in LABELS_BY_STRUCTURE.values()], axis=-1)

    dataset = highdicom.seg.segread(tmp_path / "a/seg.dcm")
    uids = [header.SOPInstanceUID for header in slices]
    if is_enhanced:
        frame_numbers = range(1, len(slices) + 1)
        actual = dataset.get_pixels_by_source_frame(
            uids[0], frame_numbers, assert_missing_frames_are_empty=True
        )
    else:
        actual = dataset.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    assert (actual == expected).all()

    volume = dataset.get_volume(segment_numbers=[1])
    points = volume.map_indices_to_reference(np.argwhere(volume.array[..., 0]))
    indices = np.rint(labels.grid.world_to_index(points)).astype(int)
    assert sorted(indices.tolist()) == np.argwhere(labels.array == 1).tolist()
