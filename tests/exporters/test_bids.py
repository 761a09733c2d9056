import json
import os
import shutil
import subprocess

import pytest

import chunkseg
from chunkseg.exporters.bids import NAME_PATTERN, create_bids_names
from chunkseg.io import read_image

# By subject name: the source's file name, and the expected prefix of the exported files.
SOURCES = {
    "sub-01": ("sub-01_acq-mprage_run-2_T1w", "sub-01/anat/sub-01_acq-mprage_run-2_space-orig"),
    "sub-02_ses-pre+op": (
        "sub-02_ses-pre+op_inv-2_part-mag_MP2RAGE",
        "sub-02/ses-pre+op/anat/sub-02_ses-pre+op_part-mag_space-orig",
    ),
    "sub-03": ("sub-03_run-1_space-ACPC_desc-preproc_T1w", "sub-03/anat/sub-03_run-1_space-ACPC"),
    "sub-04": ("sub-041_acq-JaneDoe_T1w", "sub-04/anat/sub-04_space-orig"),
    "sub-01_run-3_T1w": ("sub-01_run-3_T1w", "sub-01/anat/sub-01_run-3_space-orig"),
    "sub-01_run-4": ("scan", "sub-01/anat/sub-01_run-4_space-orig"),
    "p5": ("Jane_acq-Doe_T1w", "sub-p5/anat/sub-p5_space-orig"),
}


def test_create_bids_names_returns_distinct_valid_names():
    valid_names = ["sub-01", "sub-01_ses-a", "sub-ab", "sub-01_ses-pre+op"]
    names = create_bids_names(
        [*valid_names, "a-b", "a_b", "A B", "../x", "=1+1", "患者", "病人", "sub-1_run-2", "sub-1_run-2_T1w"]
    )
    assert [names[name] for name in valid_names] == valid_names and names["../x"] == "sub-x"
    assert all(NAME_PATTERN.fullmatch(name) for name in names.values())
    assert len({name.lower() for name in names.values()}) == len(names)


def test_dataset_contains_labels_and_probabilities(tumour_results, run_export):
    results = run_export(tumour_results, "bids")
    assert [row["folder"] for row in results] == ["sub-head4", "sub-head5"]
    prefix = results.path / "sub-head4/anat/sub-head4_space-orig"
    for result_name, bids_suffix in (("labels", "seg-tumor_dseg"), ("probability", "label-tumor_probseg")):
        actual = read_image(f"{prefix}_{bids_suffix}.nii.gz")
        expected = read_image(tumour_results / f"head-4/{result_name}.nii.gz")
        assert actual.grid.matches(expected.grid) and (actual.array == expected.array).all()
    assert json.loads((results.path / "dataset_description.json").read_text())["DatasetType"] == "derivative"


@pytest.fixture(scope="module")
def bids_results(get_cached_directory, held_out_cohorts, skull_model):
    """The results of `SOURCES`, which are copies of one scan."""

    def write_results(directory):
        scan = chunkseg.read_cohort(held_out_cohorts["skull"]).subjects[0].scans["t1"]
        subjects = [
            chunkseg.Subject(name, {"t1": str(shutil.copy(scan, directory / f"{stem}.nii.gz"))})
            for name, (stem, _) in SOURCES.items()
        ]
        chunkseg.segment(
            chunkseg.Cohort(tuple(subjects)), skull_model, directory / "out", scheduler="threads"
        )

    return get_cached_directory("bids-results", write_results) / "out"


def test_file_names_inherit_entities_only_from_bids_sources(bids_results, run_export):
    results = run_export(bids_results, "bids")
    paths = {path.relative_to(results.path).as_posix() for path in results.path.rglob("*_dseg.nii.gz")}
    assert paths == {f"{prefix}_seg-skull_dseg.nii.gz" for _, prefix in SOURCES.values()}
    assert [row["folder"] for row in results] == [prefix.split("/anat")[0] for _, prefix in SOURCES.values()]


def test_workspace_inside_dataset_is_rejected(skull_results, run_export, tmp_path):
    with pytest.raises(chunkseg.UsageError, match="--workspace outside the dataset"):
        run_export(skull_results, "bids", workspace=tmp_path / "export/chunkseg-workspace")
    assert not list(tmp_path.glob("export/sub-*"))


@pytest.mark.servers
def test_bids_validator_reports_no_error(bids_results, run_export, find_program):
    command = [find_program("bids-validator-deno"), run_export(bids_results, "bids").path, "--format", "json"]
    process = subprocess.run(command, capture_output=True, env=os.environ | {"DENO_NO_UPDATE_CHECK": "1"})
    report = json.loads(process.stdout)
    assert [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"] == []
    assert sorted(report["summary"]["subjects"]) == ["01", "02", "03", "04", "p5"]
