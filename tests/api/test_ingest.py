import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import chunkseg
from chunkseg.geometry import Image
from chunkseg.io import read_image, write_image
from tests.io.dicom_files import create_series, save_series

THREADS = {"scheduler": "threads"}


def test_ingest_stores_scan_and_geometry_as_ome_zarr(write_cohort_table, phantom_scan_paths):
    (row,) = chunkseg.ingest(write_cohort_table({"a": phantom_scan_paths}))
    for column, path in phantom_scan_paths.items():
        scan, stored = read_image(path), read_image(row[column])
        assert stored.grid.matches(scan.grid) and np.array_equal(stored.array, scan.array)
    group = zarr.open_group(row["t1"], mode="r")
    finest = group.attrs["ome"]["multiscales"][0]["datasets"][0]
    assert np.array_equal(group[finest["path"]], read_image(phantom_scan_paths["t1"]).array)
    assert finest["coordinateTransformations"][0]["scale"] == [4, 4, 4]


def test_ingest_logs_directory_contents_and_writes_table(tmp_path, capsys):
    export = tmp_path / "export"
    save_series(export / "p1", create_series(modality="MR", SeriesDescription="MPRAGE"))
    save_series(export / "p1", create_series(modality="MR", series_number=5, SeriesDescription="t2_flair"))
    save_series(
        export / "p2", create_series(modality="MR", SeriesDescription="dwi", StudyInstanceUID="1.2.4")
    )
    for _ in range(2):
        complete, empty = chunkseg.ingest(export, table=tmp_path / "found.csv", **THREADS)
    assert complete["status"] == "ok" and "no scan was found" in empty["reason"]
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert ["flair", "12×10×12", "voxels", "of", "1.5×2×2", "mm", "p1#5"] in lines
    assert chunkseg.read_cohort(tmp_path / "found.csv").subjects[0].scans["t1"] == f"{export}/p1#2"


def test_ingest_does_not_overwrite_existing_table(write_cohort_table, phantom_scan_paths, tmp_path):
    (existing_table := tmp_path / "existing_table.csv").write_text("a day's work")
    with pytest.raises(chunkseg.UsageError, match="exists"):
        chunkseg.ingest(write_cohort_table({"a": phantom_scan_paths}), table=existing_table)
    assert existing_table.read_text() == "a day's work"


def test_ingest_rejects_unusable_ground_truth(write_cohort_table, phantom_scan_paths, tmp_path):
    label, ct = read_image(phantom_scan_paths["label"]), read_image(phantom_scan_paths["ct"])
    write_image(tmp_path / "moved.nii", Image(label.array, label.grid.derive_grid(label.grid.shape, 0.5)))
    write_image(tmp_path / "soft.nii", label.with_array(label.array / np.float32(4)))
    write_image(tmp_path / "raw.nii", ct.with_array(ct.array + 1024))
    faults = {
        "another grid": {"label": "moved.nii"},
        "no label image": {"label": "soft.nii"},
        "Hounsfield": {"ct": "raw.nii"},
    }
    cohort = write_cohort_table(
        {cause: {"t1": phantom_scan_paths["t1"], **scans} for cause, scans in faults.items()}
    )
    failed = chunkseg.ingest(cohort, **THREADS).failed
    assert [row["subject"] for row in failed if row["subject"] in row["reason"]] == list(faults)


@pytest.mark.parametrize(
    "corrupt_chunk", [Path.unlink, lambda chunk: chunk.write_bytes(chunk.read_bytes()[::-1])]
)
def test_ingest_rebuilds_corrupt_store(write_cohort_table, phantom_scan_paths, tmp_path, corrupt_chunk):
    cohort = write_cohort_table({"a": {"t1": phantom_scan_paths["t1"]}})
    store = Path(chunkseg.ingest(cohort, workspace=tmp_path / "ws").rows[0]["t1"])
    corrupt_chunk(next(path for path in (store / "0" / "c").rglob("*") if path.is_file()))
    store = chunkseg.ingest(cohort, workspace=tmp_path / "ws").rows[0]["t1"]
    assert np.array_equal(read_image(store).array, read_image(phantom_scan_paths["t1"]).array)


def test_ingest_rejects_newer_workspace_format(write_cohort_table, phantom_scan_paths, tmp_path):
    (tmp_path / "ws").mkdir()
    (tmp_path / "ws" / "chunkseg-workspace.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(chunkseg.UsageError, match="Upgrade chunkseg"):
        chunkseg.ingest(write_cohort_table({"a": phantom_scan_paths}), workspace=tmp_path / "ws")


def test_ingest_logs_label_scheme_of_brats_directory(phantom_scan_paths, tmp_path, capsys):
    (case := tmp_path / "brats" / "BraTS-GLI-00001-000").mkdir(parents=True)
    for column, suffix in {"t1": "t1n", "t1c": "t1c", "t2": "t2w", "flair": "t2f", "label": "seg"}.items():
        shutil.copy(phantom_scan_paths[column], case / f"{case.name}-{suffix}.nii.gz")
    assert not chunkseg.ingest(case.parent).failed
    assert "The labels are 1, 2, 3, in the scheme brats2023." in capsys.readouterr().err
