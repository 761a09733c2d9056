import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr

import chunkseg
from tests.kept.comparison import read_volume_difference, snapshot_files


def snapshot_scan_stores(workspace):
    """Return the files of each ingested scan, which is a Zarr group with the attribute `chunkseg.levels`."""
    return {
        path.parent: snapshot_files(path.parent)
        for path in workspace.rglob("zarr.json")
        if "levels" in json.loads(path.read_text()).get("attributes", {}).get("chunkseg", {})
    }


@pytest.mark.parametrize("cohort_name", ["ingested", "stripped"])
def test_ingest_reuses_stored_scans(archive_root, cohort_name):
    cohort, workspace = archive_root / "inputs" / f"{cohort_name}.csv", archive_root / "workspace"
    expected_paths = json.loads((archive_root / "expected/stores.json").read_text())[cohort_name]
    stored_scans = snapshot_scan_stores(workspace)

    (row,) = chunkseg.ingest(cohort, workspace=workspace, scheduler="threads")

    assert row["status"] == "ok"
    for column, expected_path in expected_paths.items():
        assert Path(row[column]) == workspace / expected_path
        assert workspace / expected_path in stored_scans
    assert snapshot_scan_stores(workspace) == stored_scans


def test_segment_reads_stored_scan_as_it_reads_source(archive_root, run_options, tmp_path):
    cohort, model = archive_root / "inputs/stripped.csv", archive_root / "models/skull-svm"
    workspace = archive_root / "workspace"
    stored_scans = snapshot_scan_stores(workspace)

    chunkseg.segment(cohort, model, tmp_path / "stored", workspace=workspace, scheduler="threads")
    chunkseg.segment(cohort, model, tmp_path / "converted", **run_options)

    assert snapshot_scan_stores(workspace) == stored_scans
    assert len(snapshot_scan_stores(run_options["workspace"])) == 1
    path = "unseen/probability.nii.gz"
    assert nibabel.load(tmp_path / "stored" / path).get_fdata().any()
    assert not read_volume_difference(tmp_path / "stored" / path, tmp_path / "converted" / path).any()


def test_clean_deletes_stored_scans(archive_root):
    workspace = archive_root / "workspace"
    assert snapshot_scan_stores(workspace)
    chunkseg.clean(workspace)
    assert [path.name for path in workspace.iterdir()] == ["chunkseg-workspace.json"]


def test_legacy_store_is_readable_as_scan(legacy_root):
    workspace = legacy_root / "workspace"
    (store,) = workspace.rglob("*.zarr")
    cohort = chunkseg.Cohort((chunkseg.Subject("a", {"t1": str(store)}),))

    (row,) = chunkseg.ingest(cohort, workspace=workspace, scheduler="threads")

    stored, converted = zarr.open_group(store, mode="r"), zarr.open_group(row["t1"], mode="r")
    assert converted.attrs["chunkseg"]["levels"] == stored.attrs["chunkseg"]["levels"]
    np.testing.assert_array_equal(converted["0"][:], np.arange(120).reshape(4, 5, 6))
