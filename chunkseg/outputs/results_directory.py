"""The output of `segment`: a subdirectory per subject, the journal, the manifest and the table."""

import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import UsageError
from chunkseg.io.atomic_write import generate_temporary_path, write_bytes_atomically
from chunkseg.io.csv_tables import write_table
from chunkseg.io.manifest import read_manifest, write_manifest
from chunkseg.io.ownership import FileRecord, back_up_file, hash_bytes, hash_directory, move_files
from chunkseg.outputs.journal import JOURNAL_FILE, JournalEntry, encode_entry, read_journal
from chunkseg.outputs.migration import migrate_format_1
from chunkseg.outputs.result_rows import Row
from chunkseg.outputs.results_table import TABLE_FILE, merge_table_rows, read_previous_rows

# Every subject has these files. The pipeline may write others beside them.
LABELS_FILE = "labels.nii.gz"
PROBABILITY_FILE = "probability.nii.gz"
THUMBNAIL_FILE = "picture.webp"

HOUNSFIELD_FILE = "hounsfield.nii.gz"  # only from a model that predicts CT values

REPORT_FILE = "report.html"
SCORE_FILES = ("scores.csv", "scores.html")
LOCK_FILE = ".lock"
STAGING_DIRECTORY = ".drafts"
LOCK_TIMEOUT_S = 1  # `is_directory_locked` holds the lock for a moment
UNMATCHABLE_HASH = ""  # a file that is recorded with this always counts as modified


def read_results_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest of `directory`, with the list `subjects` in any format, or raise `UsageError`."""
    manifest = read_manifest(directory, "results")
    if manifest is None:
        raise UsageError(f"{directory} holds no results. Give a directory that `chunkseg segment` wrote.")
    return {"subjects": list(manifest.get("sources", ()))} | manifest


def get_subject_files(directory: Path, entry: JournalEntry) -> FileRecord:
    """Return the record of the files of `entry` in the results directory `directory`."""
    return FileRecord(directory / Subject(entry.subject_name, {}).directory_name, entry.file_hashes)


def has_correction(directory: Path, entry: JournalEntry) -> bool:
    """Return whether the labels of `entry` in `directory` were edited, be the edit adopted or not."""
    files = get_subject_files(directory, entry)
    return files.is_modified(LABELS_FILE) or (entry.is_corrected and files.is_owned(LABELS_FILE))


class ResultsDirectory:
    """A locked results directory. Its methods are thread-safe, and change nothing after `close`.

    Attributes
    ----------
    path : Path
    manifest : dict
        The content of results.json. Empty in a new directory.
    entries : dict of str to JournalEntry
        The state of each subject, by name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path, "results") or {}
        if self.manifest.get("format") == 1:
            self.manifest = migrate_format_1(path, self.manifest)
        self.entries = read_journal(path)
        self._lock = threading.RLock()
        self._is_open = True

    def update_manifest(self, **fields: Any) -> None:
        """Set `fields` in results.json."""
        with self._lock_for_writing():
            self.manifest |= fields
            write_manifest(self.path, "results", self.manifest)

    def create_staging_directory(self) -> Path:
        """Return a new directory in which to write files for `publish_result`."""
        with self._lock_for_writing():
            staging_directory = generate_temporary_path(self.path / STAGING_DIRECTORY)
            staging_directory.mkdir()
            return staging_directory

    def publish_result(self, entry: JournalEntry, staging_directory: Path) -> None:
        """Move the files of `staging_directory` to the subject of `entry`, and add them to `entry`.

        A file of the user's with one of their names is backed up.
        """
        staged_hashes = hash_directory(staging_directory)
        with self._lock_for_writing():
            previous_files = get_subject_files(self.path, self.entries.get(entry.subject_name, entry))
            self.invalidate_scores()
            for name in previous_files.find_conflicts(staged_hashes):
                back_up_file(previous_files.directory / name)
            previous_files.delete_owned_files(staged_hashes)
            self.append_entry(replace(entry, file_hashes=entry.file_hashes | staged_hashes))
            move_files(staging_directory, previous_files.directory, staged_hashes)
            shutil.rmtree(staging_directory)

    def remove_result(self, name: str, keep_correction: bool = False) -> None:
        """Delete the result of the subject `name`. Files that the user edited are backed up.

        With `keep_correction`, edited labels stay where they are, to be adopted by the next result.
        """
        with self._lock_for_writing():
            entry = self.entries.pop(name)
            files = get_subject_files(self.path, entry)
            self.invalidate_scores()
            if has_correction(self.path, entry):
                if keep_correction:
                    kept_hashes = {LABELS_FILE: UNMATCHABLE_HASH}
                    self.append_entry(JournalEntry({"subject": name}, "", entry.scans_hash, kept_hashes))
                else:
                    back_up_file(files.directory / LABELS_FILE)
                files = replace(files, hashes={n: h for n, h in files.hashes.items() if n != LABELS_FILE})
            for file_name in filter(files.is_modified, files.hashes):
                back_up_file(files.directory / file_name)
            files.delete_owned_files()
            with suppress(OSError):  # the directory holds other files
                files.directory.rmdir()

    def set_failure(self, name: str, failure: str) -> None:
        """List the subject `name` as failed, or no longer if `failure` is empty. Its files stay."""
        with self._lock_for_writing():
            entry = self.entries.get(name, JournalEntry({"subject": name}))
            if entry.failure != failure:
                if entry.model_key:
                    self.invalidate_scores()
                self.append_entry(replace(entry, failure=failure))

    def append_entry(self, entry: JournalEntry) -> None:
        """Make `entry` its subject's state."""
        with self._lock_for_writing():
            with (self.path / JOURNAL_FILE).open("ab") as journal:
                journal.write(encode_entry(replace(entry, timestamp=time.time())))
            self.entries[entry.subject_name] = entry

    def rewrite_journal(self) -> None:
        """Compact the journal. It is sorted and has no times, so that equal runs leave equal bytes."""
        with self._lock_for_writing():
            entries = (
                entry for _, entry in sorted(self.entries.items()) if entry.file_hashes or entry.failure
            )
            lines = (encode_entry(replace(entry, timestamp=None)) for entry in entries)
            write_bytes_atomically(self.path / JOURNAL_FILE, b"".join(lines))

    def invalidate_scores(self) -> None:
        """Rename the files of `evaluate`, which no longer describe the results."""
        with self._lock_for_writing():
            for path in (self.path / name for name in SCORE_FILES):
                if path.is_file():
                    outdated_path = path.with_name(
                        f"outdated-{hash_bytes(path.read_bytes())[:8]}-{path.name}"
                    )
                    path.replace(outdated_path)
                    log_message(f"The results have changed, so {path} is now {outdated_path.name}.")

    def get_listed_rows(self) -> dict[str, Row | None]:
        """Return the journal's row of each subject that the manifest lists, or None if it has none yet."""
        with self._lock:
            entries = {name: self.entries.get(name) for name in self.manifest["subjects"]}
        return {name: entry.get_listed_row() if entry else None for name, entry in entries.items()}

    def write_table(self, cohort_cells: Mapping[str, Row]) -> list[Row]:
        """Write results.csv and return its rows. If the user edited the previous one, it is backed up.

        See `merge_table_rows` for `cohort_cells`.
        """
        table_path = self.path / TABLE_FILE
        with self._lock_for_writing():
            previous_columns = self.manifest.get("columns", {"results": [], "cohort": []})
            rows, columns = merge_table_rows(
                self.get_listed_rows(), cohort_cells, read_previous_rows(table_path), previous_columns
            )
            staging_directory = self.create_staging_directory()
            write_table(staging_directory / TABLE_FILE, rows)
            if FileRecord(self.path, self.manifest.get("hashes", {})).find_conflicts([TABLE_FILE]):
                back_up_file(table_path)
            self.update_manifest(columns=columns, hashes=hash_directory(staging_directory))
            move_files(staging_directory, self.path, [TABLE_FILE])
            staging_directory.rmdir()
        return rows

    def close(self) -> None:
        """Wait for any change in progress, and refuse all later ones."""
        with self._lock:
            self._is_open = False

    @contextmanager
    def _lock_for_writing(self) -> Iterator[None]:
        with self._lock:
            if not self._is_open:
                raise UsageError("The run was stopped.")
            yield


@contextmanager
def open_results_directory(directory: Path) -> Iterator[ResultsDirectory]:
    """Lock `directory`, which is created or migrated if necessary, and yield it for writing.

    Raises
    ------
    UsageError
        If another run holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            is_acquired = _acquire_lock(stack, directory, LOCK_TIMEOUT_S)
        except OSError as error:  # some cluster file systems have no locks
            log_message(f"{directory} cannot be locked ({error.strerror}). Start no second run into it.")
        else:
            if not is_acquired:
                raise UsageError(
                    f"Another run is writing to {directory}. Wait, or give -o another directory."
                )
        stack.callback(shutil.rmtree, directory / STAGING_DIRECTORY, ignore_errors=True)
        (directory / STAGING_DIRECTORY).mkdir(exist_ok=True)
        results = ResultsDirectory(directory)
        stack.callback(results.close)
        yield results


def is_directory_locked(directory: Path) -> bool:
    """Return whether a run is writing to the results directory `directory`, as far as locks can tell."""
    with suppress(OSError), ExitStack() as stack:
        return (directory / LOCK_FILE).exists() and not _acquire_lock(stack, directory, 0)
    return False


def _acquire_lock(stack: ExitStack, directory: Path, timeout_s: float) -> bool:
    import filelock

    # A soft lock would outlive a killed run on another host, and block the command that continues it.
    lock = filelock.FileLock(directory / LOCK_FILE, timeout_s, fallback_to_soft=False)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        return False
    return True
