import os
import shutil

import nibabel
import numpy as np
import pytest

import chunkseg
from chunkseg.io import read_image, write_image
from chunkseg.io.csv_tables import read_table, write_table
from chunkseg.outputs.finished_results import FinishedResults

HEADER = "subject,decision,comment\n"


@pytest.fixture
def out(tmp_path, skull_results):
    """A copy of the results in which head-4 is ok and head-5 is marked `check`."""
    directory = shutil.copytree(skull_results, tmp_path / "out")
    first, second = read_table(directory / "results.csv")
    write_table(directory / "results.csv", [first | {"status": "ok"}, second | {"status": "check"}])
    return directory


@pytest.fixture
def repeat_segment(out, held_out_cohorts, skull_model):
    return lambda cohort=held_out_cohorts["skull"]: chunkseg.segment(
        cohort, skull_model, out, scheduler="threads"
    )


def write_review(out, rows):
    (out / "review.csv").write_text(HEADER + rows)


def read_decisions(out):
    decisions = FinishedResults.read(out).decisions
    return [decisions.get_decision(name) for name in ("head-4", "head-5")]


def export_statuses(out, **options):
    results = chunkseg.export(out, "mesh", out.parent / "export", scheduler="threads", **options)
    return [row["status"] for row in results]


def erase_half(labels_path, output_path=None):
    labels = read_image(labels_path)
    labels.array[: len(labels.array) // 2] = 0
    write_image(output_path or labels_path, labels)


def advance_mtime(path):
    os.utime(path, (path.stat().st_mtime + 5,) * 2)


def test_export_takes_accepted_subject_and_removes_rejected_one(out):
    assert export_statuses(out) == ["ok", "skipped"]
    write_review(out, "head-4,rejected,\nhead-5,accepted,\n")
    for include_flagged in (False, True):
        assert export_statuses(out, include_flagged=include_flagged) == ["skipped", "check"]
        assert [path.name for path in (out.parent / "export").glob("head-*")] == ["head-5"]


def test_decisions_survive_repeated_run_and_identical_result(out, repeat_segment):
    write_review(out, rows := "head-4,rejected,blurred\nhead-5,accepted,\n")
    (out / "head-4/labels.nii.gz").unlink()
    repeat_segment()
    assert (out / "review.csv").read_text() == HEADER + rows
    assert read_decisions(out) == ["rejected", "accepted"]


def test_decision_lapses_when_scans_change_and_keeps_other_cells(out, repeat_segment, held_out_cohorts):
    (out / "review.csv").write_text(
        "Subject;Rater;Decision;Comment\nhead-4;AB;Accept;=1+1\nhead-5;;accepted\n"
    )
    scans = chunkseg.read_cohort(held_out_cohorts["skull"]).subjects[1].scans
    repeat_segment(chunkseg.Cohort(tuple(chunkseg.Subject(name, scans) for name in ("head-4", "head-5"))))
    assert (out / "review.csv").read_text().splitlines() == [
        "subject,decision,comment,rater",
        "head-4,,'=1+1,AB",
        "head-5,accepted,,",
    ]
    write_review(out, "head-4,accepted,\n")
    assert read_decisions(out) == ["accepted", ""]


def test_decision_lapses_when_correction_is_adopted(out, tmp_path):
    write_review(out, "head-4,rejected,too thick\n")
    erase_half(out / "head-4/labels.nii.gz", tmp_path / "corrected.nii")
    chunkseg.adopt_correction(out, "head-4", tmp_path / "corrected.nii")
    assert read_table(out / "review.csv") == [{"subject": "head-4", "decision": "", "comment": "too thick"}]


@pytest.mark.parametrize("is_read_before_edit", [False, True])
def test_decision_lapses_when_labels_are_edited_later(out, is_read_before_edit):
    write_review(out, "head-4,rejected,\nhead-5,rejected,\n")
    if is_read_before_edit:
        read_decisions(out)
    erase_half(out / "head-4/labels.nii.gz")
    advance_mtime(out / "head-4/labels.nii.gz")
    assert read_decisions(out) == ["", "rejected"]


def test_rejection_of_edited_labels_survives_their_adoption(out, repeat_segment):
    labels = nibabel.load(path := out / "head-4/labels.nii.gz")
    nibabel.save(labels.as_reoriented(np.array([[0, -1], [1, 1], [2, 1]])), path)
    write_review(out, "head-4,rejected,\n")
    advance_mtime(out / "review.csv")
    assert repeat_segment().rows[0]["corrected"]
    assert read_decisions(out) == ["rejected", ""]


@pytest.mark.parametrize("rows", ["head-4,maybe,\n", "head-4,accepted,\nhead-4,rejected,\n"])
def test_unclear_decision_fails_only_its_subject(out, rows):
    write_review(out, rows)
    results = chunkseg.export(out, "mesh", out.parent / "export", scheduler="threads", include_flagged=True)
    assert [row["subject"] for row in results.failed] == ["head-4"]
    assert "(line 2)" in results.failed[0]["reason"]


def test_rejection_of_unknown_subject_stops_export(out):
    write_review(out, "haed-5,accepted,\nhaed-4,rejected,\n")
    with pytest.raises(chunkseg.UsageError, match="line 3, names 'haed-4'"):
        export_statuses(out)


def test_record_keeps_rows_that_spreadsheet_saved_meanwhile(out):
    decisions = FinishedResults.read(out).decisions
    write_review(out, "head-5,rejected,from the spreadsheet\n")
    decisions.record("head-4", "accepted")
    assert read_decisions(out) == ["accepted", "rejected"]
