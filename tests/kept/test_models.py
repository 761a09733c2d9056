import nibabel
import numpy as np
import pytest

import chunkseg
from tests.kept.build_archive import MODEL_COHORTS
from tests.kept.comparison import list_files, read_volume_difference

# Both limits are fractions of the expected foreground's voxel count. On x86-64 with AVX2 the outputs are
# identical. Without fused multiply-add, registration rounds differently and 42 of 17,322 labels change.
MAX_CHANGED_LABEL_FRACTION = 0.005
MAX_PROBABILITY_ERROR_FRACTION = 0.01


@pytest.mark.parametrize("model_name", MODEL_COHORTS)
def test_stored_model_gives_released_labels(archive_root, model_name, run_options, tmp_path):
    cohort = archive_root / "inputs" / f"{MODEL_COHORTS[model_name]}.csv"
    actual, expected = tmp_path / "results", archive_root / "expected/models" / model_name

    chunkseg.segment(cohort, archive_root / "models" / model_name, actual, **run_options)

    label_paths = list_files(expected, "labels.nii.gz")
    assert label_paths
    assert list_files(actual, "labels.nii.gz") == label_paths
    for label_path in label_paths:
        probability_path = label_path.with_name("probability.nii.gz")
        foreground_count = np.count_nonzero(nibabel.load(expected / label_path).dataobj)
        label_error = read_volume_difference(actual / label_path, expected / label_path)
        probability_error = read_volume_difference(actual / probability_path, expected / probability_path)
        assert np.count_nonzero(label_error) < MAX_CHANGED_LABEL_FRACTION * foreground_count, label_path
        assert probability_error.sum() < MAX_PROBABILITY_ERROR_FRACTION * foreground_count, probability_path


def test_stored_models_cover_every_classifier_form(archive_root):
    forms = {str(np.load(path)["form"]) for path in archive_root.glob("models/*/pass-*.npz")}
    assert forms >= {"network", "rbf-svm", "boosted-trees", "foreign", "average"}


def test_legacy_model_finds_skull(archive_root, legacy_root, run_options, tmp_path):
    cohort = archive_root / "inputs/skull-single.csv"
    results = chunkseg.segment(cohort, legacy_root / "model", tmp_path / "results", **run_options)
    assert chunkseg.evaluate(results, cohort, **run_options).mean("dice") > 0.85
