import threading

import pytest

from chunkseg import Subject, UsageError
from chunkseg.errors import CorruptCacheError, SubjectError
from chunkseg.execution.context import open_context
from chunkseg.execution.scheduling import iterate_subjects, map_subjects

SUBJECTS = [Subject(f"s{index}", {}) for index in range(10_000)]


def test_iterate_subjects_bounds_concurrency():
    started_subjects = []
    with open_context(len(SUBJECTS), scheduler="threads", workers=2) as context:
        results = iterate_subjects(context, None, SUBJECTS, started_subjects.append)
        next(results)
        assert len(started_subjects) <= 4


def test_failure_affects_only_its_subject():
    errors = {
        "s0": SubjectError("the scan is blank."),
        "s1": MemoryError("8 GiB"),
        "s2": CorruptCacheError("step-1/key"),
    }

    def process_subject(subject):
        if subject.name in errors:
            raise errors[subject.name]
        return subject.name

    with open_context(1) as context:
        blank, large, corrupt, valid = map_subjects(context, None, SUBJECTS[:4], process_subject)
    assert (blank.failure, large.failure) == ("the scan is blank.", "MemoryError: 8 GiB")
    assert "corrupt after every rebuild" in corrupt.failure
    assert (valid.value, valid.failure) == ("s3", "")


def test_only_console_shows_path_of_failure(capsys):
    def process_subject(subject):
        raise SubjectError(f"{subject.scans['t1']} is truncated.")

    with open_context(1) as context:
        (result,) = map_subjects(context, None, [Subject("a", {"t1": "/Doe/t1.nii"})], process_subject)
    assert result.failure == "its t1 is truncated."
    assert "a: /Doe/t1.nii is truncated." in capsys.readouterr().err


def test_no_subject_thread_outlives_its_context():
    barrier, finished_names = threading.Barrier(2), []

    def process_subject(subject):
        barrier.wait(60)
        if subject.name == "s0":
            raise UsageError("stop")
        try:
            while True:
                context.run_task("wait", threading.Event().wait, 0.01)
        finally:
            threading.Event().wait(0.2)
            finished_names.append(subject.name)

    with pytest.raises(UsageError, match="stop"), open_context(1) as context:
        map_subjects(context, None, SUBJECTS[:2], process_subject)
    assert finished_names == ["s1"]
