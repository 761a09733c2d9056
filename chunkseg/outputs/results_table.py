"""results.csv, which users also edit in spreadsheets."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.io.csv_tables import read_table_text, unescape_cell
from chunkseg.io.registry import get_scan_suffix
from chunkseg.outputs.result_rows import Row

TABLE_FILE = "results.csv"
ABSOLUTE_PATH_PATTERN = re.compile(r"~?/\S|[A-Za-z]:[\\/]|\\\\")
PENDING_CELLS = {"status": "skipped", "reason": "it is yet to be segmented.", "labels": ""}


def read_results_table(path: Path) -> list[Row]:
    """Read a table with the column `subject`, also after a spreadsheet has changed its delimiter.

    Raises
    ------
    UsageError
        If the file is not UTF-8, or has rows but no column `subject`.
    """
    text = read_table_text(path)
    for delimiter in ",;\t":
        header, *records = [*csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)] or [[]]
        if "subject" in header or not text.strip():
            columns, padding = [unescape_cell(name) for name in header], [""] * len(header)
            padded_records = (record + padding for record in records if any(record))
            return [dict(zip(columns, map(unescape_cell, record), strict=False)) for record in padded_records]
    raise UsageError(f"{path} has no column `subject` in its first line. Repeat `chunkseg segment`.")


def get_cohort_cells(subject: Subject) -> Row:
    """Return the cells that `subject` brings from its cohort. A cell that is a file path is left empty."""
    metadata = {name: "" if _is_path(cell, subject) else cell for name, cell in subject.metadata.items()}
    return {"site": subject.site, "patient": subject.patient} | metadata


def merge_table_rows(
    result_rows: Mapping[str, Row | None],
    cohort_cells: Mapping[str, Row],
    previous_rows: Sequence[Row],
    previous_columns: Mapping[str, Sequence[str]],
) -> tuple[list[Row], dict[str, list[str]]]:
    """Combine the results, the cohort's columns and the columns that the user added to the table.

    Parameters
    ----------
    result_rows : mapping of str to dict or None
        Each listed subject's row from the journal, in order. A subject with None is yet to be segmented,
        and has a row only if that preserves a cell of the user's.
    cohort_cells : mapping of str to dict
        The `get_cohort_cells` of the subjects of the current command. Others keep those in `previous_rows`.
    previous_rows : sequence of dict
        The table that is being replaced.
    previous_columns : mapping of str to sequence of str
        The columns that this function returned for `previous_rows`. Any other is the user's.

    Returns
    -------
    rows : list of dict
        All with the same keys.
    columns : dict of str to list of str
        The names of the columns that come from the `results`, and from the `cohort`.
    """
    finished_rows = [row for row in result_rows.values() if row]
    # The longest row has the columns in their proper order.
    result_columns = _list_columns([max(finished_rows, key=len, default={}), *finished_rows])
    result_columns = list(dict.fromkeys(["subject", *PENDING_CELLS, *result_columns, "corrected"]))
    previous_by_name = {row["subject"]: row for row in previous_rows}
    # A spreadsheet turns the subject 007 into 7, but leaves the path of its labels intact.
    previous_by_labels = {row["labels"]: row for row in previous_rows if row.get("labels")}
    written_columns = {*previous_columns["results"], *previous_columns["cohort"], *result_columns}

    rows, all_cohort_cells, all_user_cells = [], [], []
    for name, result_row in result_rows.items():
        labels_path = f"{Subject(name, {}).directory_name}/labels.nii.gz"
        previous_row = previous_by_labels.get(labels_path) or previous_by_name.get(name, {})
        user_cells = {column: cell for column, cell in previous_row.items() if column not in written_columns}
        if result_row is None and not any(user_cells.values()):
            continue
        if name in cohort_cells:
            cells = {
                f"cohort_{column}" if column in result_columns else column: cell
                for column, cell in cohort_cells[name].items()
            }
        else:
            cells = {column: previous_row.get(column, "") for column in previous_columns["cohort"]}
        rows.append(
            user_cells | cells | {"corrected": False} | (result_row or PENDING_CELLS) | {"subject": name}
        )
        all_cohort_cells.append(cells)
        all_user_cells.append(user_cells)

    cohort_columns = _list_columns(all_cohort_cells)
    empty_row = dict.fromkeys([*result_columns, *cohort_columns, *_list_columns(all_user_cells)])
    return [empty_row | row for row in rows], {"results": result_columns, "cohort": cohort_columns}


def read_previous_rows(path: Path) -> list[Row]:
    """Like `read_results_table`, but return no rows for an absent or unreadable table."""
    try:
        return read_results_table(path) if path.is_file() else []
    except (UsageError, csv.Error) as error:
        log_message(f"Columns that were added to {path.name} cannot be carried over: {error}")
        return []


def _list_columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _is_path(cell: str, subject: Subject) -> bool:
    is_part_of_source = "/" in cell and any(cell in source for source in subject.scans.values())
    return bool(is_part_of_source or get_scan_suffix(cell) or ABSOLUTE_PATH_PATTERN.match(cell))
