import json
import shutil

import numpy as np
import pytest

import chunkseg
from chunkseg.geometry import Image
from chunkseg.io import read_image, scan, write_image
from chunkseg.io.csv_tables import read_table

THREAD_OPTIONS = {"scheduler": "threads"}


@pytest.fixture
def results_directory(tumour_results, tmp_path):
    return shutil.copytree(tumour_results, tmp_path / "out")


def test_scores_match_written_labels(results_directory, held_out_cohorts, phantom_scan_paths, monkeypatch):
    monkeypatch.setattr(scan, "SLAB_VOXELS", 20_000)
    chunkseg.evaluate(results_directory, held_out_cohorts["tumour"], **THREAD_OPTIONS)
    predicted_mask, true_mask = (
        read_image(path).array > 0
        for path in (results_directory / "head-4/labels.nii.gz", phantom_scan_paths["label"])
    )
    row = read_table(results_directory / "scores.csv")[0]
    assert list(row)[:4] == ["recipe", "subject", "site", "dice"]
    assert (row["recipe"], row["subject"], row["site"]) == ("coarse-tumour", "head-4", "A")
    counts = [
        np.sum(first & second)
        for first in (predicted_mask, ~predicted_mask)
        for second in (true_mask, ~true_mask)
    ]
    assert [int(row[name]) for name in ("tp", "fp", "fn", "tn")] == counts
    assert float(row["dice"]) == pytest.approx(
        2 * counts[0] / (predicted_mask.sum() + true_mask.sum()), abs=1e-5
    )


def test_edited_labels_are_scored(results_directory, held_out_cohorts, phantom_scan_paths):
    assert (
        chunkseg.evaluate(results_directory, held_out_cohorts["tumour"], **THREAD_OPTIONS).rows[0]["dice"] < 1
    )
    shutil.copy(phantom_scan_paths["label"], results_directory / "head-4/labels.nii.gz")
    row = chunkseg.evaluate(results_directory, held_out_cohorts["tumour"], **THREAD_OPTIONS).rows[0]
    assert (row["dice"], row["hd95_mm"]) == (1, 0)


def test_unsegmented_subject_lowers_mean(write_cohort_table, phantom_scan_paths, tumour_model, tmp_path):
    cohort = write_cohort_table(
        {
            "good": phantom_scan_paths,
            "no t2": phantom_scan_paths | {"t2": "missing.nii"},
            "no t1": phantom_scan_paths | {"t1": "missing.nii"},
        }
    )
    results = chunkseg.segment(cohort, tumour_model, tmp_path / "out", **THREAD_OPTIONS)
    scores = chunkseg.evaluate(results, cohort, **THREAD_OPTIONS)
    good, no_t2, no_t1 = scores
    assert scores.failed == [no_t2, no_t1] and "does not exist" in no_t2["reason"]
    assert scores.mean("dice") == pytest.approx(good["dice"] / 3)
    assert no_t2["fn"] == good["tp"] + good["fn"] and no_t2["hd95_mm"] > 300
    assert f"Dice {good['dice'] / 3:.3f}" in str(scores)


def test_label_on_other_grid_fails_subject_without_score(
    results_directory, write_cohort_table, phantom_scan_paths, tmp_path
):
    label = read_image(phantom_scan_paths["label"])
    write_image(tmp_path / "shifted.nii", Image(label.array, label.grid.derive_grid(label.grid.shape, 0.5)))
    cohort = write_cohort_table(
        {"head-4": phantom_scan_paths, "head-5": phantom_scan_paths | {"label": tmp_path / "shifted.nii"}}
    )
    good, bad = scores = chunkseg.evaluate(results_directory, cohort, **THREAD_OPTIONS)
    assert (bad["status"], bad["dice"]) == ("failed", None) and "another grid" in bad["reason"]
    assert scores.mean("dice") == good["dice"]


def test_training_subject_is_flagged(write_cohort_table, phantom_scan_paths, tumour_model, tmp_path):
    cohort = write_cohort_table({"head-0": phantom_scan_paths, "head-4": phantom_scan_paths})
    results = chunkseg.segment(cohort, tumour_model, tmp_path / "out", **THREAD_OPTIONS)
    training_row, held_out_row = chunkseg.evaluate(results, cohort, **THREAD_OPTIONS)
    assert (training_row["status"], held_out_row["status"]) == (
        "check",
        "ok",
    ) and "trained on" in training_row["reason"]


def test_subjects_without_result_are_reported(
    results_directory, write_cohort_table, phantom_scan_paths, capsys
):
    cohort = write_cohort_table({"head-4": phantom_scan_paths, "other": phantom_scan_paths})
    assert len(chunkseg.evaluate(results_directory, cohort, **THREAD_OPTIONS)) == 1
    assert "Only 1 of the cohort's 2" in capsys.readouterr().err


def test_wrong_directory_or_cohort_is_rejected(
    results_directory, write_cohort_table, phantom_scan_paths, tmp_path
):
    with pytest.raises(chunkseg.UsageError, match="holds no results"):
        chunkseg.evaluate(tmp_path, write_cohort_table({"head-4": phantom_scan_paths}))
    with pytest.raises(chunkseg.UsageError, match="No subject of the cohort"):
        chunkseg.evaluate(results_directory, write_cohort_table({"other": phantom_scan_paths}))
    with pytest.raises(chunkseg.UsageError, match="column 'label'"):
        chunkseg.evaluate(results_directory, write_cohort_table({"head-4": {"t1": phantom_scan_paths["t1"]}}))


def test_newer_results_format_is_rejected(results_directory, held_out_cohorts):
    manifest = json.loads((results_directory / "results.json").read_text())
    (results_directory / "results.json").write_text(json.dumps(manifest | {"format": manifest["format"] + 1}))
    with pytest.raises(chunkseg.UsageError, match="Upgrade chunkseg"):
        chunkseg.evaluate(results_directory, held_out_cohorts["tumour"])
