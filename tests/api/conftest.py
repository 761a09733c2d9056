import csv

import pytest


@pytest.fixture
def write_cohort_table(tmp_path):
    """`write_cohort_table({"a": {"t1": path}})` writes a cohort table."""

    def write_table(subjects, name="cohort.csv"):
        columns = dict.fromkeys(column for scans in subjects.values() for column in scans)
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["subject", *columns])
            writer.writeheader()
            writer.writerows({"subject": subject, **scans} for subject, scans in subjects.items())
        return tmp_path / name

    return write_table


@pytest.fixture
def phantom_scan_paths(held_out_cohorts):
    """The files of head-4, by column."""
    return {path.name.split(".")[0]: path for path in (held_out_cohorts["skull"].parent / "head-4").iterdir()}
