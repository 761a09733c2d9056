"""Reading a table of subjects, in the forms in which spreadsheets save it."""

import csv
import io
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from chunkseg.errors import UsageError
from chunkseg.io.csv_tables import read_table_text, unescape_cell

DELIMITERS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")

RowsByLine = dict[int, dict[str, str]]


@dataclass(frozen=True)
class Spreadsheet:
    """The content of a CSV file with the column `subject`.

    Attributes
    ----------
    columns : list of str
        The resolved names. A column without a name has an empty one.
    rows : dict of int to dict
        The stripped cells of each row that is not empty, by its line number.
    has_unnamed_cells : bool
        Whether there is text above the header, or in a column without a name.
    """

    columns: list[str]
    rows: RowsByLine
    has_unnamed_cells: bool


def read_spreadsheet(path: Path, resolve_column: Callable[[str], str], header_help: str) -> Spreadsheet:
    """Read the CSV file `path`, with any delimiter, title lines, empty rows and repeated headers.

    Parameters
    ----------
    path : Path
    resolve_column : callable
        Maps a stripped, lower-case cell of the header to the column's name.
    header_help : str
        Completes the message "has no column `subject`".

    Raises
    ------
    UsageError
        If the table is malformed or ambiguous.
    """
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise UsageError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')

    def resolve_columns(cells: list[str]) -> list[str]:
        return [resolve_column(unescape_cell(cell.strip()).lower()) for cell in cells]

    lines = list(io.StringIO(read_table_text(path), newline=""))
    if (header := _find_header(lines, resolve_columns)) is None:
        raise UsageError(f"{path} has no column `subject` {header_help}")
    columns = header.columns
    if repeated := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise UsageError(f"{path} has two columns named {repeated[0]!r}. Remove or rename one.")
    has_unnamed_cells = any(line.strip(DELIMITERS + ' "\r\n') for line in lines[: header.line_index])
    unnamed_indices = [index for index, column in enumerate(columns) if not column]
    # An unclosed quote consumes the empty line that is appended here, and is detected by that.
    body = [*lines[header.line_index + 1 :], "\n"]
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    rows: RowsByLine = {}
    first_line = line = header.line_index + 2
    try:
        for raw_cells in reader:
            if raw_cells and reader.line_num == len(body):
                raise csv.Error("a cell never ends")
            cells = [unescape_cell(cell.strip()) for cell in raw_cells] + [""] * len(columns)
            if any(cells[len(columns) :]):
                raise UsageError(
                    f"{path}, line {line}, has more cells than the header has names. "
                    f"Put quotes around a cell that contains {header.delimiter!r}."
                )
            if any(cells) and resolve_columns(cells[:2]) != columns[:2]:
                rows[line] = dict(zip(columns, cells, strict=False))
                has_unnamed_cells |= any(cells[index] for index in unnamed_indices)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}, is not CSV ({error}). Look for an unclosed quote.") from None
    return Spreadsheet(columns, rows, has_unnamed_cells)


@dataclass(frozen=True)
class _Header:
    line_index: int
    delimiter: str
    columns: list[str]


def _find_header(lines: list[str], resolve_columns: Callable[[list[str]], list[str]]) -> _Header | None:
    """Find the first line that has a cell `subject` and another cell."""
    for line_index, line in enumerate(lines):
        if "subject" not in line.lower():
            continue
        for delimiter in DELIMITERS:
            columns = resolve_columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if "subject" in columns and len(columns) > 1:
                return _Header(line_index, delimiter, columns)
    return None
