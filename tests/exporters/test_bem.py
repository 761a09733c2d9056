from functools import partial

import nibabel
import numpy as np
import pytest
from nibabel.freesurfer import read_geometry

import chunkseg
from chunkseg.exporters.bem.icosphere import create_icosphere
from chunkseg.geometry.grid import apply_matrix
from chunkseg.geometry.interpolation import interpolate_points
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image, write_image
from chunkseg.io.scan import RAS_TO_LPS

SURFACE_NAMES = ("inner_skull", "outer_skull", "outer_skin")


@pytest.fixture(scope="module")
def subject_directory(get_cached_directory, dicom_results):
    export = partial(chunkseg.export, dicom_results, "bem", include_flagged=True)
    return get_cached_directory("bem", export) / "a"


def read_lps_vertices(subject_directory, name):
    header = nibabel.load(subject_directory / "mri/T1.mgz").header
    to_lps = RAS_TO_LPS @ header.get_vox2ras() @ np.linalg.inv(header.get_vox2ras_tkr())
    return apply_matrix(to_lps, read_geometry(subject_directory / f"bem/{name}.surf")[0])


def write_freesurfer_t1(subjects_directory, image, shift_mm=0):
    affine = RAS_TO_LPS @ image.grid.affine
    affine[:3, 3] += shift_mm
    (subjects_directory / "a/mri").mkdir(parents=True)
    nibabel.save(nibabel.MGHImage(image.array, affine), subjects_directory / "a/mri/T1.mgz")
    return (subjects_directory / "a/mri/T1.mgz").read_bytes()


def test_icosphere_is_closed_and_wound_outwards():
    points, triangles = create_icosphere(4)
    volumes = np.linalg.det(points[triangles]) / 6
    assert len(points) == 2562 and volumes.min() > 0 and volumes.sum() == pytest.approx(4.18, abs=0.01)


def test_surfaces_of_off_centre_head_are_nested_and_follow_anatomy(subject_directory, phantom_images):
    inner, outer, skin = (read_lps_vertices(subject_directory, name) for name in SURFACE_NAMES)
    normals = (skin - inner) / np.linalg.norm(skin - inner, axis=1, keepdims=True)
    for gap in (outer - inner, skin - outer):
        assert (gap * normals).sum(axis=1).min() > 2.9
    is_vault = normals[:, 2] > 0.2

    def compute_fraction_above(name, points, threshold):
        return (interpolate_points(phantom_images[name], points[is_vault]) > threshold).mean()

    assert compute_fraction_above("brain", inner - 3 * normals, 0.5) > 0.95
    assert compute_fraction_above("brain", inner + 3 * normals, 0.5) < 0.05
    assert compute_fraction_above("ct", (inner + outer) / 2, 300) > 0.9
    assert compute_fraction_above("ct", outer + 3 * normals, 300) < 0.05
    assert compute_fraction_above("ct", skin - 4 * normals, -500) > 0.95
    assert compute_fraction_above("ct", skin + 4 * normals, -500) < 0.05


def test_conformed_t1_is_aligned_with_source(subject_directory, phantom_images):
    t1 = phantom_images["t1"]
    intensities = resample_to_array(read_image(subject_directory / "mri/T1.mgz"), t1.grid)
    assert np.corrcoef(intensities.ravel(), t1.array.ravel())[0, 1] > 0.9


def test_existing_t1_is_kept_and_defines_surface_coordinates(
    subject_directory, dicom_results, phantom_images, run_export, tmp_path
):
    t1 = phantom_images["t1"]
    original_content = write_freesurfer_t1(
        tmp_path / "export", t1.crop((slice(9, t1.grid.shape[0]), *t1.grid.full_box[1:]))
    )
    freesurfer_subject = run_export(dicom_results, "bem").path / "a"
    assert (freesurfer_subject / "mri/T1.mgz").read_bytes() == original_content
    assert read_lps_vertices(freesurfer_subject, "outer_skull") == pytest.approx(
        read_lps_vertices(subject_directory, "outer_skull"), abs=0.01
    )


def assert_volume_geometry_matches_t1(subject_directory):
    """Map each surface to scanner RAS with its footer alone, as FreeView does."""
    t1 = nibabel.load(subject_directory / "mri/T1.mgz")
    for name in SURFACE_NAMES:
        vertices, _, volume_info = read_geometry(subject_directory / f"bem/{name}.surf", read_metadata=True)
        assert volume_info["valid"].startswith("1") and volume_info["filename"] == "../mri/T1.mgz"
        assert tuple(volume_info["volume"]) == t1.shape
        directions = np.column_stack([volume_info[key] for key in ("xras", "yras", "zras")])
        assert directions * volume_info["voxelsize"] == pytest.approx(t1.affine[:3, :3], abs=1e-5)
        conformed_directions = np.array([[-1, 0, 0], [0, 0, 1], [0, -1, 0]])
        scanner_ras = vertices @ conformed_directions @ directions.T + volume_info["cras"]
        assert scanner_ras * (-1, -1, 1) == pytest.approx(
            read_lps_vertices(subject_directory, name), abs=0.01
        )


def test_surfaces_record_geometry_of_conformed_t1(subject_directory):
    assert_volume_geometry_matches_t1(subject_directory)


def test_surfaces_record_geometry_of_existing_oblique_t1(dicom_results, run_export, tmp_path):
    t1 = read_image(dicom_results.parent / "series")
    write_freesurfer_t1(tmp_path / "export", t1.with_array(t1.array.astype(np.float32)))
    assert_volume_geometry_matches_t1(run_export(dicom_results, "bem").path / "a")


def test_misaligned_existing_t1_is_rejected(dicom_results, phantom_images, run_export, tmp_path):
    write_freesurfer_t1(tmp_path / "export", phantom_images["t1"], shift_mm=8)
    assert "Segment that file instead" in run_export(dicom_results, "bem").failed[0]["reason"]


def test_scan_without_cerebellum_is_rejected(phantom_images, segment_with_true_skull, run_export, tmp_path):
    t1, lowest_index = phantom_images["t1"], np.flatnonzero(phantom_images["brain"].array.any(axis=(1, 2)))[0]
    write_image(
        tmp_path / "t1.nii", t1.crop((slice(lowest_index + 15, t1.grid.shape[0]), *t1.grid.full_box[1:]))
    )
    results = run_export(segment_with_true_skull(tmp_path / "t1.nii", tmp_path / "out"), "bem")
    assert "outside the field of view" in results.failed[0]["reason"]
    assert not (results.path / "a").exists()


@pytest.mark.servers
def test_mne_builds_and_solves_bem_model(subject_directory):
    mne = pytest.importorskip("mne")
    for grade in (4, 2):  # grade 4 takes a minute to solve
        model = mne.make_bem_model("a", ico=grade, subjects_dir=subject_directory.parent)
    solution = mne.make_bem_solution(model)["solution"]
    assert solution.shape == (3 * 162, 3 * 162) and np.isfinite(solution).all()
