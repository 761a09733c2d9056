"""Subjects and cohorts."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from chunkseg.cohorts.column_names import STANDARD_SCAN_COLUMNS
from chunkseg.cohorts.label_schemes import UNKNOWN_SCHEME
from chunkseg.errors import UsageError
from chunkseg.io.csv_tables import write_table

SAFE_NAME_PATTERN = re.compile(r"\w([\w .+-]{0,78}[\w+-])?")
# The device names of Windows, and names that could be one of chunkseg's own files.
RESERVED_NAME_PATTERN = re.compile(
    r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.(csv|html|json|log|toml)", re.IGNORECASE
)
MAX_DIRECTORY_NAME_BYTES = 160


@dataclass(frozen=True)
class Subject:
    """One row of a cohort.

    Attributes
    ----------
    name : str
        Unique within the cohort.
    scans : mapping of str to str
        The absolute source (a path with an optional ``#selector``) of each scan column. The column
        ``mask`` is the region outside which the ground truth is unknown.
    site : str
        Groups scores and folds.
    patient : str
        Subjects of one patient stay in one fold. Defaults to `name`.
    line : int or None
        The line of the cohort table, counted from 1.
    metadata : mapping of str to str
        The cells of the table's other columns, under their lower-case names, in the table's order.
    label_scheme : str or None
        The scheme of this subject's label image, in a cohort that mixes schemes.
    choices : tuple of str
        Which series or files a directory layout chose and passed over. These lines contain paths.
    """

    name: str
    scans: Mapping[str, str] = field(hash=False)
    site: str = ""
    patient: str = ""
    line: int | None = None
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)
    label_scheme: str | None = None
    choices: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "patient", self.patient or self.name)

    @property
    def directory_name(self) -> str:
        """`name` if every file system accepts it, and otherwise a sanitised form with a hash."""
        name = self.name
        is_safe = SAFE_NAME_PATTERN.fullmatch(name) and not RESERVED_NAME_PATTERN.fullmatch(name)
        if is_safe and len(name.encode()) <= MAX_DIRECTORY_NAME_BYTES:
            return name
        prefix = re.sub(r"\W+", "_", name).strip("_")[:40] or "subject"
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
        return f"{prefix}-{digest[:8]}"


@dataclass(frozen=True)
class Cohort:
    """Subjects with distinct names.

    Attributes
    ----------
    subjects : tuple of Subject
    source : Path or None
        The table or directory that was read.
    labels : str or None
        The label scheme that the layout or the user declared for all subjects. It is ``"unknown"`` if their
        schemes differ; see `get_label_scheme`.
    """

    subjects: tuple[Subject, ...]
    source: Path | None = None
    labels: str | None = None

    def __post_init__(self) -> None:
        subject_by_key: dict[str, Subject] = {}
        for subject in self.subjects:
            # Many file systems ignore case and Unicode normalisation, and would give both one directory.
            key = unicodedata.normalize("NFC", subject.name).casefold()
            if key in subject_by_key:
                first = subject_by_key[key]
                spelling = "" if first.name == subject.name else f", once as {first.name!r}"
                lines = f" (lines {first.line} and {subject.line})" if subject.line else ""
                raise UsageError(
                    f"{self._display_name} has the subject {subject.name!r} twice{spelling}{lines}. "
                    "Remove or rename one; a `patient` column groups the sessions of one person."
                )
            subject_by_key[key] = subject

    def __iter__(self) -> Iterator[Subject]:
        return iter(self.subjects)

    def __len__(self) -> int:
        return len(self.subjects)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns in which some subject has a scan, the standard ones first."""
        columns = dict.fromkeys(column for subject in self for column in subject.scans)
        return (
            *(column for column in STANDARD_SCAN_COLUMNS if column in columns),
            *(column for column in columns if column not in STANDARD_SCAN_COLUMNS),
        )

    def require_columns(self, columns: Iterable[str], purpose: str) -> None:
        """Check that each of `columns` has a scan for at least one subject.

        Parameters
        ----------
        columns : iterable of str
        purpose : str
            A noun phrase for the message, such as "the recipe skull".

        Raises
        ------
        UsageError
            If a column is absent or empty.
        """
        present = self.columns
        if missing := [column for column in columns if column not in present]:
            raise UsageError(
                f"{self._display_name} has no scans in a column {' or '.join(map(repr, missing))}, "
                f"needed for {purpose}. It has {', '.join(present) or 'none'}. "
                "Add the column, or correct its name."
            )

    def get_label_scheme(self, subject: Subject) -> str | None:
        """Return the label scheme of `subject`: the cohort's if that is known, or else its own."""
        if self.labels in (None, UNKNOWN_SCHEME):
            return subject.label_scheme or self.labels
        return self.labels

    def subset(self, subjects: Iterable[Subject]) -> Cohort:
        """Return a cohort of `subjects`, with the same source and label scheme."""
        return replace(self, subjects=tuple(subjects))

    def write(self, path: str | Path) -> None:
        """Write the cohort as a table.

        Parameters
        ----------
        path : str or Path
            The CSV file. Sources below its directory are written as relative paths, so that both can move.
        """
        directory = Path(path).absolute().parent
        columns = self.columns
        has_choices = any(subject.choices for subject in self)
        rows = []
        for subject in self:
            row = {"subject": subject.name, "site": subject.site, "patient": subject.patient}
            row |= {column: _format_source(subject.scans.get(column, ""), directory) for column in columns}
            if scheme := self.get_label_scheme(subject):
                row["label_scheme"] = scheme
            row |= subject.metadata
            if has_choices:
                row["choices"] = " ".join(subject.choices)
            rows.append(row)
        write_table(path, rows)

    @property
    def _display_name(self) -> str:
        return str(self.source or "The cohort")


def _format_source(source: str, directory: PurePath) -> str:
    path = directory.with_segments(source)
    if not source or path == directory or not path.is_relative_to(directory):
        return source
    relative_source = path.relative_to(directory).as_posix()
    # In a column with a non-standard name, only a slash distinguishes a directory from a word.
    return relative_source if "/" in relative_source else f"./{relative_source}"
