"""Migration of a results directory from format 1, which stored the paths of the scans."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from chunkseg.cohorts import Subject
from chunkseg.io.atomic_write import write_bytes_atomically
from chunkseg.io.csv_tables import write_table
from chunkseg.io.manifest import write_manifest
from chunkseg.io.ownership import hash_file
from chunkseg.outputs.journal import JOURNAL_FILE, JournalEntry, encode_entry, read_journal
from chunkseg.outputs.result_rows import Row
from chunkseg.outputs.results_table import TABLE_FILE, read_previous_rows
from chunkseg.outputs.source_index import record_sources
from chunkseg.reporting.redaction import redact_paths

TABLE_PRECISION = 1e-5  # a table has six significant digits


def migrate_format_1(directory: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """Move the source paths of a results directory to the source index, and remove them from its files.

    The manifest is replaced last, so an interrupted migration is repeated.

    Parameters
    ----------
    directory : Path
        The results directory, which the caller has locked.
    manifest : dict
        Its manifest of format 1.

    Returns
    -------
    dict
        The new manifest.
    """
    sources, entries = manifest["sources"], read_journal(directory)
    for name, entry in entries.items():
        if entry.scans_hash and name in sources:
            record_sources(name, entry.scans_hash, sources[name])

    def redact_reason(name: str, reason: str) -> str:
        return redact_paths(reason, Subject(name, sources.get(name, {})))

    for table_file, page_file in ((TABLE_FILE, "report.html"), ("scores.csv", "scores.html")):
        rows = read_previous_rows(directory / table_file)
        redacted_rows = [
            row | {"reason": redact_reason(row["subject"], row["reason"])} if "reason" in row else row
            for row in rows
        ]
        if redacted_rows != rows:
            (directory / page_file).unlink(missing_ok=True)
            write_table(directory / table_file, redacted_rows)
    entries = {
        name: replace(entry, failure=redact_reason(name, entry.failure)) for name, entry in entries.items()
    }
    write_bytes_atomically(directory / JOURNAL_FILE, b"".join(map(encode_entry, entries.values())))

    result_columns = dict.fromkeys(
        column for entry in entries.values() for column in entry.get_listed_row() or ()
    )
    is_table_unmodified = all(
        _matches_journal(row, entries) for row in read_previous_rows(directory / TABLE_FILE)
    )
    migrated = {key: value for key, value in manifest.items() if key not in ("format", "sources")} | {
        "subjects": list(sources),
        "columns": {"results": list(result_columns), "cohort": ["site"]},
        "hashes": {TABLE_FILE: hash_file(directory / TABLE_FILE)} if is_table_unmodified else {},
    }
    write_manifest(directory, "results", migrated)
    return migrated


def _matches_journal(row: Row, entries: Mapping[str, JournalEntry]) -> bool:
    """Format 1 has no hash of results.csv, so an edit shows only as a difference from the journal."""
    entry = entries.get(row["subject"])
    expected_row = (entry and entry.get_listed_row()) or {}
    return all(
        _matches_value(cell, expected_row.get(column)) for column, cell in row.items() if column != "site"
    )


def _matches_value(cell: str, value: object) -> bool:
    if not isinstance(value, int | float):
        return cell == (value or "")
    try:
        return math.isclose(float(cell), value, rel_tol=TABLE_PRECISION)
    except ValueError:
        return not cell and math.isnan(value)
