"""Reading a cohort table, in the forms in which spreadsheets save it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from chunkseg.cohorts.cohort import Cohort, Subject
from chunkseg.cohorts.column_names import RESERVED_COLUMNS, STANDARD_SCAN_COLUMNS, resolve_column_name
from chunkseg.cohorts.label_schemes import UNKNOWN_SCHEME
from chunkseg.errors import UsageError
from chunkseg.io.registry import get_scan_suffix
from chunkseg.io.spreadsheets import RowsByLine, read_spreadsheet

MISSING_VALUES = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null"}
SUMMARY_ROW_PATTERN = re.compile(r"\W*|#.*|(grand )?totals?:?|sum|count|mean|average", re.IGNORECASE)
SAMPLED_CELL_COUNT = 20
HEADER_HELP = "beside columns of scans. Start it like: subject,t1,ct"


def read_cohort_table(path: Path) -> Cohort:
    """Read the cohort table at `path`. Relative sources are resolved against its directory.

    Raises
    ------
    UsageError
        If the table is malformed or ambiguous.
    """
    rows = read_spreadsheet(path, _resolve_alias, HEADER_HELP).rows
    directory = str(path.absolute().parent)
    columns = list(next(iter(rows.values()), {}))
    scan_columns = [column for column in columns if _is_scan_column(column, rows, directory)]
    metadata_columns = [column for column in columns if column not in ("", *scan_columns, *RESERVED_COLUMNS)]
    # "P1" and "p1" are one patient, who must not be split between folds. The first spelling is kept.
    site_by_key: dict[str, str] = {}
    patient_by_key: dict[str, str] = {}
    subjects = []
    for line, row in rows.items():
        name = row["subject"]
        scans = {
            column: _resolve_source(row[column], directory)
            for column in scan_columns
            if _get_value(row, column)
        }
        if not scans and SUMMARY_ROW_PATTERN.fullmatch(name):
            continue
        if not name:
            raise UsageError(f"{path}, line {line}, has scans but no subject. Give it a name.")
        site, patient = row.get("site", ""), _get_value(row, "patient")
        subject = Subject(
            name,
            scans,
            site=site_by_key.setdefault(site.casefold(), site),
            patient=patient_by_key.setdefault(patient.casefold(), patient),
            line=line,
            metadata={column: row[column] for column in metadata_columns},
            label_scheme=_get_value(row, "label_scheme").lower() or None,
        )
        subjects.append(subject)
    if not subjects:
        raise UsageError(f"{path} has no subjects. Add a row for each below the header.")
    return _create_cohort(subjects, path)


def _create_cohort(subjects: list[Subject], path: Path) -> Cohort:
    """A single label scheme applies to every row, including those that leave the cell empty."""
    schemes = {subject.label_scheme for subject in subjects if subject.label_scheme}
    if len(schemes) > 1:
        return Cohort(tuple(subjects), path, UNKNOWN_SCHEME)
    subjects = [
        replace(subject, label_scheme=None) if subject.label_scheme else subject for subject in subjects
    ]
    return Cohort(tuple(subjects), path, next(iter(schemes), None))


def _resolve_alias(name: str) -> str:
    """Resolve aliases, or else an optional scan under a name such as `T2-FLAIR` would be silently unused."""
    if re.fullmatch(r"label[-_ ]?scheme", name):
        return "label_scheme"
    return resolve_column_name(name) or name


def _get_value(row: dict[str, str], column: str) -> str:
    cell = row.get(column, "")
    return "" if cell.lower() in MISSING_VALUES else cell


def _is_scan_column(column: str, rows: RowsByLine, directory: str) -> bool:
    """A column with a non-standard name holds scans if most of its first cells name one."""
    if column in ("", *RESERVED_COLUMNS, *STANDARD_SCAN_COLUMNS):
        return column in STANDARD_SCAN_COLUMNS
    cells = [row[column] for row in rows.values() if _get_value(row, column)][:SAMPLED_CELL_COUNT]
    scan_count = sum(_is_scan_cell(cell, directory) for cell in cells)
    return 2 * scan_count > len(cells)


def _is_scan_cell(cell: str, directory: str) -> bool:
    path = re.sub(r"#[\w.?]*$", "", cell)
    if get_scan_suffix(cell) or get_scan_suffix(path):
        return True
    has_separator = "/" in path or "\\" in path
    # Path.is_dir raises for a note that is too long to be a file name.
    return has_separator and os.path.isdir(_resolve_source(path, directory))  # noqa: PTH112


def _resolve_source(cell: str, directory: str) -> str:
    # pathlib would take most of the time for a long table.
    path = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
    joined = os.path.join(directory, path)  # noqa: PTH118
    return joined if ".." in joined else os.path.normpath(joined)  # ".." may follow a symbolic link
