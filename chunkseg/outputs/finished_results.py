"""A results directory as `export` and `train` read it: after its run, and with the user's edits."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.models.recipe import TargetConfig
from chunkseg.outputs.corrections import conform_labels, mark_row_corrected, read_edited_labels
from chunkseg.outputs.decisions import Decisions
from chunkseg.outputs.journal import JournalEntry, read_journal
from chunkseg.outputs.result_rows import Row
from chunkseg.outputs.results_directory import (
    LABELS_FILE,
    get_subject_files,
    is_directory_locked,
    open_results_directory,
    read_results_manifest,
)
from chunkseg.outputs.results_table import TABLE_FILE, read_results_table


@dataclass(frozen=True)
class FinishedResults:
    """The content of a results directory to which no run is writing.

    Attributes
    ----------
    path : Path
        The resolved directory.
    manifest : dict
        The content of results.json.
    target : TargetConfig
    rows : dict of str to dict
        By subject. They come from results.csv, as users edit statuses there.
    entries : dict of str to JournalEntry
    decisions : Decisions
    """

    path: Path
    manifest: dict[str, Any]
    target: TargetConfig
    rows: dict[str, Row]
    entries: dict[str, JournalEntry]
    decisions: Decisions

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read `directory`, and migrate it if it is writable.

        Raises
        ------
        UsageError
            If it holds no results, a run is writing to it, or its review.csv is invalid.
        """
        manifest = read_results_manifest(directory)
        if not (directory / TABLE_FILE).is_file():
            raise UsageError(f"{directory} has no {TABLE_FILE}. Repeat `chunkseg segment`.")
        if is_directory_locked(directory):
            raise UsageError(f"A run is still writing to {directory}. Wait for it.")
        if manifest["format"] == 1 and os.access(directory, os.W_OK):
            with open_results_directory(directory) as results:
                manifest = results.manifest
        rows = {row["subject"]: row for row in read_results_table(directory / TABLE_FILE)}
        listed_names = set(manifest["subjects"])
        if rows.keys() != listed_names:
            log_message(
                f"{directory / TABLE_FILE} does not list all the subjects of its cohort, or lists others."
            )
        entries = read_journal(directory)
        decisions = Decisions(directory, entries, listed_names)
        decisions.check_subject_names()
        listed_rows = {name: row for name, row in rows.items() if name in listed_names}
        target = TargetConfig.model_validate(manifest["target"])
        return cls(directory.resolve(), manifest, target, listed_rows, entries, decisions)

    def read_current_row(self, name: str) -> Row:
        """Return the row of the subject `name`, marked as corrected if its labels were edited since the run.

        Raises
        ------
        SubjectError
            If the edited labels do not fit the subject's grid or the model's classes.
        """
        row, entry = self.rows[name], self.entries.get(name)
        if entry and (files := get_subject_files(self.path, entry)).is_modified(LABELS_FILE):
            conform_labels(read_edited_labels(files.directory), files.directory, self.target)
            return mark_row_corrected(row)
        return row
