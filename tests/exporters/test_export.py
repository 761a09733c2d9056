import gzip
import json
import shutil
import sys

import nibabel
import numpy as np
import pytest

import chunkseg
from chunkseg.cli import EXPORTS, main
from chunkseg.exporters.registry import EXPORTER_SPECS
from chunkseg.io import read_image, write_image
from chunkseg.io.csv_tables import read_table, write_table

LABEL_ONLY_SKULL_RECIPE = """
modalities = ["t1"]
target = { anatomy = "skull", classes = { bone = [] }, prior = "bone" }
alignment = { finest_mm = 4 }
[[passes]]
spacing_mm = 3
candidates = { channel = "atlas.bone" }
features = [{ kind = "values", channels = ["t1", "atlas.bone"] }]
sampling = { per_subject = 300 }
classifier = { kind = "linear-svm", folds = 1 }
"""


@pytest.fixture
def results(tmp_path, skull_results):
    """A copy in which head-4 is ok and head-5 is marked `check`."""
    results_directory = shutil.copytree(skull_results, tmp_path / "out")
    first, second = read_table(results_directory / "results.csv")
    rows = [first | {"status": "ok", "reason": ""}, second | {"status": "check", "reason": "low coverage"}]
    write_table(results_directory / "results.csv", rows)
    return results_directory


def get_statuses(results):
    return [row["status"] for row in results]


def test_cli_lists_every_exporter():
    assert tuple(EXPORTER_SPECS) == EXPORTS


def test_flagged_subject_requires_include_flagged(results, tmp_path, capsys):
    output_directory = tmp_path / "export"
    command = ["export", str(results), "--to", "mesh", "-o", str(output_directory), "--scheduler=threads"]
    assert main([*command, "--include-flagged"]) == 0
    assert (
        get_statuses(read_table(output_directory / "mesh.csv")) == ["ok", "check"]
        and (output_directory / "head-5/skull.stl").exists()
    )
    assert main(command) == 0
    assert (
        get_statuses(read_table(output_directory / "mesh.csv")) == ["ok", "skipped"]
        and not (output_directory / "head-5").exists()
    )
    assert "--include-flagged" in capsys.readouterr().err


def test_cluster_and_threads_write_identical_files(results, run_export, tmp_path):
    cluster_path = chunkseg.export(results, "mesh", tmp_path / "cluster", workers=1).path / "head-4/skull.stl"
    thread_path = run_export(results, "mesh").path / "head-4/skull.stl"
    assert cluster_path.read_bytes() == thread_path.read_bytes()


def test_modified_file_is_kept_and_fails_only_its_subject(results, run_export):
    output_directory = run_export(results, "mesh").path
    (output_directory / "head-4/skull.stl").write_text("smoothed by hand")
    (output_directory / "head-5/notes.txt").write_text("mine")
    for _ in range(2):
        repeated = run_export(results, "mesh")
        assert (
            get_statuses(repeated) == ["failed", "check"] and "someone's work" in repeated.failed[0]["reason"]
        )
    assert (output_directory / "head-4/skull.stl").read_text() == "smoothed by hand"
    assert (output_directory / "head-5/notes.txt").read_text() == "mine"


def test_existing_bids_dataset_is_not_overwritten(results, run_export, tmp_path):
    (tmp_path / "export").mkdir()
    (existing_description := tmp_path / "export/dataset_description.json").write_text("{}")
    with pytest.raises(chunkseg.UsageError, match="someone's work"):
        run_export(results, "bids")
    assert list(existing_description.parent.iterdir()) == [existing_description]


def test_manifest_paths_outside_export_are_ignored(results, run_export, tmp_path):
    output_directory = run_export(results, "mesh").path
    external_file = shutil.copy(output_directory / "head-4/skull.stl", tmp_path / "kept.stl")
    manifest = json.loads((path := output_directory / ".chunkseg/mesh/head-4.json").read_text())
    manifest["files"] |= dict.fromkeys(
        ("../kept.stl", str(external_file)), manifest["files"]["head-4/skull.stl"]
    )
    path.write_text(json.dumps(manifest))
    assert not run_export(results, "mesh").failed and external_file.exists()


def test_missing_or_empty_labels_fail_only_their_subject(results, run_export):
    labels = read_image(path := results / "head-4/labels.nii.gz")
    write_image(path, labels.with_array(0 * labels.array))
    assert "no structure to export" in run_export(results, "mesh").failed[0]["reason"]
    path.unlink()
    assert get_statuses(run_export(results, "mesh")) == ["failed", "check"]


def test_scan_changed_after_segmentation_is_rejected(results, run_export, held_out_cohorts):
    other_scans = chunkseg.read_cohort(held_out_cohorts["skull"]).subjects[1].scans
    cohort = chunkseg.Cohort((chunkseg.Subject("head-4", other_scans),))
    changed_reason, unchanged_reason = (
        row["reason"] for row in run_export(results, "rtstruct", cohort=cohort)
    )
    assert "no longer those that were segmented" in changed_reason and "is not DICOM" in unchanged_reason


@pytest.mark.parametrize(
    ("export_format", "options", "message"),
    [
        ("pseudo-ct", {}, "requires a skull segmentation"),
        ("mu-map", {}, "requires a skull segmentation"),
        ("bem", {}, "requires a skull segmentation"),
        ("stl", {}, "Choose from pseudo-ct"),
        ("mesh", {"dicom": True}, "an option of pseudo-ct"),
        ("pseudo-ct", {"kvp": 100}, "Add --dicom"),
        ("pseudo-ct", {"dicom": True, "kvp": 0}, "from 20 to 200"),
        ("pseudo-ct", {"dicom": True, "station": "a\\b"}, "no backslash"),
    ],
)
def test_invalid_arguments_write_nothing(
    tumour_results, run_export, tmp_path, export_format, options, message
):
    with pytest.raises(chunkseg.UsageError, match=message):
        run_export(tumour_results, export_format, **options)
    assert not (tmp_path / "export").exists()


def test_missing_extra_error_gives_install_command(results, run_export, monkeypatch):
    monkeypatch.setitem(sys.modules, EXPORTER_SPECS["mesh"].required_package, None)
    with pytest.raises(chunkseg.UsageError, match=r'pip install "\.\[export\]"'):
        run_export(results, "mesh")


def test_skull_model_trained_from_label_images_can_be_exported(phantom_images, run_export, tmp_path):
    scans = {"t1": str(tmp_path / "t1.nii"), "label": str(tmp_path / "label.nii")}
    write_image(scans["t1"], phantom_images["t1"])
    write_image(scans["label"], phantom_images["skull"])
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(LABEL_ONLY_SKULL_RECIPE)
    cohort = chunkseg.Cohort((chunkseg.Subject("a", scans),))
    chunkseg.train(cohort, recipe, tmp_path / "model", scheduler="threads")
    chunkseg.segment(cohort, tmp_path / "model", tmp_path / "out", scheduler="threads")
    results = run_export(tmp_path / "out", "bem")
    assert not results.failed and (results.path / "a/bem/inner_skull.surf").is_file()


@pytest.mark.parametrize(
    ("regions", "expected_name"),
    [({"core": ["necrosis", "enhancing"]}, "core"), ({}, "necrosis_or_enhancing")],
)
def test_merged_classes_are_exported_as_one_structure(
    tumour_results, run_export, tmp_path, regions, expected_name
):
    results_directory = shutil.copytree(tumour_results, tmp_path / "out")
    manifest = json.loads((results_directory / "results.json").read_text())
    manifest["target"] |= {
        "classes": {"necrosis": [1], "oedema": [2], "enhancing": [3]},
        "regions": regions,
    }
    (results_directory / "results.json").write_text(json.dumps(manifest))
    rows = read_table(results_directory / "results.csv")
    write_table(
        results_directory / "results.csv", [row | {"necrosis_ml": None, "enhancing_ml": None} for row in rows]
    )
    assert [path.name for path in (run_export(results_directory, "mesh").path / "head-4").iterdir()] == [
        f"{expected_name}.stl"
    ]
    (table,) = run_export(results_directory, "bids").path.glob("sub-head4/anat/*.tsv")
    assert table.read_text() == "index\tname\n1\tnecrosis or enhancing\n2\toedema\n"


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def read_decompressed(path):
    return gzip.decompress(path.read_bytes()) if path.suffix.endswith("gz") else path.read_bytes()


def test_exports_contain_no_nifti_header_text_or_source_path(
    held_out_cohorts, skull_model, run_export, tmp_path
):
    """The name is in the paths and headers of the scan, of the reference, and of the edited label map."""

    def save_with_name(source, destination):
        image = nibabel.load(source)
        image = nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine)
        for field in ("descrip", "aux_file", "db_name", "intent_name"):
            image.header[field] = b"JaneDoe"
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"JaneDoe"))
        nibabel.save(image, destination)

    scan = tmp_path / "JaneDoe/JaneDoe_T1w.nii.gz"
    scan.parent.mkdir()
    save_with_name(chunkseg.read_cohort(held_out_cohorts["skull"]).subjects[0].scans["t1"], scan)
    cohort = chunkseg.Cohort((chunkseg.Subject("a", {"t1": str(scan)}),))
    chunkseg.segment(cohort, skull_model, tmp_path / "out", scheduler="threads")
    save_with_name(tmp_path / "out/a/labels.nii.gz", tmp_path / "out/a/labels.nii.gz")
    options_by_format = {"pseudo-ct": {"dicom": True}, "mu-map": {"reference": scan}}
    for export_format in EXPORTER_SPECS:
        results = run_export(tmp_path / "out", export_format, **options_by_format.get(export_format, {}))
        assert bool(results.failed) == (export_format in ("rtstruct", "dicom-seg")), results.failed
    for path in list_files(results.path):
        assert b"JaneDoe" not in bytes(path) + read_decompressed(path), path


def test_only_dicom_exports_contain_patient_identity(dicom_results, pseudo_ct_directory, run_export):
    for export_format in ("bem", "mesh", "bids", "rtstruct"):
        exported = run_export(dicom_results, export_format)
        assert not exported.failed
    for path in list_files(exported.path) + list_files(pseudo_ct_directory.parent):
        content = read_decompressed(path)
        assert (b"MRN4711" in content) == (path.suffix == ".dcm"), path
        assert b"Private Road" not in content and bytes(dicom_results.parent) not in content
