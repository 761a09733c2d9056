import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from chunkseg.models.pass_config import ClassifierConfig
from chunkseg.training import fitting
from chunkseg.training.fitting import choose_fold_count
from chunkseg.training.training_set import TrainingSet


def create_training_set(foreground_patients, patient_count=6):
    patient_indices = np.repeat(np.arange(patient_count), 2)
    classes = np.isin(patient_indices, foreground_patients) * np.tile([0, 1], patient_count)
    features = classes[:, None].astype(np.float32)
    return TrainingSet(features, classes, np.ones(len(classes)), patient_indices, patient_indices)


@pytest.mark.parametrize(
    ("foreground_patients", "requested_count", "expected_count"),
    [([0, 1], 2, 2), ([0, 2], 2, 3), ([0, 1], 10, 6), ([0, 1], 1, 1)],
)
def test_fold_count_keeps_every_class_in_every_training_fold(
    capsys, foreground_patients, requested_count, expected_count
):
    assert choose_fold_count(create_training_set(foreground_patients), requested_count) == expected_count
    assert not capsys.readouterr().err


def test_fallback_to_one_fold_is_reported(capsys):
    assert choose_fold_count(create_training_set([3]), 2) == 1
    assert "in-sample" in capsys.readouterr().err


def test_fit_limits_library_threads_and_restores_them(monkeypatch):
    def get_thread_counts():
        return {library["num_threads"] for library in threadpool_info()}

    def record_thread_counts(estimator):
        counts_during_fit.append(get_thread_counts())
        return convert_estimator(estimator)

    counts_during_fit, convert_estimator = [], fitting.convert_estimator
    monkeypatch.setattr(fitting, "convert_estimator", record_thread_counts)
    arguments = (create_training_set([0, 1]), ClassifierConfig(kind="linear-svm"), 0, 1, None)
    fitting._fit_fold(*arguments)  # in a new process, this loads the libraries
    with threadpool_limits(2):
        counts_before = get_thread_counts()
        fitting._fit_fold(*arguments)
        assert get_thread_counts() == counts_before
    assert counts_during_fit == [{1}, {1}]
