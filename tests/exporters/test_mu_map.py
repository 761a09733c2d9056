import numpy as np
import pytest

from chunkseg.exporters.mu_map import average_onto_grid, compute_attenuation_per_cm
from chunkseg.geometry import Grid, Image
from chunkseg.geometry.resample import downsample_image, resample_to_image
from chunkseg.io import read_image, write_image


def test_attenuation_matches_published_values():
    actual = compute_attenuation_per_cm(np.array([-1024, -1000, 0, 47, 300, 1000], np.int16))
    assert actual == pytest.approx([0, 0, 0.0960, 0.1005, 0.1134, 0.1491], abs=5e-5)


@pytest.mark.parametrize("sheet_index", range(18, 22))
def test_average_onto_grid_preserves_thin_sheet_at_any_offset(sheet_index):
    sheet = Image(np.zeros((40, 8, 8), np.float32), Grid.from_spacing((40, 8, 8)))
    sheet.array[sheet_index] = 1
    permuted_grid = Grid((2, 2, 10), sheet.grid.downsample_grid(4).affine[:, [2, 1, 0, 3]])
    assert average_onto_grid(sheet, permuted_grid).array.sum() * 4**3 == pytest.approx(
        sheet.array.sum(), rel=0.3
    )


def test_mu_map_uses_grid_of_subject_reference(dicom_results, pseudo_ct_directory, run_export, tmp_path):
    ct = read_image(pseudo_ct_directory / "pseudo-ct.nii.gz")
    grid = Grid.from_spacing((70, 80, 80), 4, ct.grid.centre - 150)
    write_image(tmp_path / "a-pet.nii", Image(np.zeros(grid.shape, np.uint8), grid))
    results = run_export(dicom_results, "mu-map", reference=tmp_path / "{subject}-pet.nii")
    mu_map = read_image(results.path / "a/mu-map.nii.gz")
    expected = resample_to_image(ct.with_array(compute_attenuation_per_cm(ct.array)), grid).array
    assert mu_map.grid.matches(grid) and np.abs(mu_map.array - expected).mean() < 0.02 * expected.mean()


def write_pet(path, phantom_images, offset_mm=(0, 0, 0)):
    """Write an image with a bright brain, a faint scalp and noise, displaced by `offset_mm`."""
    t1, brain = phantom_images["t1"], phantom_images["brain"]
    activity = 5.0 * brain.array + (phantom_images["ct"].array > -500)
    activity += np.random.default_rng(0).exponential(0.1, activity.shape)
    pet = downsample_image(t1.with_array(activity.astype(np.float32)), 6.0)
    grid = Grid.from_spacing(pet.grid.shape, pet.grid.spacing, pet.grid.origin + offset_mm)
    write_image(path, Image(pet.array, grid))
    return path


def test_reference_with_small_motion_is_accepted(dicom_results, phantom_images, run_export, tmp_path):
    reference = write_pet(tmp_path / "pet.nii", phantom_images, (5, -5, 5))
    assert not run_export(dicom_results, "mu-map", reference=reference).failed


@pytest.mark.parametrize(
    ("offset_mm", "message"),
    [
        ((70, 0, 0), "different coordinates"),
        ((0, 0, 80), "different coordinates"),
        ((900, 0, 0), "outside the grid"),
    ],
)
def test_reference_in_other_coordinates_is_rejected(
    dicom_results, phantom_images, run_export, tmp_path, offset_mm, message
):
    reference = write_pet(tmp_path / "pet.nii", phantom_images, offset_mm)
    assert message in run_export(dicom_results, "mu-map", reference=reference).failed[0]["reason"]


def test_t1_that_omits_brain_inside_reference_is_rejected(
    phantom_images, segment_with_true_skull, run_export, tmp_path
):
    t1 = phantom_images["t1"]
    lowest_index = np.flatnonzero(phantom_images["brain"].array.any(axis=(1, 2)))[0]
    write_image(
        tmp_path / "t1.nii", t1.crop((slice(lowest_index + 15, t1.grid.shape[0]), *t1.grid.full_box[1:]))
    )
    results = segment_with_true_skull(tmp_path / "t1.nii", tmp_path / "out")
    whole_head = write_pet(tmp_path / "pet.nii", phantom_images)
    assert "attenuate like air" in run_export(results, "mu-map", reference=whole_head).failed[0]["reason"]
    assert not run_export(results, "mu-map", reference=tmp_path / "t1.nii").failed


@pytest.mark.parametrize("content", [None, b"not an image"])
def test_unreadable_reference_is_reported_without_its_path(dicom_results, run_export, tmp_path, content):
    reference = tmp_path / "Jane Doe" / "jane-pet.nii"
    if content:
        reference.parent.mkdir()
        reference.write_bytes(content)
    results = run_export(dicom_results, "mu-map", reference=reference)
    assert "reference" in results.failed[0]["reason"]
    assert "jane" not in (results.path / "mu-map.csv").read_text().lower()
