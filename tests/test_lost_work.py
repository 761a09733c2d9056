"""A repeated command loses nothing that a user made, and lists nothing stale."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest

import chunkseg
from chunkseg import UsageError
from chunkseg.api import segment as segment_module
from chunkseg.io.csv_tables import read_table, write_table
from chunkseg.outputs.results_directory import open_results_directory

THREADS = {"scheduler": "threads"}
COHORT_TABLE = """subject,site,patient,t1,ct,age,status,raw
007,A,P-7,share/head-4/t1.nii.gz,share/head-4/ct.nii.gz,sixty-one,alive,/raw/Doe
b,B,P-7,share/head-5/t1.nii.gz,share/head-5/ct.nii.gz,sixty-two,alive,
"""
LABELS_PATH = Path("out/007/labels.nii.gz")
TABLE_PATH = Path("out/results.csv")


@pytest.fixture
def segment(held_out_cohorts, skull_model, tmp_path, monkeypatch):
    """Segment cohort.csv into `out`, and return the function that repeats this."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(held_out_cohorts["skull"].parent, "share")
    Path("cohort.csv").write_text(COHORT_TABLE)

    def run_segment(cohort="cohort.csv", model=skull_model, out="out", **options):
        return chunkseg.segment(cohort, model, out, **THREADS, **options)

    run_segment()
    return run_segment


@pytest.fixture
def other_model(skull_model):
    model = chunkseg.Model.load(skull_model)
    return replace(model, recipe=model.recipe.replace(cleanup=model.recipe.cleanup.replace(median_passes=3)))


def read_files(directory, pattern="*"):
    return {path: path.read_bytes() for path in Path(directory).rglob(pattern) if path.is_file()}


def write_correction(path=LABELS_PATH, label=1, transform=lambda image: image):
    """Save a cube of 1,000 voxels, or 64 ml, on the grid of the subject's labels."""
    original = nibabel.load(LABELS_PATH)
    array = np.zeros(original.shape, np.int16)
    array[10:20, 20:30, 25:35] = label
    nibabel.save(transform(nibabel.Nifti1Image(array, original.affine)), path)
    return array


def interrupt_segmentation(segment):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(segment_module, "write_subject_results", raise_interrupt)
        segment()


def test_unmounted_share_changes_neither_results_nor_exports(segment, capsys):
    chunkseg.export("out", "pseudo-ct", "ct", include_flagged=True, **THREADS)
    expected = read_files("out") | read_files("ct")
    Path("share").rename("unmounted")

    assert not segment().failed
    assert len(chunkseg.export("out", "pseudo-ct", "ct", include_flagged=True, **THREADS).failed) == 2

    assert read_files("out") | read_files("ct") == expected
    assert "The scans of 2 subjects cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["absent.nii.gz", "empty-mount-point", ""])
def test_result_of_unknown_scans_is_kept_but_not_listed(segment, source):
    expected, modification_time = read_files("out"), LABELS_PATH.stat().st_mtime_ns
    Path("empty-mount-point").mkdir()
    Path("other.csv").write_text(COHORT_TABLE.replace("share/head-4/t1.nii.gz", source))

    assert [(row["subject"], row["labels"]) for row in segment("other.csv").failed] == [("007", "")]

    segment()
    assert read_files("out") == expected
    assert LABELS_PATH.stat().st_mtime_ns == modification_time


def test_overwrite_keeps_old_result_unlisted_while_share_is_unmounted(segment, other_model):
    expected = read_files("out", "*.nii.gz")
    Path("share").rename("unmounted")
    assert len(segment(model=other_model, overwrite=True).failed) == 2
    assert read_files("out", "*.nii.gz") == expected


def test_second_subject_with_same_default_name_is_refused(segment):
    segment({"t1": "share/head-4/t1.nii.gz"}, out="single")
    expected = read_files("single")
    for path in ("share/head-5/t1.nii.gz", "misspelt/t1.nii.gz"):
        with pytest.raises(UsageError, match="--subject"):
            segment({"t1": path}, out="single")
    assert read_files("single") == expected

    results = segment({"t1": "share/head-5/t1.nii.gz"}, out="single", subject="second")

    assert [row["subject"] for row in results] == ["second"]
    assert [row["subject"] for row in read_table("single/results.csv")] == ["t1", "second"]
    assert Path("single/t1/labels.nii.gz").read_bytes() == LABELS_PATH.read_bytes()


def test_correction_stays_and_volumes_thumbnail_and_exports_follow_it(segment):
    thumbnail = LABELS_PATH.with_name("picture.webp").read_bytes()
    expected = write_correction()
    content = LABELS_PATH.read_bytes()
    Path("cohort.csv").write_text(COHORT_TABLE + "c,B,,share/head-5/t1.nii.gz\n")

    for _ in range(2):
        rows = segment().rows
        assert [row["corrected"] for row in rows] == [True, False, False]
        assert (rows[0]["status"], rows[0]["skull_ml"]) == ("ok", pytest.approx(64))

    assert LABELS_PATH.read_bytes() == content and not read_files("out", "changed-*")
    assert LABELS_PATH.with_name("picture.webp").read_bytes() != thumbnail
    chunkseg.export("out", "bids", "bids", **THREADS)
    (exported_path,) = read_files("bids", "sub-007*dseg.nii.gz")
    assert np.array_equal(nibabel.load(exported_path).dataobj, expected)


def test_correction_outlives_other_model_and_lost_file(segment, other_model):
    write_correction()
    content = LABELS_PATH.read_bytes()
    segment()
    LABELS_PATH.with_name("probability.nii.gz").unlink()
    interrupt_segmentation(segment)
    for options in ({}, {"model": other_model, "overwrite": True}):
        assert segment(**options).rows[0]["skull_ml"] == pytest.approx(64)
        assert LABELS_PATH.read_bytes() == content and LABELS_PATH.with_name("probability.nii.gz").exists()
    assert not read_files("out", "changed-*")


def test_correction_of_replaced_scan_is_backed_up(segment):
    write_correction()
    content = LABELS_PATH.read_bytes()
    segment()
    shutil.copy("share/head-5/t1.nii.gz", "share/head-4")
    assert not segment().rows[0]["corrected"]
    assert list(read_files("out", "changed-*").values()) == [content]


@pytest.mark.parametrize(
    ("correction", "cause"),
    [
        ({"label": 2}, "hold 2; expected 0"),
        ({"transform": lambda image: image.slicer[::2]}, "not on the grid"),
        ({"transform": lambda image: nibabel.Nifti1Image(image.dataobj, np.eye(4))}, "not on the grid"),
    ],
)
def test_invalid_correction_stays_and_fails_its_subject(segment, correction, cause):
    expected = read_files("out")
    write_correction(**correction)
    content = LABELS_PATH.read_bytes()

    for results in (chunkseg.export("out", "bids", "bids", **THREADS), segment()):
        (row,) = results.failed
        assert cause in row["reason"] and LABELS_PATH.read_bytes() == content

    LABELS_PATH.unlink()
    segment()
    assert read_files("out") == expected


def test_adopt_correction_accepts_reoriented_crop_without_cohort_or_scans(segment):
    previous_rows = read_table(TABLE_PATH)
    Path("share").rename("unmounted")
    orientation = [[2, -1], [0, 1], [1, -1]]
    expected = write_correction(
        "new.nii", transform=lambda image: image.slicer[5:25].as_reoriented(orientation)
    )

    for _ in range(2):
        (row,) = chunkseg.adopt_correction("out", "007", "new.nii")

    assert np.array_equal(nibabel.load(LABELS_PATH).dataobj, expected)
    assert row["skull_ml"] == pytest.approx(64) and not read_files("out", "changed-*")
    changes = {"skull_ml": "64", "corrected": "True"}
    assert read_table(TABLE_PATH) == [previous_rows[0] | changes, previous_rows[1]]
    with pytest.raises(UsageError, match="no result for 'c'"):
        chunkseg.adopt_correction("out", "c", "new.nii")


def test_correction_clears_check_status_and_keeps_warning(segment, monkeypatch):
    def write_flagged_results(*arguments, original=segment_module.write_subject_results):
        return original(*arguments) | {"status": "check", "reason": "low coverage"}

    monkeypatch.setattr(segment_module, "write_subject_results", write_flagged_results)
    shutil.rmtree("out")
    segment()
    write_correction()
    exported_rows = chunkseg.export("out", "bids", "bids", **THREADS).rows
    assert [row["status"] for row in exported_rows] == ["ok", "skipped"]
    for _ in range(2):
        (row,) = chunkseg.adopt_correction("out", "007")
        assert (row["status"], row["reason"]) == ("ok", "before the manual correction: low coverage")


def test_cohort_columns_reach_only_results_table(segment):
    chunkseg.export("out", "bids", "bids", include_flagged=True, **THREADS)
    chunkseg.evaluate("out", "cohort.csv", **THREADS)
    row = read_table(TABLE_PATH)[0]
    expected = {"site": "A", "patient": "P-7", "age": "sixty-one", "cohort_status": "alive", "raw": ""}
    assert expected.items() <= row.items() and row["status"] == "ok" and "t1" not in row
    files = read_files("out") | read_files("bids")
    for secret in (b"sixty-one", b",P-7", b'"P-7"'):
        assert {path for path, content in files.items() if secret in content} <= {TABLE_PATH}

    Path("cohort.csv").write_text(COHORT_TABLE.replace(",age,", ",,").replace("sixty-one", ""))
    assert "age" not in segment().rows[0]


@pytest.mark.parametrize("is_saved_by_excel", [False, True])
def test_added_column_survives_repeated_and_interrupted_runs(segment, is_saved_by_excel):
    write_table(TABLE_PATH, [row | {"note": f"seen {row['site']}"} for row in read_table(TABLE_PATH)])
    if is_saved_by_excel:
        text = TABLE_PATH.read_text().replace(",", ";").replace("007;", "7;")
        TABLE_PATH.write_text(text, "utf-8-sig")
    edited_content = TABLE_PATH.read_bytes()
    shutil.copy("share/head-5/t1.nii.gz", "share/head-4")

    interrupt_segmentation(segment)
    assert [row["status"] for row in read_table(TABLE_PATH)] == ["skipped", "ok"]
    segment()

    assert [(row["subject"], row["note"]) for row in read_table(TABLE_PATH)] == [
        ("007", "seen A"),
        ("b", "seen B"),
    ]
    assert list(read_files("out", "changed-*").values()) == [edited_content]
    assert "seen A" not in Path("out/report.html").read_text()


def test_interrupted_run_lists_no_stale_result_or_score(segment):
    chunkseg.evaluate("out", "cohort.csv", **THREADS)
    scores = Path("out/scores.csv").read_bytes()
    segment()
    assert Path("out/scores.csv").exists()
    for name in ("head-4", "head-5"):
        shutil.copy(f"share/{name}/t1c.nii.gz", f"share/{name}/t1.nii.gz")

    interrupt_segmentation(segment)

    assert read_table(TABLE_PATH) == [] and chunkseg.status("out").left == ["007", "b"]
    assert (
        not read_files("out", "scores.*") | read_files("out", "report.html") | read_files("out", "*.nii.gz")
    )
    assert list(read_files("out", "outdated-*-scores.csv").values()) == [scores]


def test_exports_of_two_results_directories_share_target(segment):
    chunkseg.export("out", "bids", "bids", include_flagged=True, **THREADS)
    expected_files, expected_rows = read_files("bids", "sub-*"), read_table("bids/bids.csv")
    for name in ("007", "c"):
        segment({"t1": "share/head-5/t1.nii.gz"}, out="second", subject=name)

    (failed_row,) = chunkseg.export("second", "bids", "bids", include_flagged=True, **THREADS).failed

    assert failed_row["subject"] == "007" and "another results directory" in failed_row["reason"]
    *rows, new_row = read_table("bids/bids.csv")
    assert rows == expected_rows and new_row["folder"] == "sub-c"
    assert expected_files.items() < read_files("bids", "sub-*").items()


def test_further_files_and_columns_come_from_pipeline(segment, monkeypatch):
    def write_extended_results(
        context, subject, model, directory, original=segment_module.write_subject_results
    ):
        (directory / "hounsfield.nii.gz").write_bytes(b"CT")
        return original(context, subject, model, directory) | {"mean_hu": 700}

    expected, extra_path = read_files("out"), LABELS_PATH.with_name("hounsfield.nii.gz")
    with monkeypatch.context() as patch:
        patch.setattr(segment_module, "write_subject_results", write_extended_results)
        LABELS_PATH.unlink()
        assert [row["mean_hu"] for row in segment()] == [700, None]
        extra_path.unlink()
        segment()
        assert extra_path.read_bytes() == b"CT"
    LABELS_PATH.unlink()
    segment()
    assert read_files("out") == expected


def test_new_package_version_recomputes_nothing(segment, monkeypatch):
    monkeypatch.setattr("chunkseg.models.model.version", lambda _: "99.0")
    monkeypatch.setattr(segment_module, "write_subject_results", lambda *_: pytest.fail("recomputed"))
    assert not segment().failed
    assert json.loads(Path("out/results.json").read_text())["versions"]["chunkseg"] == "99.0"


def test_closed_results_directory_refuses_changes(segment):
    expected = read_files("out")
    with open_results_directory(Path("out")) as results:
        pass
    for change in (lambda: results.remove_result("b"), results.create_staging_directory):
        with pytest.raises(UsageError, match="stopped"):
            change()
    assert read_files("out") == expected
