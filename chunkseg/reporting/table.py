"""Result rows, parsed into text columns and numeric columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

Row = Mapping[str, object]

# These are never parsed as numbers, so a subject "007" keeps its zeros.
TEXT_COLUMNS = ("recipe", "subject", "patient", "site", "status", "reason", "labels")
STATUSES = ("failed", "check", "ok")  # worst first
# By priority. The sign is 1 if higher is better.
SORT_METRICS = {"dice": 1, "estimated_dice": 1, "uncertainty": -1, "alignment": 1}


@dataclass(frozen=True, eq=False)
class ReportTable:
    """A table by columns.

    Attributes
    ----------
    text : dict of str to list of str
        Every column, formatted for display.
    numbers : dict of str to ndarray
        The numeric columns, with NaN for an empty cell.
    row_count : int
    """

    text: dict[str, list[str]]
    numbers: dict[str, np.ndarray]
    row_count: int

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Self:
        """Create a table with the union of the columns of `rows`, in order of first appearance."""
        text, numbers = {}, {}
        for column in dict.fromkeys(column for row in rows for column in row):
            cells = [_format_cell(row.get(column)) for row in rows]
            values = None if column in TEXT_COLUMNS else _parse_numbers(cells)
            if values is not None:
                numbers[column] = values
                cells = format_numbers(values, reference_values=values)
            text[column] = cells
        return cls(text, numbers, len(rows))

    def sort_columns(self, ranks: Mapping[str, int]) -> Self:
        """Return a copy with the columns in ascending order of `ranks`. The default rank is 0."""
        columns = sorted(self.text, key=lambda column: ranks.get(column, 0))
        return replace(self, text={column: self.text[column] for column in columns})

    def get_column(self, name: str) -> list[str]:
        """Return the formatted cells of the column `name`, or empty cells if there is no such column."""
        return self.text.get(name, [""] * self.row_count)

    def get_row_cells(self) -> list[tuple[str, ...]]:
        """Return the formatted cells, row by row."""
        return list(zip(*self.text.values(), strict=True))

    def group_rows(self, *columns: str) -> dict[tuple[str, ...], list[int]]:
        """Group the row indices by their values in `columns`, in order of first appearance."""
        groups: dict[tuple[str, ...], list[int]] = {}
        for row_index, key in enumerate(zip(*map(self.get_column, columns), strict=True)):
            groups.setdefault(key, []).append(row_index)
        return groups

    def order_worst_first(self) -> list[int]:
        """Sort the row indices by `compute_rank_key`."""
        metrics = [metric for metric in SORT_METRICS if metric in self.numbers]
        keys = [
            compute_rank_key({"status": status} | {metric: self.numbers[metric][index] for metric in metrics})
            for index, status in enumerate(self.get_column("status"))
        ]
        return sorted(range(self.row_count), key=keys.__getitem__)


def compute_rank_key(row: Row) -> tuple[float, ...]:
    """Return the key that sorts rows worst first: by status, then by `SORT_METRICS`.

    A missing value ranks as the worst, so a metric that no row has leaves the order to the next.
    """
    status = row.get("status")
    key: list[float] = [STATUSES.index(status) if status in STATUSES else len(STATUSES)]
    for metric, sign in SORT_METRICS.items():
        try:
            key.append(sign * float(_format_cell(row.get(metric))))
        except ValueError:
            key.append(-math.inf)
    return tuple(key)


def format_numbers(values: np.ndarray, reference_values: np.ndarray) -> list[str]:
    """Format numbers with a common number of decimals, so that they align.

    Parameters
    ----------
    values : ndarray
        NaN becomes an empty string.
    reference_values : ndarray
        The decimals give their median three significant digits. If both arrays hold only integers, there
        are no decimals.

    Returns
    -------
    list of str
    """
    magnitudes = np.abs(reference_values[np.isfinite(reference_values) & (reference_values != 0)])
    has_fractions = (magnitudes % 1).any() or (values[np.isfinite(values)] % 1).any()
    decimal_count = max(1, 3 - math.ceil(math.log10(np.median(magnitudes)))) if has_fractions else 0
    return ["" if math.isnan(value) else f"{value:.{decimal_count}f}" for value in values]


def _format_cell(value: object) -> str:
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else str(value)


def _parse_numbers(cells: list[str]) -> np.ndarray | None:
    """Parse `cells` as floats, with NaN for an empty one. Return None if any is not a number."""
    try:
        return np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return None
