import csv
import json
import shutil

import nibabel
import numpy as np
import pytest

import chunkseg
from tests.kept.build_archive import RESULTS_NAMES
from tests.kept.comparison import list_files, read_volume_difference, snapshot_files


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def select_columns(rows, columns):
    return [{column: row[column] for column in columns} for row in rows]


def get_statuses(results):
    return {row["subject"]: row["status"] for row in results}


def test_status_lists_done_and_failed_subjects(archive_root):
    status = chunkseg.status(archive_root / "results/skull")
    assert sorted(status.done) == ["cropped", "head-0", "unseen"]
    assert list(status.failed) == ["no-t1"]
    assert "no t1 scan" in status.failed["no-t1"]
    assert not status.left
    assert not status.running


@pytest.mark.parametrize("name", RESULTS_NAMES)
def test_resume_recomputes_no_subject(archive_root, name, run_options):
    cohort, results = archive_root / "inputs" / f"{name}.csv", archive_root / "results" / name
    stored_rows = read_table(results / "results.csv")
    # `reason` is left out because a failed subject is tried again, and its message may be reworded.
    columns = [column for column in stored_rows[0] if column != "reason"]
    stored_files = snapshot_files(results, "*/*")
    assert stored_files

    for _ in range(2):  # the second run reads the journal that the first rewrote
        chunkseg.segment(cohort, archive_root / "models" / name, results, **run_options)

        assert snapshot_files(results, "*/*") == stored_files
        assert list_files(run_options["workspace"], "*/*") == []
        rows = read_table(results / "results.csv")
        assert select_columns(rows, columns) == select_columns(stored_rows, columns)
        for row, stored_row in zip(rows, stored_rows, strict=True):
            assert row["status"] == "failed" or row["reason"] == stored_row["reason"]


def test_resume_recomputes_only_subject_whose_scan_changed(archive_root, run_options):
    """The positive control of `test_resume_recomputes_no_subject`."""
    inputs, results = archive_root / "inputs", archive_root / "results/skull"
    stored_files = snapshot_files(results, "*/*")
    shutil.copy(inputs / "t1.nii", inputs / "t1-cropped.nii")

    chunkseg.segment(inputs / "skull.csv", archive_root / "models/skull", results, **run_options)

    files = snapshot_files(results, "*/*")
    assert files.keys() == stored_files.keys()  # none was taken for the user's and renamed `changed-*`
    assert {path.parent.name for path in files if files[path] != stored_files[path]} == {"cropped"}
    assert list_files(run_options["workspace"], "*/*")


@pytest.mark.parametrize("name", RESULTS_NAMES)
def test_evaluate_gives_released_scores(archive_root, name, run_options):
    cohort, results = archive_root / "inputs" / f"{name}.csv", archive_root / "results" / name
    expected_rows = json.loads((archive_root / "expected/scores" / f"{name}.json").read_text())

    scores = chunkseg.evaluate(results, cohort, **run_options)

    for row, expected_row in zip(scores, expected_rows, strict=True):
        assert bool(row["reason"]) == bool(expected_row.pop("reason"))
        # Format 1 counted the voxels outside the CT as true negatives.
        assert 0.8 * (expected_tn := expected_row.pop("tn") or 0) <= (row["tn"] or 0) <= 1.02 * expected_tn
        for column, expected in expected_row.items():
            # The CT is registered again, so the ground truth depends on the CPU's rounding.
            is_number = isinstance(expected, int | float)
            assert row[column] == (pytest.approx(expected, rel=0.02) if is_number else expected), column


@pytest.mark.parametrize("is_resumed", [False, True], ids=["as-stored", "resumed"])
@pytest.mark.parametrize("name", RESULTS_NAMES)
def test_export_replaces_stored_export(archive_root, name, is_resumed, run_options):
    """Without the `.chunkseg` manifests, `export` would refuse to overwrite the stored files."""
    results, export = archive_root / "results" / name, archive_root / "exports" / name
    stored = shutil.copytree(export, archive_root / "stored-export")
    if is_resumed:
        cohort = archive_root / "inputs" / f"{name}.csv"
        chunkseg.segment(cohort, archive_root / "models" / name, results, **run_options)

    rows = chunkseg.export(results, "bids", export, **run_options)

    assert get_statuses(rows) == get_statuses(read_table(stored / "bids.csv"))
    assert list_files(export, "sub-*/anat/*") == list_files(stored, "sub-*/anat/*") != []
    for path in list_files(stored, "*.nii.gz"):
        assert not read_volume_difference(export / path, stored / path).any(), path
    for path in list_files(stored, "*.tsv"):
        assert (export / path).read_text() == (stored / path).read_text(), path


def test_export_preserves_edited_file_of_stored_export(archive_root, run_options):
    export = archive_root / "exports/skull"
    (edited_path,) = export.glob("sub-unseen/anat/*.tsv")
    edited_path.write_text("edited")

    rows = chunkseg.export(
        archive_root / "results/skull", "bids", export, include_flagged=True, **run_options
    )

    assert edited_path.read_text() == "edited"
    assert get_statuses(rows) == {"unseen": "failed", "head-0": "ok", "cropped": "check", "no-t1": "failed"}


def test_mesh_export_omits_classes_merged_without_t1c(archive_root, run_options, tmp_path):
    chunkseg.export(archive_root / "results/tumour", "mesh", tmp_path / "mesh", **run_options)
    assert {path.stem for path in tmp_path.glob("mesh/no-t1c/*.stl")} == {"whole", "core", "oedema"}
    assert {path.stem for path in tmp_path.glob("mesh/unseen/*.stl")} >= {"necrosis", "enhancing"}


def test_pseudo_ct_export_finds_and_verifies_source_scans(archive_root, run_options, tmp_path):
    """This export reads each scan by its path in results.json, and compares its hash with the journal's."""
    inputs, results = archive_root / "inputs", archive_root / "results/skull"
    shutil.copy(inputs / "t1c.nii", inputs / "t1.nii")  # the scan of every subject but `cropped`

    rows = chunkseg.export(results, "pseudo-ct", tmp_path / "ct", include_flagged=True, **run_options)

    assert {row["subject"] for row in rows.failed} == {"unseen", "head-0", "no-t1"}
    skull_mask = nibabel.load(results / "cropped/labels.nii.gz").get_fdata() > 0
    hounsfield = nibabel.load(tmp_path / "ct/cropped/pseudo-ct.nii.gz").get_fdata()
    assert np.median(hounsfield[skull_mask]) > 300
