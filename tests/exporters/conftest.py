import shutil
from functools import partial

import numpy as np
import pytest

import chunkseg
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image, write_image
from chunkseg.phantoms import create_phantom
from tests.io import dicom_files

OFFSET_MM = np.array([31.0, -47.0, 58.0])


@pytest.fixture
def run_export(tmp_path):
    """Export to a new directory, including the subjects that the coarse models mark `check`."""

    def export_results(results, export_format, **options):
        options = {"include_flagged": True, "scheduler": "threads"} | options
        return chunkseg.export(results, export_format, tmp_path / "export", **options)

    return export_results


@pytest.fixture(scope="session")
def phantom_images():
    """A phantom far from the scanner's origin, with its CT resampled to the T1's grid."""
    phantom = create_phantom(11, 3.0, tumour=False)
    t1 = phantom.scans["t1"]
    grid = t1.grid.derive_grid(t1.grid.shape, t1.grid.world_to_index(t1.grid.origin + OFFSET_MM))
    ct = resample_to_array(phantom.scans["ct"], t1.grid, phantom.t1_to_ct, fill_value=-1000)
    arrays = {"t1": t1.array, "ct": ct, "skull": phantom.skull.array, "brain": phantom.brain.array}
    return {name: Image(array, grid) for name, array in arrays.items()}


@pytest.fixture(scope="session")
def create_oblique_series(phantom_images):
    """Create the phantom's T1 as a tilted DICOM series with non-square pixels."""

    def create_series(depths_mm=range(-108, 110, 4), column_count=76, width_mm=2.5):
        t1, (cos, sin) = phantom_images["t1"], (np.cos(0.2), np.sin(0.2))
        down, normal = np.array([0, cos, sin]), np.array([0, -sin, cos])
        tags = {
            "ImageOrientationPatient": [f"{value:.7f}" for value in (1, 0, 0, *down)],
            "PixelSpacing": [3, width_mm],
            "RescaleIntercept": 0,
            "FrameOfReferenceUID": "1.2.3.4",
            "SpecificCharacterSet": "ISO_IR 100",
            "PatientName": "Müller^Zoë",
            "StudyTime": "120000",
            "StudyID": "7",
            "InstitutionAddress": "1 Private Road",
        }
        datasets = dicom_files.create_series(depths_mm, shape=(84, column_count), modality="MR", **tags)
        for dataset, depth in zip(datasets, depths_mm, strict=True):
            position = t1.grid.centre + depth * normal - 125 * down - (width_mm * column_count / 2, 0, 0)
            affine = np.vstack(
                [np.column_stack([normal, 3 * down, (width_mm, 0, 0), position]), (0, 0, 0, 1)]
            )
            pixels = resample_to_array(t1, Grid((1, 84, column_count), affine))[0]
            dataset.set_pixel_data(np.rint(pixels).astype(np.uint16), "MONOCHROME2", 16)
            dataset.ImagePositionPatient = [f"{value:.4f}" for value in position]
        return datasets

    return create_series


@pytest.fixture(scope="session")
def segment_with_true_skull(phantom_images, skull_model):
    """Segment a scan of the phantom, then replace its labels by the ground truth, as a manual correction."""

    def segment_scan(scan, results_directory):
        cohort = chunkseg.Cohort((chunkseg.Subject("a", {"t1": str(scan)}),))
        assert not chunkseg.segment(cohort, skull_model, results_directory, scheduler="threads").failed
        grid = read_image(results_directory / "a/labels.nii.gz").grid
        true_skull = Image(resample_to_array(phantom_images["skull"], grid) > 0.5, grid)
        write_image(results_directory / "a/labels.nii.gz", true_skull)
        return results_directory

    return segment_scan


@pytest.fixture(scope="session")
def dicom_results(get_cached_directory, create_oblique_series, segment_with_true_skull):
    """The results for the subject `a`, whose DICOM series is in the sibling directory `series`."""

    def write_results(directory):
        # rt-utils 1.2.7 transposes rows and columns unless slices and pixels are square.
        dicom_files.save_series(directory / "series", create_oblique_series(column_count=84, width_mm=3))
        segment_with_true_skull(directory / "series", directory / "out")

    return get_cached_directory("dicom-results", write_results) / "out"


@pytest.fixture(scope="session")
def pseudo_ct_directory(get_cached_directory, dicom_results):
    """The directory of the pseudo-CT that is exported from `dicom_results`."""
    options = {"dicom": True, "kvp": 100, "station": "MR SIM", "include_flagged": True}
    export = partial(chunkseg.export, dicom_results, "pseudo-ct", **options)
    return get_cached_directory("pseudo-ct", export) / "a"


@pytest.fixture
def find_program():
    """Return the path of an external program, or skip the test if it is not installed."""
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")
