"""review.csv as a file: its rows, and the subject and the decision that each one names."""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from chunkseg.errors import UsageError
from chunkseg.io.csv_tables import write_table
from chunkseg.io.ownership import back_up_file
from chunkseg.io.spreadsheets import read_spreadsheet

REVIEW_FILE = "review.csv"
REVIEW_COLUMNS = ("subject", "decision", "comment")
ACCEPTED, REJECTED = "accepted", "rejected"
DECISION_BY_WORD = {"": "", "accept": ACCEPTED, ACCEPTED: ACCEPTED, "reject": REJECTED, REJECTED: REJECTED}
COLUMN_BY_ALIAS = {"comments": "comment", "decisions": "decision"}
HEADER_HELP = "Start it like: subject,decision,comment"


@dataclass
class ReviewRow:
    """The cells of one row by column, and its line number, which is None until it has been read back."""

    cells: dict[str, str]
    line: int | None = None

    @property
    def decision(self) -> str | None:
        """`ACCEPTED`, `REJECTED`, an empty string, or None if the cell holds anything else."""
        return DECISION_BY_WORD.get(self.cells["decision"].lower())


@dataclass
class ReviewTable:
    """The rows of review.csv. Other columns, and rows of other subjects, are written back as they were.

    Attributes
    ----------
    path : Path
    rows : list of ReviewRow
    rows_by_subject : dict of str to list of ReviewRow
        The rows of each known subject.
    unmatched_rows : list of ReviewRow
        Those that name no known subject.
    needs_backup : bool
        Whether the file has text that `write` would drop.
    """

    path: Path
    rows: list[ReviewRow] = field(default_factory=list)
    rows_by_subject: dict[str, list[ReviewRow]] = field(default_factory=dict)
    unmatched_rows: list[ReviewRow] = field(default_factory=list)
    needs_backup: bool = False

    @classmethod
    def read(cls, path: Path, subject_names: Collection[str]) -> Self:
        """Read `path`, which may be absent or empty, and match its rows with `subject_names`.

        Raises
        ------
        UsageError
            If the file is not a table with the columns `subject` and `decision`.
        """
        if not path.exists() or not path.stat().st_size:
            return cls(path)
        sheet = read_spreadsheet(
            path, lambda name: COLUMN_BY_ALIAS.get(name, name), f"beside `decision`. {HEADER_HELP}"
        )
        if "decision" not in sheet.columns:
            raise UsageError(f"{path} has no column `decision`. {HEADER_HELP}")
        table = cls(path, needs_backup=sheet.has_unnamed_cells)
        names_by_key: dict[str, list[str]] = {}
        for name in subject_names:
            names_by_key.setdefault(_normalise_name(name), []).append(name)
        for line, cells in sheet.rows.items():
            named_cells = {column: cell for column, cell in cells.items() if column}
            row, name = ReviewRow(dict.fromkeys(REVIEW_COLUMNS, "") | named_cells, line), cells["subject"]
            matches = [name] if name in subject_names else names_by_key.get(_normalise_name(name), [])
            table.rows.append(row)
            if len(matches) == 1:
                table.rows_by_subject.setdefault(matches[0], []).append(row)
            else:
                table.unmatched_rows.append(row)
        return table

    def get_decision(self, name: str) -> str | None:
        """Return the decision on the subject `name`: empty if there is none, and None if it is unclear."""
        decisions = {row.decision for row in self.rows_by_subject.get(name, ())} - {""}
        return None if len(decisions) > 1 else next(iter(decisions), "")

    def get_comment(self, name: str) -> str:
        """Return the distinct comments on the subject `name`, one per line."""
        comments = dict.fromkeys(row.cells["comment"] for row in self.rows_by_subject.get(name, ()))
        return "\n".join(filter(None, comments))

    def describe_unclear_decision(self, name: str) -> str:
        """Return the cause and the remedy, for a subject whose `get_decision` is None."""
        rows = [row for row in self.rows_by_subject[name] if row.cells["decision"]]
        cells = " and ".join(f"{row.cells['decision']!r} (line {row.line})" for row in rows)
        return f"its decision in {REVIEW_FILE} is {cells}. Give it one: {ACCEPTED}, {REJECTED} or nothing."

    def set_cell(self, name: str, column: str, value: str) -> None:
        """Set `column` in each row of the subject `name`, who gains a row if necessary."""
        if name not in self.rows_by_subject:
            self.rows.append(ReviewRow(dict.fromkeys(REVIEW_COLUMNS, "")))
            self.rows_by_subject[name] = self.rows[-1:]
        for row in self.rows_by_subject[name]:
            row.cells |= {"subject": name, column: value}

    def write(self) -> None:
        """Replace the file."""
        if self.needs_backup:
            content = self.path.read_bytes()
            back_up_file(self.path)
            self.path.write_bytes(content)  # it must exist even if the next call fails
            self.needs_backup = False
        write_table(self.path, [row.cells for row in self.rows])


def _normalise_name(name: str) -> str:
    """A spreadsheet turns the subject 007 into 7, and a person may type another letter case."""
    key = unicodedata.normalize("NFC", name.strip()).casefold()
    return key.lstrip("0") or "0" if key.isdecimal() else key
