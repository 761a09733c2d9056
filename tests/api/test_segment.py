import json
import re
import shutil

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

import chunkseg
from chunkseg.execution.chunking import ChunkPlan
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image, write_image
from chunkseg.io.csv_tables import read_table
from chunkseg.metrics import compute_metrics
from tests.io import dicom_files

THREADS = {"scheduler": "threads"}


def assert_same_images(out, expected, subjects=("head-4", "head-5")):
    for subject in subjects:
        for name in ("labels.nii.gz", "probability.nii.gz"):
            reference = read_image(expected / subject / name).array
            assert reference.any()
            assert np.array_equal(read_image(out / subject / name).array, reference)


@pytest.mark.parametrize(("name", "chunk", "workers"), [("skull", 27, 3), ("tumour", 15, 1)])
def test_labels_are_independent_of_chunk_size_and_thread_count(
    request, write_cohort_table, phantom_scan_paths, tmp_path, monkeypatch, name, chunk, workers
):
    model, expected = (request.getfixturevalue(f"{name}_{part}") for part in ("model", "results"))
    plans, from_grid = [], ChunkPlan.from_grid
    monkeypatch.setattr(ChunkPlan, "from_grid", lambda *a, **k: plans.append(from_grid(*a, **k)) or plans[-1])
    options = {"workspace": tmp_path / "workspace", "chunk": chunk, "workers": workers}
    chunkseg.segment(
        write_cohort_table({"head-4": phantom_scan_paths}), model, tmp_path / "out", **THREADS, **options
    )
    assert_same_images(tmp_path / "out", expected, ["head-4"])
    assert any(min(plan.chunk_counts) > 1 and plan.halo_voxels for plan in plans)
    # With this edge, equal chunks would leave a last chunk that is thinner than the halo.
    assert any(0 < length % chunk < plan.halo_voxels for plan in plans for length in plan.shape)


def test_cluster_and_threads_give_identical_results(
    held_out_cohorts, skull_model, skull_results, tmp_path, capsys
):
    out = tmp_path / "out"
    chunkseg.segment(
        held_out_cohorts["skull"], skull_model, out, workspace=tmp_path / "ws", workers=2, chunk=32
    )
    assert "http://127.0.0.1:" in capsys.readouterr().err
    assert_same_images(out, skull_results)
    assert (out / "results.csv").read_bytes() == (skull_results / "results.csv").read_bytes()


def write_dicom_series(image, directory, syntax=uid.JPEGLSLossless, **tags):
    """Axial slices of an image on standard axes."""
    datasets = dicom_files.create_series(range(len(image.array)), modality="MR", RescaleIntercept=0, **tags)
    for z, dataset in enumerate(datasets):
        dataset.set_pixel_data(image.array[z].astype(np.uint16), "MONOCHROME2", 16)
        dataset.ImagePositionPatient = [f"{mm:.4f}" for mm in image.grid.index_to_world(np.array([z, 0, 0]))]
        dataset.PixelSpacing = image.grid.spacing[1:].tolist()
    dicom_files.save_series(directory, datasets, syntax)
    return directory


def write_minc(image, path):
    """An image on standard axes. ITK would store its LPS coordinates as MINC's RAS, and so turn the head."""
    grid = image.grid
    with h5py.File(path, "w") as file:
        for axis, (name, sign) in enumerate({"zspace": 1, "yspace": -1, "xspace": -1}.items()):
            attributes = {"step": sign * grid.spacing[axis], "start": sign * grid.origin[2 - axis]}
            dimension = file.create_dataset(f"minc-2.0/dimensions/{name}", data=0)
            dimension.attrs.update(attributes, length=grid.shape[axis], spacing=np.bytes_("regular__"))
        group = file.create_group("minc-2.0/image/0")
        group.update({"image": image.array.astype(np.float32), "image-min": 0.0, "image-max": 1.0})
        group["image"].attrs["dimorder"] = np.bytes_("zspace,yspace,xspace")


def write_all_formats(t1, directory):
    original = nibabel.load(t1)
    permuted = original.as_reoriented([[2, -1], [0, 1], [1, -1]])
    mirrored = original.as_reoriented([[0, -1], [1, 1], [2, 1]])
    with_nan = mirrored.get_fdata(dtype=np.float32) / 1000
    with_nan[-2:] = np.nan
    big_endian = nibabel.Nifti1Header(endianness=">")
    in_metres = nibabel.Nifti2Image(
        original.dataobj[...][..., None], np.diag([1e-3] * 3 + [1]) @ original.affine
    )
    in_metres.header.set_xyzt_units("meter")
    images = {
        "nan.nii": nibabel.Nifti1Image(with_nan, mirrored.affine, big_endian, dtype="f8"),
        "scaled.nii.gz": nibabel.Nifti1Image(permuted.get_fdata(), permuted.affine, dtype="u1"),
        "metres.nii": in_metres,
        "a.mgz": nibabel.MGHImage(permuted.get_fdata(dtype=np.float32), permuted.affine),
    }
    for name, image in images.items():
        image.to_filename(directory / name)
    itk_orientations = {"a.nrrd": "PIR", "a.mha": "SAL"}
    for name, axes in itk_orientations.items():
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(t1), axes), directory / name)
    write_minc(read_image(t1), directory / "a.mnc")
    write_dicom_series(read_image(t1), directory / "dicom")
    store = chunkseg.ingest(chunkseg.Cohort((chunkseg.Subject("a", {"t1": str(directory / "a.nrrd")}),)))
    return {name: directory / name for name in [*images, *itk_orientations, "a.mnc", "dicom"]} | {
        "zarr": store.rows[0]["t1"]
    }


def test_every_file_format_gives_same_mask_on_its_own_grid(
    write_cohort_table, phantom_scan_paths, skull_model, tmp_path
):
    # A skull is too symmetric to show a swap, so this head ends 40 mm to the left of its middle.
    original = read_image(phantom_scan_paths["t1"])
    cropped = original.crop((*original.grid.full_box[:2], slice(0, 34)))
    write_image(reference_path := tmp_path / "reference.nii", cropped)
    paths = {"reference": reference_path} | write_all_formats(reference_path, tmp_path)
    cohort = write_cohort_table({name: {"t1": path} for name, path in paths.items()})
    results = chunkseg.segment(cohort, skull_model, tmp_path / "out", **THREADS)
    assert not results.failed
    masks = {row["subject"]: read_image(tmp_path / "out" / row["labels"]) for row in results}
    expected = masks["reference"].array > 0
    assert compute_metrics(expected, expected[..., ::-1], [4, 4, 4])["dice"] < 0.7
    for name, mask in masks.items():
        assert mask.grid.matches(read_image(paths[name]).grid), name
        actual = resample_to_array(mask, cropped.grid, order=0) > 0
        assert compute_metrics(actual, expected, [4, 4, 4])["dice"] >= 0.98, name


def test_tumour_keeps_laterality_when_sequences_differ_in_orientation(
    phantom_scan_paths, tumour_model, tumour_results, tmp_path
):
    orders = {
        "t1": [[0, -1], [1, 1], [2, 1]],
        "t1c": [[1, -1], [0, -1], [2, 1]],
        "t2": [[2, 1], [1, -1], [0, 1]],
    }
    for name, order in orders.items():
        nibabel.load(phantom_scan_paths[name]).as_reoriented(order).to_filename(tmp_path / f"{name}.nii")
    chunkseg.segment({name: tmp_path / f"{name}.nii" for name in orders}, tumour_model, tmp_path / "out")
    actual, t1 = nibabel.load(tmp_path / "out/t1/labels.nii.gz"), nibabel.load(tmp_path / "t1.nii")
    assert np.allclose(actual.affine, t1.affine)
    expected = nibabel.load(tumour_results / "head-4/labels.nii.gz").as_reoriented(orders["t1"])
    assert compute_metrics(actual.get_fdata() > 0, expected.get_fdata() > 0, [4, 4, 4])["dice"] >= 0.98


def test_invalid_scan_fails_only_its_subject(
    write_cohort_table, phantom_scan_paths, skull_model, skull_results, tmp_path
):
    (tmp_path / "truncated.nii.gz").write_bytes(phantom_scan_paths["t1"].read_bytes()[:50_000])
    (tmp_path / "notes.txt").write_text("no scan")
    t1 = read_image(phantom_scan_paths["t1"])
    write_image(tmp_path / "blank.nii", t1.with_array(0 * t1.array))
    causes = {
        "gone.nii": "does not exist",
        "truncated.nii.gz": "cut short|truncated",
        "notes.txt": "Give the path of a scan",
    }
    causes |= {"": "no t1 scan", "blank.nii": "blank|no signal"}
    subjects = {f"bad {n}": {"t1": path} for n, path in enumerate(causes)} | {
        "head-4": {"t1": phantom_scan_paths["t1"]}
    }
    chunkseg.segment(write_cohort_table(subjects), skull_model, tmp_path / "out", **THREADS)
    *bad, good = read_table(tmp_path / "out/results.csv")
    for row, cause in zip(bad, causes.values(), strict=True):
        assert (row["status"], row["labels"]) == ("failed", "") and re.search(cause, row["reason"])
    assert good["status"] == "ok"
    assert_same_images(tmp_path / "out", skull_results, ["head-4"])


def test_subject_names_are_escaped_in_paths_tables_and_pages(
    write_cohort_table, phantom_scan_paths, skull_model, tmp_path
):
    names = ["007", "../x", "</script><b>", "=1+1", "[bold]a[/red]", "results.csv", "{{ 7*7 }}", "Åsa, 李"]
    cohort = write_cohort_table(
        {name: {"t1": phantom_scan_paths["t1"], "ct": phantom_scan_paths["ct"]} for name in names}
    )
    out = tmp_path / "deep" / "out"
    results = chunkseg.segment(cohort, skull_model, out, **THREADS)
    scores = chunkseg.evaluate(out, cohort, **THREADS)
    assert list(out.parent.iterdir()) == [out]
    assert {(out / row["labels"]).resolve().parent.parent for row in results} == {out.resolve()}
    assert len({row["labels"] for row in results}) == len(names) and not scores.failed
    for name in ("results.csv", "scores.csv"):
        assert [row["subject"] for row in read_table(out / name)] == names
        assert "'=1+1" in (out / name).read_text("utf-8")
    for page in ((out / "report.html").read_text("utf-8"), (out / "scores.html").read_text("utf-8")):
        listing = json.loads(re.search(r'type="application/json">(.*?)</script>', page, re.DOTALL)[1])
        column = [entry["name"] for entry in listing["columns"]].index("subject")
        assert {row["cells"][column] for row in listing["rows"]} == set(names)
    assert "&lt;/script&gt;&lt;b&gt;" in results._repr_html_()


def test_changed_scan_is_not_served_from_cache(held_out_cohorts, skull_model, skull_results, tmp_path):
    for subject in ("head-4", "head-5"):
        shutil.copy(held_out_cohorts["skull"].parent / subject / "t1.nii.gz", tmp_path / "t1.nii.gz")
        chunkseg.segment({"t1": tmp_path / "t1.nii.gz"}, skull_model, tmp_path / "out", subject="t1")
        actual = read_image(tmp_path / "out/t1/labels.nii.gz").array
        assert np.array_equal(actual, read_image(skull_results / subject / "labels.nii.gz").array)
