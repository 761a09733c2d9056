import json

import numpy as np
import pytest

import chunkseg
from tests.kept.build_archive import ATLAS_COHORTS, RECIPE_DIRECTORY
from tests.kept.comparison import list_files, read_volume_difference

# On x86-64 with AVX2 the volumes are identical. Without fused multiply-add, means differ by up to 0.001, and
# 7 voxels on the border of the field of view have another count.
MEAN_TOLERANCE = 0.003
MAX_CHANGED_VOXEL_COUNT = 20


@pytest.mark.parametrize("atlas_name", ATLAS_COHORTS)
def test_extended_atlas_equals_released_extension(archive_root, legacy_root, atlas_name, run_options):
    atlas = legacy_root / "atlas" if atlas_name == "volume" else archive_root / "atlases" / atlas_name
    cohort = archive_root / "inputs" / f"{ATLAS_COHORTS[atlas_name]}.csv"
    expected = archive_root / "expected/atlases" / atlas_name
    expected_rows = json.loads(expected.with_suffix(".json").read_text())

    results = chunkseg.atlas(cohort, atlas, extend=True, **run_options)

    for row, expected_row in zip(results, expected_rows, strict=True):
        assert {column: row[column] for column in expected_row} == pytest.approx(expected_row, abs=1e-4)
    volume_paths = list_files(expected, "*.nii.gz")
    assert {path.parent.name for path in volume_paths} == {"", "counts"}
    for path in volume_paths:
        error = read_volume_difference(atlas / path, expected / path)
        assert np.count_nonzero(error > MEAN_TOLERANCE) <= MAX_CHANGED_VOXEL_COUNT, path


def test_extension_rejects_subject_far_below_stored_alignment(archive_root, run_options):
    """Without the median alignment in frame.npz, a single new subject would be its own reference."""
    cohort, atlas = archive_root / "inputs/noise.csv", archive_root / "atlases/slice"
    results = chunkseg.atlas(cohort, atlas, extend=True, **run_options)
    assert [row["subject"] for row in results.failed] == ["noise"]


def test_legacy_atlas_trains_model(archive_root, legacy_root, run_options, tmp_path):
    cohort, recipe = archive_root / "inputs/skull-single.csv", RECIPE_DIRECTORY / "skull-svm.toml"

    results = chunkseg.train(cohort, recipe, tmp_path / "model", atlas=legacy_root / "atlas", **run_options)

    assert not results.failed
    atlas_subjects = chunkseg.Model.load(tmp_path / "model").atlas.subjects
    assert len(atlas_subjects) == 3
    assert all(name in atlas_subjects for name in ("head-0", "head-1", "head-2"))
