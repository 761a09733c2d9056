"""Reading a cohort from a table or a directory."""

import importlib
import os
from dataclasses import replace
from pathlib import Path

from chunkseg.cohorts.choices import report_choices
from chunkseg.cohorts.cohort import Cohort
from chunkseg.cohorts.label_schemes import parse_label_scheme
from chunkseg.cohorts.table_reader import read_cohort_table
from chunkseg.errors import UsageError
from chunkseg.io.registry import get_scan_suffix

LAYOUTS = ("nnunet", "bids", "case_directories", "dicom")  # the last is the slowest: it reads every header


def read_cohort(path: str | Path, labels: str | None = None) -> Cohort:
    """Read a cohort.

    For a directory, the series and files that were chosen and passed over are printed to standard error.

    Parameters
    ----------
    path : str or Path
        A CSV table, a directory with a ``cohort.csv``, or a directory in a known layout.
    labels : str, optional
        The label scheme of all subjects. It overrides the one that the table or layout declares.

    Returns
    -------
    Cohort

    Raises
    ------
    UsageError
        If the table is invalid, the layout is unknown, or `labels` is no scheme.
    """
    path = Path(path)
    if labels is not None:
        parse_label_scheme(labels)
    if get_scan_suffix(path.name):
        raise UsageError(f"{path} is a scan. Give a table of subjects, or a directory of them.")
    table_path = path / "cohort.csv" if path.is_dir() else path
    if path.is_dir() and not table_path.exists():
        cohort = _read_directory(path)
        report_choices(cohort)
    else:
        cohort = read_cohort_table(table_path)
    return replace(cohort, labels=labels or cohort.labels)


def _read_directory(directory: Path) -> Cohort:
    root = Path(os.path.abspath(directory))  # noqa: PTH100 (resolves "." but not symbolic links)
    for layout in LAYOUTS:
        try:
            cohort = importlib.import_module(f"chunkseg.cohorts.layouts.{layout}").read_layout(root)
        except OSError as error:
            raise UsageError(f"{error.filename} cannot be read: {error.strerror}. Check the path.") from None
        if cohort is not None:
            return cohort
    raise UsageError(
        f"{directory} has no cohort.csv, and is not laid out as BIDS, BraTS, nnU-Net, the Decathlon, "
        "SynthRAD or DICOM by patient. List its scans in a table with the columns subject, t1 and so on."
    )
