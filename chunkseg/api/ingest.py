"""`chunkseg ingest`."""

from functools import partial
from pathlib import Path
from typing import Unpack

from chunkseg.api.results import CohortLike, Results, resolve_cohort
from chunkseg.cohorts import Cohort, Subject, read_cohort
from chunkseg.console import log_message
from chunkseg.errors import SubjectError, UsageError
from chunkseg.execution.context import ExecutionContext, ExecutionOptions, open_context
from chunkseg.execution.scheduling import map_subjects
from chunkseg.geometry import Grid
from chunkseg.outputs.result_rows import create_status_row
from chunkseg.preprocessing.ground_truth import check_hounsfield_units, pad_label_image
from chunkseg.preprocessing.ingestion import ingest_scan
from chunkseg.storage.volume import Pyramid

MAX_LOGGED_SUBJECTS = 12


def ingest(
    cohort: CohortLike,
    *,
    table: str | Path | None = None,
    labels: str | None = None,
    **options: Unpack[ExecutionOptions],
) -> Results:
    """Convert a cohort's scans to OME-Zarr in the workspace, and check them.

    Parameters
    ----------
    cohort : str, Path or Cohort
        A table, or a directory in a known layout.
    table : str or Path, optional
        A new CSV file in which to list the subjects and their scans, for editing.
    labels : str, optional
        The label scheme of the cohort's label images.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`.

    Returns
    -------
    Results
        Each subject's status, and the URL of each scan's store under the scan's column.
    """
    cohort = resolve_cohort(cohort, labels)
    _log_column_counts(cohort)
    if table:
        _write_cohort_table(cohort, Path(table))
    with open_context(len(cohort), **options) as context:
        results = map_subjects(context, "Ingesting", cohort.subjects, partial(_ingest_subject, context))
    _log_scans(cohort, {result.subject: result.value for result in results if result.value})
    rows = []
    for result in results:
        store_urls = {column: _get_group_url(pyramid) for column, pyramid in (result.value or {}).items()}
        rows.append(create_status_row(result.subject.name, result.failure) | store_urls)
    return Results(rows)


def _ingest_subject(context: ExecutionContext, subject: Subject) -> dict[str, Pyramid]:
    if not subject.scans:
        raise SubjectError("no scan was found for it. Give the paths of its scans in a table.")
    pyramids = {column: ingest_scan(context, subject, column, verify=True) for column in subject.scans}
    if "label" in pyramids and "t1" in pyramids:
        pad_label_image(context, pyramids["label"], pyramids["t1"].grid, "t1")
    if "ct" in pyramids:
        context.run_task("check-ct", _check_ct_units, pyramids["ct"])
    return pyramids


def _check_ct_units(ct: Pyramid) -> None:
    check_hounsfield_units(ct.levels[-1].load().array)


def _get_group_url(pyramid: Pyramid) -> str:
    group_url, _ = pyramid.levels[0].url.rsplit("/", 1)
    return group_url


def _write_cohort_table(cohort: Cohort, path: Path) -> None:
    """An existing table of the same scans is accepted, so that the command can be repeated."""
    if not path.exists():
        cohort.write(path)
        return
    try:
        existing_scans = {subject.name: subject.scans for subject in read_cohort(path)}
    except UsageError:
        existing_scans = {}
    if existing_scans != {subject.name: subject.scans for subject in cohort}:
        raise UsageError(f"{path} exists. Give --table a new name.")


def _log_column_counts(cohort: Cohort) -> None:
    counts = [f"{sum(column in subject.scans for subject in cohort)} {column}" for column in cohort.columns]
    noun = "subject" if len(cohort) == 1 else "subjects"
    log_message(f"Found {len(cohort)} {noun}: {', '.join(counts) or 'no scans'}.")


def _log_scans(cohort: Cohort, pyramids_by_subject: dict[Subject, dict[str, Pyramid]]) -> None:
    """Show which file fills which column. For a directory that is inferred, and the user must check it."""
    source = (cohort.source or Path()).absolute()
    root = f"{source if source.is_dir() else source.parent}/"
    label_values: set[int] = set()
    for index, (subject, pyramids) in enumerate(pyramids_by_subject.items()):
        label_values.update(value for pyramid in pyramids.values() for value in pyramid.label_values)
        if index < MAX_LOGGED_SUBJECTS:
            log_message(subject.name)
            for column, pyramid in pyramids.items():
                relative_source = subject.scans[column].removeprefix(root)
                log_message(f"  {column:6} {_format_grid(pyramid.grid):40} {relative_source}")
    if len(pyramids_by_subject) > MAX_LOGGED_SUBJECTS:
        log_message(f"and {len(pyramids_by_subject) - MAX_LOGGED_SUBJECTS} more, which --table lists.")
    if label_values:
        scheme = f", in the scheme {cohort.labels}" if cohort.labels else ""
        log_message(f"The labels are {', '.join(map(str, sorted(label_values)))}{scheme}.")


def _format_grid(grid: Grid) -> str:
    shape = "×".join(map(str, grid.shape[::-1]))
    spacing = "×".join(f"{spacing_mm:.3g}" for spacing_mm in grid.spacing[::-1])
    return f"{shape} voxels of {spacing} mm"
