import subprocess
import warnings

import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from scipy import ndimage

from chunkseg import Subject
from chunkseg.exporters.dicom.contours import trace_keyhole_contours
from chunkseg.exporters.dicom.ct import create_axial_grid, write_series
from chunkseg.exporters.subject import ExportSubject
from chunkseg.geometry import Grid
from chunkseg.geometry.interpolation import interpolate_points
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image
from chunkseg.io.dicom import read_source_datasets
from tests.io import dicom_files

PATH_BY_FORMAT = {"rtstruct": "a/rtstruct.dcm", "dicom-seg": "a/seg.dcm"}


def fill_polygons(polygons, shape):
    """Fill each polygon separately, as the simplest readers do."""
    pixels = np.argwhere(np.ones(shape)) + 1e-4  # avoids the keyhole channels, which cross pixel centres
    mask = np.zeros(shape, bool)
    for polygon in polygons:
        mask |= Polygon(polygon).contains_points(pixels).reshape(shape)
    return mask


def read_skull_labels(results):
    return read_image(results / "a/labels.nii.gz")


def read_structure(path, grid):
    mask = np.zeros(grid.shape, bool)
    for contour in pydicom.dcmread(path).ROIContourSequence[0].ContourSequence:
        assert max(len(str(coordinate)) for coordinate in contour.ContourData) <= 16
        indices = grid.world_to_index(np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)))
        assert len(indices) >= 3 and np.ptp(indices[:, 0]) < 0.01
        mask[round(indices[0, 0])] |= fill_polygons([indices[:, 1:]], grid.shape[1:])
    return mask


def read_segmentation(path, grid):
    dataset, mask = pydicom.dcmread(path), np.zeros(grid.shape, bool)
    for groups, pixels in zip(dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array, strict=True):
        mask[round(grid.world_to_index(groups.PlanePositionSequence[0].ImagePositionPatient)[0])] = pixels
    return mask


@pytest.mark.parametrize("foreground_fraction", [0.2, 0.5, 0.7, 0.9, 1])
def test_keyhole_contours_preserve_holes_and_components(foreground_fraction):
    noise = np.random.default_rng(0).random((30, 40))
    for mask in (
        noise < foreground_fraction,
        np.kron(noise[:9, :9] < foreground_fraction, np.ones((3, 3), bool)),
    ):
        contours = trace_keyhole_contours(mask)
        assert len(contours) == ndimage.label(mask)[1] and (fill_polygons(contours, mask.shape) == mask).all()


@pytest.mark.parametrize(
    ("export_format", "read_mask"), [("rtstruct", read_structure), ("dicom-seg", read_segmentation)]
)
def test_round_trip_preserves_hollow_skull_and_patient(dicom_results, run_export, export_format, read_mask):
    path = run_export(dicom_results, export_format).path / PATH_BY_FORMAT[export_format]
    skull = read_skull_labels(dicom_results)
    assert (read_mask(path, skull.grid) == skull.array).all()
    dataset, source = pydicom.dcmread(path), read_source_datasets(dicom_results.parent / "series")[0]
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert dataset[keyword].value == source[keyword].value
    assert dataset.SeriesInstanceUID != source.SeriesInstanceUID and "research" in dataset.SeriesDescription
    assert source.SeriesInstanceUID.encode() in path.read_bytes()


def test_contours_lie_on_referenced_slices_with_uneven_spacing(
    create_oblique_series, segment_with_true_skull, run_export, tmp_path
):
    slices = create_oblique_series([*range(-108, 0, 6), *range(0, 110, 4)])
    dicom_files.save_series(tmp_path / "series", slices)
    results = run_export(segment_with_true_skull(tmp_path / "series", tmp_path / "out"), "rtstruct")
    slice_by_uid = {dataset.SOPInstanceUID: dataset for dataset in slices}
    for contour in (
        pydicom.dcmread(results.path / PATH_BY_FORMAT["rtstruct"]).ROIContourSequence[0].ContourSequence
    ):
        image = slice_by_uid[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        offsets = np.reshape(contour.ContourData, (-1, 3)) - np.array(image.ImagePositionPatient)
        assert np.abs(offsets @ np.cross(*np.reshape(image.ImageOrientationPatient, (2, 3)))).max() < 0.01


def test_multi_frame_source_is_referenced_by_frame_number(
    create_oblique_series, segment_with_true_skull, run_export, tmp_path
):
    (dataset,) = dicom_files.convert_to_multi_frame(create_oblique_series()[::-1])
    dataset.SOPClassUID = pydicom.uid.EnhancedMRImageStorage
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness = 4
    dicom_files.save_series(tmp_path / "series", [dataset])
    skull = read_skull_labels(
        results_directory := segment_with_true_skull(tmp_path / "series", tmp_path / "out")
    )
    path = run_export(results_directory, "dicom-seg").path / PATH_BY_FORMAT["dicom-seg"]
    segmentation, frames = pydicom.dcmread(path), np.zeros(skull.grid.shape, bool)
    for groups, pixels in zip(
        segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array, strict=True
    ):
        (reference,) = groups.DerivationImageSequence[0].SourceImageSequence
        assert reference.ReferencedSOPInstanceUID == dataset.SOPInstanceUID
        frames[reference.ReferencedFrameNumber - 1] = pixels
    assert (frames[::-1] == skull.array).all()
    path = run_export(results_directory, "rtstruct").path / PATH_BY_FORMAT["rtstruct"]
    assert (read_structure(path, skull.grid) == skull.array).all()
    for contour in pydicom.dcmread(path).ROIContourSequence[0].ContourSequence:
        z = round(skull.grid.world_to_index(contour.ContourData[:3])[0])
        assert contour.ContourImageSequence[0].ReferencedFrameNumber == dataset.NumberOfFrames - z


def test_malformed_identifiers_are_copied_without_warnings(
    create_oblique_series, segment_with_true_skull, run_export, tmp_path
):
    slices = create_oblique_series()
    malformed_identifiers = {"PatientName": "Jane Doe", "PatientBirthDate": "1.2.1970", "PatientSex": "w"}
    with warnings.catch_warnings(action="ignore"):
        for dataset in slices:
            dataset.update(malformed_identifiers)
        dicom_files.save_series(tmp_path / "series", slices)
    results_directory = segment_with_true_skull(tmp_path / "series", tmp_path / "out")
    for export_format, name in PATH_BY_FORMAT.items():
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            content = (run_export(results_directory, export_format).path / name).read_bytes()
        assert [str(warning.message) for warning in caught_warnings if warning.category is UserWarning] == []
        assert all(value.encode() in content for value in malformed_identifiers.values())


def test_write_series_starts_new_study_for_non_dicom_source(phantom_images, tmp_path):
    export = ExportSubject(Subject("a", {"t1": "t1.nii"}), "t1", None, tmp_path, tmp_path)
    write_series(tmp_path, export, phantom_images["ct"])
    assert read_image(tmp_path).grid.matches(phantom_images["ct"].grid)
    slices = read_source_datasets(tmp_path)
    ((patient, study, frame),) = {
        (header.PatientID, header.StudyInstanceUID, header.FrameOfReferenceUID) for header in slices
    }
    assert patient == "a" and study.is_valid and frame.is_valid


def test_create_axial_grid_makes_pixels_square():
    grid = create_axial_grid(Grid.from_spacing((5, 6, 7), (4, 1, 2)))
    assert grid.matches(Grid.from_spacing((5, 6, 13), (4, 1, 1)))


def assert_images_aligned(actual, ct):
    assert np.abs(actual.array - resample_to_array(ct, actual.grid, fill_value=-1000)).mean() < 0.5
    tissue_points = ct.grid.index_to_world(np.argwhere(ct.array > 0))
    assert (interpolate_points(actual, tissue_points) > -900).mean() > 0.999


def test_pseudo_ct_is_new_axial_series_in_source_study(pseudo_ct_directory):
    assert_images_aligned(
        read_image(pseudo_ct_directory / "pseudo-ct"), read_image(pseudo_ct_directory / "pseudo-ct.nii.gz")
    )
    slices = read_source_datasets(pseudo_ct_directory / "pseudo-ct")
    assert len({dataset.SOPInstanceUID for dataset in slices}) == len(slices)
    expected = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [3, 3],
        "PatientName": "Müller^Zoë",
        "StudyInstanceUID": "1.2.3",
        "FrameOfReferenceUID": "1.2.3.4",
        "KVP": 100,
        "StationName": "MR SIM",
    }
    assert {keyword: slices[5][keyword].value for keyword in expected} == expected


@pytest.mark.servers
def test_dcm2niix_reads_pseudo_ct_with_same_geometry(pseudo_ct_directory, find_program, tmp_path):
    subprocess.run(
        [find_program("dcm2niix"), "-f", "ct", "-o", tmp_path, pseudo_ct_directory / "pseudo-ct"], check=True
    )
    assert_images_aligned(
        read_image(tmp_path / "ct.nii"), read_image(pseudo_ct_directory / "pseudo-ct.nii.gz")
    )


@pytest.mark.servers
@pytest.mark.parametrize(
    ("export_format", "name"),
    [("", "CTImage"), ("rtstruct", "RTStructureSet"), ("dicom-seg", "Segmentation")],
)
def test_dciodvfy_reports_no_error(
    dicom_results, pseudo_ct_directory, run_export, find_program, export_format, name
):
    path = (
        run_export(dicom_results, export_format).path / PATH_BY_FORMAT[export_format]
        if export_format
        else pseudo_ct_directory / "pseudo-ct/0010.dcm"
    )
    process = subprocess.run([find_program("dciodvfy"), path], capture_output=True, text=True)
    lines = process.stderr.splitlines()
    assert name in lines and [line for line in lines if "Error" in line] == []


@pytest.mark.servers
def test_rt_utils_reads_skull_mask(dicom_results, run_export):
    builder = pytest.importorskip("rt_utils").RTStructBuilder
    path = run_export(dicom_results, "rtstruct").path / PATH_BY_FORMAT["rtstruct"]
    skull = read_skull_labels(dicom_results).array > 0
    structures = builder.create_from(str(dicom_results.parent / "series"), str(path))
    actual = np.moveaxis(structures.get_roi_mask_by_name("skull"), 2, 0)
    assert 2 * (actual & skull).sum() / (actual.sum() + skull.sum()) > 0.98
