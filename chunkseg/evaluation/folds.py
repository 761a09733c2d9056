"""Division of a cohort into training and test subjects. A patient is never in both."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from chunkseg.cohorts import Cohort, Subject
from chunkseg.errors import UsageError
from chunkseg.storage.serialisation import compute_hash

VALIDATION_FOLD = "validation"
SPLIT_PATTERN = ("training", "test", "training", VALIDATION_FOLD)  # Sjölund et al.: 20, 10 and 10 patients


@dataclass(frozen=True)
class Fold:
    name: str
    training_subjects: Sequence[Subject]
    test_subjects: Sequence[Subject]


def create_folds(cohort: Cohort, folds: str | int) -> list[Fold]:
    """Divide `cohort`. `folds` is a number, "site", "loo" (leave one patient out) or "split"."""
    patients, folds = _order_patients(cohort), str(folds)
    if folds == "site":
        return _create_site_folds(cohort)
    if folds == "split":
        _require_patients(patients, len(SPLIT_PATTERN), folds)
        groups = _assign_round_robin(cohort, patients, SPLIT_PATTERN)
        return [Fold(name, groups["training"], groups[name]) for name in (VALIDATION_FOLD, "test")]
    if folds == "loo":
        fold_count = max(len(patients), 2)
    elif not folds.isdecimal() or (fold_count := int(folds)) < 2:
        raise UsageError(f"folds (--folds) must be a number of 2 or more, site, loo or split, got {folds!r}.")
    _require_patients(patients, fold_count, folds)
    groups = _assign_round_robin(cohort, patients, [str(index + 1) for index in range(fold_count)])
    return [_create_fold(cohort, name, test_subjects) for name, test_subjects in groups.items()]


def check_atlas_leakage(cohort: Cohort, folds: Sequence[Fold], atlas_subjects: Container[str]) -> None:
    """Raise `UsageError` if the atlas was built from a patient of any test subject."""
    atlas_patients = {
        subject.patient
        for subject in cohort
        if subject.name in atlas_subjects or subject.patient in atlas_subjects
    }
    test_subjects = [subject for fold in folds for subject in fold.test_subjects]
    if leaked_names := [subject.name for subject in test_subjects if subject.patient in atlas_patients]:
        raise UsageError(
            f"The atlas was built from {len(leaked_names)} of the test subjects, such as {leaked_names[0]}. "
            "Omit --atlas, so that each fold builds its own, or give one that was built from other patients."
        )


def _order_patients(cohort: Cohort) -> list[str]:
    """Sort by site and then by hash, so that folds are stratified and independent of the table's order."""
    subjects = sorted(cohort, key=lambda subject: (subject.site, compute_hash(subject.patient)))
    return list(dict.fromkeys(subject.patient for subject in subjects))


def _require_patients(patients: Sequence[str], min_count: int, folds: str) -> None:
    if len(patients) < min_count:
        raise UsageError(
            f"--folds {folds} needs more patients than {len(patients)}. Add some, or use fewer folds."
        )


def _assign_round_robin(
    cohort: Cohort, patients: Sequence[str], group_names: Sequence[str]
) -> dict[str, list[Subject]]:
    group_by_patient = {
        patient: group_names[index % len(group_names)] for index, patient in enumerate(patients)
    }
    groups: dict[str, list[Subject]] = {name: [] for name in group_names}
    for subject in cohort:
        groups[group_by_patient[subject.patient]].append(subject)
    return groups


def _create_site_folds(cohort: Cohort) -> list[Fold]:
    sites = sorted({subject.site for subject in cohort})
    if len(sites) < 2 or "" in sites:
        raise UsageError("--folds site needs two sites or more, and one for each subject. Fill in `site`.")
    return [
        _create_fold(cohort, site, [subject for subject in cohort if subject.site == site]) for site in sites
    ]


def _create_fold(cohort: Cohort, name: str, test_subjects: Sequence[Subject]) -> Fold:
    test_patients = {subject.patient for subject in test_subjects}
    training_subjects = [subject for subject in cohort if subject.patient not in test_patients]
    if not training_subjects:
        raise UsageError(f"Every patient has a scan in the fold {name}. Choose other --folds.")
    return Fold(name, training_subjects, test_subjects)
