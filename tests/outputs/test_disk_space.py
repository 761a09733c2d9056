import shutil
from types import SimpleNamespace

import psutil
import pytest

import chunkseg
from chunkseg import UsageError


def test_plan_estimates_disk_usage_of_run(held_out_cohorts, skull_model, tmp_path):
    options = {"workspace": tmp_path / "workspace", "scheduler": "threads", "workers": 2}
    estimate = chunkseg.plan(held_out_cohorts["skull"], skull_model, **options)
    chunkseg.segment(held_out_cohorts["skull"], skull_model, tmp_path / "out", **options)
    workspace_paths = list((tmp_path / "workspace").rglob("*"))
    assert estimate.workspace.size_bytes == pytest.approx(
        sum(path.stat().st_size for path in workspace_paths), rel=0.3
    )
    assert estimate.workspace.files == pytest.approx(len(workspace_paths), rel=0.4)
    assert estimate.results.files == len(list(tmp_path.glob("out/head-*/*"))) + 2
    assert estimate.time_s == estimate.cpu_s_per_subject > 0


def test_plan_refuses_workers_with_too_little_memory(held_out_cohorts, skull_model, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**8))
    with pytest.raises(UsageError, match="a worker needs"):
        chunkseg.plan(held_out_cohorts["skull"], skull_model, scheduler="threads")


def test_run_does_not_start_without_disk_space(held_out_cohorts, skull_model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(UsageError, match="does not fit"):
        chunkseg.segment(
            held_out_cohorts["skull"], skull_model, tmp_path / "out", workspace=tmp_path / "workspace"
        )
    with pytest.raises(UsageError, match="does not fit"):
        chunkseg.atlas(held_out_cohorts["skull"], tmp_path / "atlas", workspace=tmp_path / "workspace")
    assert chunkseg.clean(tmp_path / "workspace").files == 0
