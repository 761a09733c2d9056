"""CSV files that chunkseg writes and that users open in spreadsheets."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from chunkseg.errors import UsageError
from chunkseg.io.atomic_write import write_file_atomically

# Text that a spreadsheet would evaluate unless an apostrophe precedes it. Signed numbers are harmless.
FORMULA_PATTERN = re.compile(r"'*(?![-+](\d+\.?\d*(e[-+]?\d+)?|inf)\Z)\s*[-+=@]")


def write_table(path: str | Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows` to the CSV file `path` atomically.

    Parameters
    ----------
    path : str or Path
        The file to create or replace.
    rows : sequence of mappings
        The header is the union of their keys. None and NaN become empty cells, floats keep six significant
        digits, and text that a spreadsheet would evaluate gets a leading apostrophe.
    """
    columns = list(dict.fromkeys(column for row in rows for column in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)
    with write_file_atomically(path) as file:
        file.write(buffer.getvalue().encode(errors="backslashreplace"))


def read_table(path: str | Path) -> list[dict[str, str]]:
    """Read a file of `write_table`.

    Parameters
    ----------
    path : str or Path
        The CSV file.

    Returns
    -------
    list of dict of str to str
        The cells of each row by column name, without escaping.
    """
    reader = csv.reader(io.StringIO(read_table_text(Path(path)), newline=""))
    columns = [unescape_cell(column) for column in next(reader, [])]
    padding = [""] * len(columns)
    return [dict(zip(columns, map(unescape_cell, row + padding), strict=False)) for row in reader if row]


def read_table_text(path: Path) -> str:
    """Decode the file `path` as UTF-8, with or without a byte order mark.

    Raises
    ------
    UsageError
        If the file is unreadable or has another encoding.
    """
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `write_table` put before a formula-like `cell`."""
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell


def _format_cell(value: object) -> str:
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else repr(float(f"{value:.6g}")).removesuffix(".0")
    text = "" if value is None else str(value)
    return f"'{text}" if FORMULA_PATTERN.match(text) else text
