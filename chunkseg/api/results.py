"""The return value of the commands, and the resolution of their `cohort` argument."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from chunkseg.cohorts import Cohort, read_cohort
from chunkseg.outputs.result_rows import Row

CohortLike = str | Path | Cohort


@dataclass(frozen=True)
class Results:
    """The outcome of a command. It iterates over `rows`, and can be passed wherever a path is expected.

    Attributes
    ----------
    rows : sequence of dict
        One row per subject. ``pandas.DataFrame(results.rows)`` works.
    path : Path or None
        What the command wrote.
    """

    rows: Sequence[Row]
    path: Path | None = None

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __fspath__(self) -> str:
        if self.path is None:
            raise TypeError("these results have no path, as their command wrote no directory")
        return str(self.path)

    @property
    def failed(self) -> list[Row]:
        """The rows whose status is `failed`."""
        return [row for row in self.rows if row.get("status") == "failed"]

    def mean(self, column: str, **filters: Any) -> float:
        """Return the mean of a column, such as ``mean("dice", site="A")``.

        Parameters
        ----------
        column : str
            Rows without a value in this column are ignored.
        **filters
            The values that a row must have in other columns.
        """
        selected_rows = (row for row in self.rows if filters.items() <= row.items())
        return fmean(row[column] for row in selected_rows if row.get(column) is not None)

    def __str__(self) -> str:
        """Return the summary that the command line prints."""
        scored_rows = (row for row in self if "recipe" in row and isinstance(row.get("dice"), Real))
        lines = []
        for recipe, row_count in Counter(row["recipe"] for row in scored_rows).items():
            means = (
                f"{name} {self.mean(name.lower(), recipe=recipe):.3f}" for name in ("Dice", "Jaccard", "MCC")
            )
            suffix = f" (means of {row_count})" if row_count > 1 else ""
            lines.append(f"{recipe}: {', '.join(means)}{suffix}")
        status_counts = Counter(row["status"] for row in self)
        totals = ", ".join(
            f"{count} {status}" for status, count in sorted(status_counts.items(), reverse=True)
        )
        lines.append(f"{totals}. See {self.path}" if self.path else f"{totals}.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from chunkseg.reporting.html_report import render_table_html

        return render_table_html(self.rows)


def resolve_cohort(cohort: CohortLike, labels: str | None = None) -> Cohort:
    """Return `cohort`, read from disk if it is a path, with the label scheme `labels` if that is given."""
    if not isinstance(cohort, Cohort):
        return read_cohort(cohort, labels)
    return replace(cohort, labels=labels or cohort.labels)
