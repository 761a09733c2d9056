from collections import Counter

import pytest

from chunkseg import Cohort, Subject, UsageError
from chunkseg.evaluation.folds import check_atlas_leakage, create_folds

# Each of 40 patients has two scans. The second scan of patient 0 was taken at the other site.
COHORT = Cohort(
    tuple(
        Subject(f"p{patient}-{scan}", {}, "AB"[(patient + (scan and not patient)) % 2], f"p{patient}")
        for patient in range(40)
        for scan in range(2)
    )
)


def get_patients(subjects):
    return {subject.patient for subject in subjects}


@pytest.mark.parametrize("folds", [2, "5", "site", "loo", "split"])
def test_folds_never_train_on_test_patient(folds):
    for fold in create_folds(COHORT, folds):
        assert fold.training_subjects and fold.test_subjects
        assert not get_patients(fold.training_subjects) & get_patients(fold.test_subjects)


@pytest.mark.parametrize(("folds", "expected_count"), [("5", 5), ("site", 2), ("loo", 40)])
def test_folds_test_each_subject_once(folds, expected_count):
    cohort_folds = create_folds(COHORT, folds)
    assert len(cohort_folds) == expected_count
    assert Counter(subject for fold in cohort_folds for subject in fold.test_subjects) == Counter(COHORT)


def test_split_has_20_10_and_10_patients():
    validation, test = create_folds(COHORT, "split")
    assert (validation.name, test.name) == ("validation", "test")
    assert validation.training_subjects == test.training_subjects
    assert [
        len(get_patients(subjects))
        for subjects in (test.training_subjects, validation.test_subjects, test.test_subjects)
    ] == [20, 10, 10]
    assert not get_patients(validation.test_subjects) & get_patients(test.test_subjects)


def test_folds_are_stratified_by_site_and_independent_of_order():
    cohort_folds, reversed_folds = (
        create_folds(COHORT.subset(COHORT.subjects[::step]), 5) for step in (1, -1)
    )
    assert [set(fold.test_subjects) for fold in cohort_folds] == [
        set(fold.test_subjects) for fold in reversed_folds
    ]
    assert all(7 <= sum(subject.site == "A" for subject in fold.test_subjects) <= 9 for fold in cohort_folds)


@pytest.mark.parametrize(
    ("folds", "subjects", "message"),
    [
        ("1", slice(None), "2 or more"),
        ("five", slice(None), "site, loo or split"),
        ("9" * 12, slice(None), "more patients than 40"),
        ("loo", slice(2), "more patients than 1"),
        ("split", slice(6), "more patients than 3"),
        ("site", slice(2, 4), "two sites"),
        ("site", slice(2), "Every patient"),
    ],
)
def test_create_folds_rejects_impossible_request(folds, subjects, message):
    with pytest.raises(UsageError, match=message):
        create_folds(COHORT.subset(COHORT.subjects[subjects]), folds)


def test_leakage_check_allows_only_training_subjects_in_atlas():
    folds = create_folds(COHORT, "split")
    check_atlas_leakage(
        COHORT, folds, ["unrelated", *(subject.name for subject in folds[0].training_subjects)]
    )
    with pytest.raises(UsageError, match="built from 2 of the test subjects"):
        check_atlas_leakage(COHORT, folds, [folds[1].test_subjects[0].name])
