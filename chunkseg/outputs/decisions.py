"""The decisions of a review, each of which holds only for the result that it was made on.

review.csv says nothing of results, so that a spreadsheet can create it. The first command that reads a
decision records its result in `BINDINGS_FILE`. When that result changes, the decision's cell is emptied.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import SubjectError, UsageError, check_format_version
from chunkseg.io.atomic_write import write_bytes_atomically
from chunkseg.io.ownership import hash_file
from chunkseg.outputs.journal import JournalEntry
from chunkseg.outputs.results_directory import LABELS_FILE
from chunkseg.outputs.review_table import REJECTED, REVIEW_FILE, ReviewTable

BINDINGS_FILE = ".review.json"
BINDINGS_FORMAT_VERSION = 1
LOCK_FILE = ".review.lock"
LOCK_TIMEOUT_S = 60
MAX_LOGGED_NAMES = 5


@dataclass(frozen=True)
class _Binding:
    """A decision and its result. `is_edited` is true if the labels were an edit that was not yet adopted."""

    decision: str
    result_hash: str
    is_edited: bool = False


def compute_result_hash(directory: Path, entry: JournalEntry | None) -> str:
    """Identify the scans and the labels that `entry` has in `directory` now. Empty if it has no result."""
    if entry is None or not entry.model_key:
        return ""
    # A run restores deleted labels.
    labels_hash = hash_file(_get_labels_path(directory, entry)) or entry.file_hashes.get(LABELS_FILE)
    return _join_hashes(entry, labels_hash)


class Decisions:
    """The current decisions in a results directory. Creating an instance lapses the outdated ones.

    Parameters
    ----------
    directory : Path
        The results directory. If it is read-only, decisions lapse in this instance alone.
    entries : mapping of str to JournalEntry
        Its journal.
    listed_names : collection of str
        The subjects of its manifest.

    Raises
    ------
    UsageError
        If review.csv is not a table of decisions.
    """

    def __init__(
        self, directory: Path, entries: Mapping[str, JournalEntry], listed_names: Collection[str]
    ) -> None:
        self._directory, self._entries, self._listed_names = directory, entries, listed_names
        self._table = ReviewTable(directory / REVIEW_FILE)
        self._table_hash: str | None = None
        self._bindings: dict[str, _Binding] = {}
        if self._table.path.exists() or (directory / BINDINGS_FILE).exists():
            with self._lock_files():
                self._load()

    def refresh(self) -> None:
        """Read review.csv again if another program has saved it."""
        if hash_file(self._table.path) != self._table_hash:
            with self._lock_files():
                self._load()

    def get_decision(self, name: str) -> str:
        """Return "accepted", "rejected" or "" for the subject `name`, or raise `SubjectError` if unclear."""
        decision = self._table.get_decision(name)
        if decision is None:
            raise SubjectError(self._table.describe_unclear_decision(name))
        return decision

    def get_comment(self, name: str) -> str:
        """Return the comment on the subject `name`."""
        return self._table.get_comment(name)

    def check_subject_names(self) -> None:
        """Raise `UsageError` if a rejection names no subject, since its subject would then be used."""
        for row in self._table.unmatched_rows:
            message = (
                f"{self._table.path}, line {row.line}, names {row.cells['subject']!r}, "
                "which is not one subject of these results."
            )
            if row.decision == REJECTED:
                raise UsageError(f"{message} Correct the name, or delete the row.")
            if row.decision:
                log_message(f"{message} The row is ignored.")

    def record(self, name: str, decision: str | None = None, comment: str | None = None) -> None:
        """Store the `decision` on the current result of the subject `name`, or its `comment`, or both."""
        with self._lock_files():
            if hash_file(self._table.path) != self._table_hash:
                self._load()
            if comment is not None:
                self._table.set_cell(name, "comment", comment)
            if decision is not None:
                self._table.set_cell(name, "decision", decision)
                self._bindings.pop(name, None)
            if decision:
                self._bindings[name] = self._bind_decision(name, decision)
            self._table_hash = ""  # if writing fails, the next call discards these changes
            self._table.write()
            self._table_hash = hash_file(self._table.path)
            self._write_bindings()

    def _load(self) -> None:
        recorded_table_hash, recorded_bindings = self._read_bindings()
        table_hash = hash_file(self._table.path)
        known_names = {*self._listed_names, *self._entries, *recorded_bindings}
        self._table, self._table_hash = ReviewTable.read(self._table.path, known_names), table_hash
        is_saved_elsewhere = table_hash != recorded_table_hash
        self._bindings, lapsed_names = {}, []
        for name in self._table.rows_by_subject:
            if decision := self._table.get_decision(name):
                recorded = recorded_bindings.get(name)
                if binding := self._update_binding(name, decision, recorded, is_saved_elsewhere):
                    self._bindings[name] = binding
                else:
                    lapsed_names.append(name)
        for name in lapsed_names:
            self._table.set_cell(name, "decision", "")
        if lapsed_names:
            others = " and others" if len(lapsed_names) > MAX_LOGGED_NAMES else ""
            log_message(
                f"The results of {', '.join(lapsed_names[:MAX_LOGGED_NAMES])}{others} have changed, so "
                f"their decisions in {REVIEW_FILE} have lapsed."
            )
        with suppress(OSError):  # the old bindings then stay, and the same decisions lapse next time
            if lapsed_names:
                self._table.write()
                self._table_hash = hash_file(self._table.path)
            if (self._table_hash, self._bindings) != (recorded_table_hash, recorded_bindings):
                self._write_bindings()

    def _update_binding(
        self, name: str, decision: str, recorded: _Binding | None, is_saved_elsewhere: bool
    ) -> _Binding | None:
        """Return the binding of `decision` from now on, or None if it has lapsed."""
        current = self._bind_decision(name, decision)
        if recorded and recorded.decision != decision:
            recorded = None
        if not current.result_hash:  # an interrupted run may yet restore the same result
            return recorded or current
        if recorded and recorded.result_hash == current.result_hash:
            return current
        entry = self._entries[name]
        if current.is_edited and is_saved_elsewhere:
            # Two programs have saved files since the last command, and only their times give the order.
            edit_time = _get_labels_path(self._directory, entry).stat().st_mtime_ns
            return current if self._table.path.stat().st_mtime_ns >= edit_time else None
        if recorded and recorded.is_edited and entry.is_corrected and not current.is_edited:
            return current  # adoption has rewritten the same voxels in the orientation of the scan
        return None if recorded else current

    def _bind_decision(self, name: str, decision: str) -> _Binding:
        entry = self._entries.get(name)
        if not (result_hash := compute_result_hash(self._directory, entry)) or entry is None:
            return _Binding(decision, "")
        is_edited = result_hash != _join_hashes(entry, entry.file_hashes.get(LABELS_FILE))
        return _Binding(decision, result_hash, is_edited)

    def _read_bindings(self) -> tuple[str | None, dict[str, _Binding]]:
        path = self._directory / BINDINGS_FILE
        try:
            content = json.loads(path.read_bytes())
            check_format_version(content["format"], BINDINGS_FORMAT_VERSION, path)
            return content["table"], {name: _Binding(**item) for name, item in content["subjects"].items()}
        except FileNotFoundError:
            return None, {}
        except ValueError, KeyError, TypeError, AttributeError:
            raise UsageError(
                f"{path} is damaged. Delete it to apply {REVIEW_FILE} to the results as they are now."
            ) from None

    def _write_bindings(self) -> None:
        bindings = {name: vars(binding) for name, binding in self._bindings.items()}
        content = {"format": BINDINGS_FORMAT_VERSION, "table": self._table_hash, "subjects": bindings}
        write_bytes_atomically(self._directory / BINDINGS_FILE, json.dumps(content).encode())

    @contextmanager
    def _lock_files(self) -> Iterator[None]:
        import filelock

        lock = filelock.FileLock(self._directory / LOCK_FILE, LOCK_TIMEOUT_S, fallback_to_soft=False)
        with ExitStack() as stack:
            with suppress(OSError):  # a read-only directory, or a file system without locks
                stack.enter_context(lock)
            yield


@contextmanager
def track_decisions(
    directory: Path, entries: Mapping[str, JournalEntry], names: Collection[str]
) -> Iterator[None]:
    """Bind new decisions to the present results, and lapse those whose result changes within the block.

    `entries` is the journal of `directory`, which the block updates, and `names` are the listed subjects.
    """
    Decisions(directory, entries, names)
    yield
    try:
        Decisions(directory, entries, names)
    except UsageError as error:  # it was saved during the block, whose work must not be lost
        log_message(str(error))


def _get_labels_path(directory: Path, entry: JournalEntry) -> Path:
    return directory / Subject(entry.subject_name, {}).directory_name / LABELS_FILE


def _join_hashes(entry: JournalEntry, labels_hash: str | None) -> str:
    return f"{entry.scans_hash}-{labels_hash}" if labels_hash else ""
