import pickle
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chunkseg.cohorts import Cohort, Subject, read_cohort
from chunkseg.cohorts.cohort import _format_source


def test_write_round_trips_through_read_cohort(tmp_path):
    subjects = [
        Subject(name, {"t1": f"{tmp_path}/x/{index}.nii", "ct": "/far/away#2"}, "@site", "p", index + 2)
        for index, name in enumerate(["007", "=1+1", "../x", "<b>", 'a,"b"', "NA"])
    ]
    Cohort(tuple(subjects), labels="decathlon").write(tmp_path / "cohort.csv")
    assert read_cohort(tmp_path) == Cohort(tuple(subjects), tmp_path / "cohort.csv", "decathlon")
    assert pickle.loads(pickle.dumps(subjects)) == subjects


@pytest.mark.parametrize("name", ["007", "sub-01_ses-2", "UPENN-GBM-00003_11", "Müller 2", "a.b"])
def test_directory_name_keeps_safe_name(name):
    assert Subject(name, {}).directory_name == name


@given(st.sets(st.text(min_size=1)))
def test_directory_names_are_safe_and_distinct(names):
    names |= {"..", ".", "../x", "_x", "x", "x.", "a/b", "a\\b", "a_b", "NUL", "results.csv", "é" * 300}
    directory_names = {Subject(name, {}).directory_name for name in names}
    assert len(directory_names) == len(names) and not directory_names & {"NUL", "results.csv"}
    for directory in directory_names:
        assert not set(directory) & set('/\\<>:"|?*\0\n') and directory.strip(". ") == directory
        assert 0 < len(directory.encode()) < 200


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"C:\study\sub-01\t1.nii.gz", "sub-01/t1.nii.gz"),
        (r"c:\Study\p1#2", "./p1#2"),
        (r"C:\study2\t1.nii", r"C:\study2\t1.nii"),
        (r"\\server\share\t1.nii", r"\\server\share\t1.nii"),
    ],
)
def test_format_source_handles_windows_paths(source, expected):
    assert _format_source(source, PureWindowsPath(r"C:\study")) == expected
