"""The journal of a results directory: one JSON line per event, of which each subject's last counts."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from chunkseg.outputs.result_rows import Row, create_status_row
from chunkseg.storage.serialisation import compute_hash

JOURNAL_FILE = "journal.log"
FORMAT_1_PACKAGE_VERSION = "0.1.0"
FIELD_BY_JOURNAL_KEY = {
    "row": "row",
    "model": "model_key",
    "scans": "scans_hash",
    "files": "file_hashes",
    "shown": "thumbnail_modality",
    "time": "timestamp",
    "version": "package_version",
    "failure": "failure",
}
"""The field of `JournalEntry` for each key of a line. Format 1 lacks the last two keys."""


@dataclass(frozen=True)
class JournalEntry:
    """The state of one subject.

    Attributes
    ----------
    row : dict
        The subject's columns of results.csv. Without a result, only `subject`.
    model_key : str
        The `Model.key` that made the result. Empty if there is no result.
    scans_hash : str
        The `compute_scans_hash` of the scans that the files belong to.
    file_hashes : dict of str to str
        The hash of each file in the subject's directory. Without a result, it can list a manual correction.
    thumbnail_modality : str
        The caption of the thumbnail.
    timestamp : float or None
        When the entry was appended. None once the run has ended.
    package_version : str
        The version of chunkseg that made the result.
    failure : str
        Why the subject failed in the latest run. Any result then stays on disk, but is not listed.
    """

    row: Row
    model_key: str = ""
    scans_hash: str = ""
    file_hashes: dict[str, str] = field(default_factory=dict)
    thumbnail_modality: str = ""
    timestamp: float | None = None
    package_version: str = ""
    failure: str = ""

    @property
    def subject_name(self) -> str:
        return self.row["subject"]

    @property
    def is_corrected(self) -> bool:
        """Whether the labels are an adopted manual correction."""
        return bool(self.row.get("corrected"))

    def get_listed_row(self) -> Row | None:
        """Return the subject's row of results.csv, or None if it is yet to be segmented."""
        if self.failure:
            return create_status_row(self.subject_name, self.failure) | {"labels": ""}
        return self.row if self.model_key else None


def compute_scans_hash(source_hashes: Mapping[str, str]) -> str:
    """Combine the content hash of each modality's scan into the identity of a subject's input."""
    # The salt is a constant: with another, every stored result would appear to be from other scans.
    return compute_hash(FORMAT_1_PACKAGE_VERSION, source_hashes)


def read_journal(directory: Path) -> dict[str, JournalEntry]:
    """Return each subject's last entry in the journal of `directory`, ignoring truncated lines."""
    entries = {}
    with suppress(FileNotFoundError), (directory / JOURNAL_FILE).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError, KeyError):
                entry = _decode_entry(line)
                entries[entry.subject_name] = entry
    return entries


def encode_entry(entry: JournalEntry) -> bytes:
    """Return `entry` as a line of the journal."""
    fields = {key: getattr(entry, name) for key, name in FIELD_BY_JOURNAL_KEY.items()}
    return json.dumps(fields, default=float).encode() + b"\n"


def _decode_entry(line: bytes) -> JournalEntry:
    fields = dict(json.loads(line))
    entry = JournalEntry(**{FIELD_BY_JOURNAL_KEY[key]: value for key, value in fields.items()})
    if "version" in fields:
        return entry
    if entry.file_hashes:
        return replace(entry, package_version=FORMAT_1_PACKAGE_VERSION)
    return JournalEntry({"subject": entry.subject_name}, failure=entry.row["reason"])
