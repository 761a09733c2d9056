"""`chunkseg export`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from chunkseg.api.results import CohortLike, Results, resolve_cohort
from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import SubjectError, UsageError
from chunkseg.execution.context import ExecutionContext, ExecutionOptions, open_context
from chunkseg.execution.scheduling import SubjectResult, map_subjects
from chunkseg.exporters import bids
from chunkseg.exporters.registry import export_subject, resolve_exporter
from chunkseg.exporters.subject import ExportOptions, ExportSubject
from chunkseg.io.csv_tables import read_table, write_table
from chunkseg.io.ownership import hash_file
from chunkseg.outputs.export_manifest import ExportManifest, ExportOrigin
from chunkseg.outputs.finished_results import FinishedResults
from chunkseg.outputs.journal import JournalEntry
from chunkseg.outputs.result_rows import Row, create_status_row, get_merged_classes
from chunkseg.outputs.results_directory import LABELS_FILE
from chunkseg.outputs.review_table import ACCEPTED, REJECTED, REVIEW_FILE
from chunkseg.outputs.scan_locator import ScanLocator
from chunkseg.preprocessing.ingestion import hash_source_files
from chunkseg.reporting.redaction import redact_paths
from chunkseg.storage.serialisation import compute_hash

# It owns the files of no single subject. No subject's directory name starts with a dot.
COHORT_OWNER = ".cohort"
REJECTION_REASON = f"it is rejected in {REVIEW_FILE}."


def export(
    out: str | PathLike[str],
    to: str,
    folder: str | PathLike[str],
    *,
    cohort: CohortLike | None = None,
    include_flagged: bool = False,
    dicom: bool = False,
    kvp: float | None = None,
    station: str | None = None,
    reference: str | PathLike[str] | None = None,
    **options: Unpack[ExecutionOptions],
) -> Results:
    """Write results in a format for other tools.

    Parameters
    ----------
    out : str or path-like
        A directory that `segment` wrote.
    to : str
        The kind of export. docs/exports.md describes the kinds.
    folder : str or path-like
        The directory to write. It may hold other files, and the exports of other subjects.
    cohort : str, Path or Cohort, optional
        Where the scans are, if they have moved or another user or machine segmented them.
    include_flagged : bool
        Also export the subjects marked `check` that review.csv does not accept. Rejected ones never are.
    dicom : bool
        Write a pseudo-CT as a DICOM series too.
    kvp : float, optional
        The tube voltage that the series states.
    station : str, optional
        The station name that the series states.
    reference : str or path-like, optional
        An image whose grid a mu-map takes. ``{subject}`` in its path stands for each subject's name.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`.

    Returns
    -------
    Results
        Each subject's status, and in `folder` the directory of its files.

    Raises
    ------
    UsageError
        If the options do not suit the kind or the results, or a file of the user's would be overwritten.
    """
    export_options = ExportOptions(
        dicom, kvp, station, str(Path(reference).absolute()) if reference else None
    )
    run = _ExportRun(Path(out), to, Path(folder), export_options, include_flagged, cohort)
    subjects = run.list_subjects()
    with open_context(len(subjects), **options) as context:
        results = map_subjects(
            context, "Exporting", subjects, lambda subject: run.export_subject(context, subject)
        )
    rows = run.publish_cohort_files(results)
    skipped_reasons = [row["reason"] for row in rows if row["status"] == "skipped"]
    if rejected_count := skipped_reasons.count(REJECTION_REASON):
        log_message(f"Skipped {rejected_count} rejected in {REVIEW_FILE}.")
    if flagged_count := len(skipped_reasons) - rejected_count:
        log_message(
            f"Skipped {flagged_count} marked `check`. Accept them in a review, or add --include-flagged."
        )
    return Results(rows, Path(folder))


class _ExportRun:
    """One call of `export`. The constructor validates the arguments, and exports nothing."""

    def __init__(
        self,
        results_directory: Path,
        kind: str,
        output_directory: Path,
        options: ExportOptions,
        include_flagged: bool,
        cohort: CohortLike | None,
    ) -> None:
        self._results = results = FinishedResults.read(results_directory)
        self._exporter = resolve_exporter(kind, options, results.target)
        subjects = () if cohort is None else resolve_cohort(cohort)
        self._locator = ScanLocator(results.manifest, results.entries, subjects)
        self._output_directory = output_directory.absolute()
        self._kind, self._options, self._include_flagged = kind, options, include_flagged
        self._table_name = f"{kind}.csv"
        self._bids_names, self._cohort_files = {}, {}
        if kind == "bids":
            self._bids_names = bids.create_bids_names(results.rows)
            self._cohort_files = dict(bids.create_cohort_files(results.manifest["recipe"], self._table_name))
        self._cohort_manifest = ExportManifest(self._output_directory, kind, COHORT_OWNER)
        if output_directory.exists() and not output_directory.is_dir():
            raise UsageError(f"{output_directory} is a file. Give -o a directory.")
        try:
            self._cohort_manifest.check_paths_available([self._table_name, *self._cohort_files])
        except SubjectError as error:
            raise UsageError(str(error)) from None

    def list_subjects(self) -> list[Subject]:
        """Return the subjects of the results, with the scans of the cohort or else their last known ones."""
        return [self._locator.create_subject(name) for name in self._results.rows]

    def export_subject(self, context: ExecutionContext, subject: Subject) -> Row:
        """Replace the exported files of `subject`, and return its row of the export's table."""
        row = self._results.rows[subject.name]
        manifest, origin = self._get_manifest(subject.name), self._compute_origin(subject)
        previous_origin = manifest.read_origin()
        if (
            previous_origin
            and previous_origin.directory != origin.directory
            and previous_origin.inputs != origin.inputs
        ):
            raise SubjectError(
                "the export has this subject from another results directory. Give -o another directory."
            )
        # Files from the same labels stay until new ones are ready, in case the scans cannot be read.
        if not row["labels"] or (previous_origin and previous_origin.labels != origin.labels):
            manifest.remove_files()
        decision = self._results.decisions.get_decision(subject.name)
        if decision == REJECTED:
            manifest.remove_files()
            return {"subject": subject.name, "status": "skipped", "reason": REJECTION_REASON, "folder": ""}
        if not row["labels"]:
            raise SubjectError(f"it was not segmented: {row['reason']}")

        row = self._results.read_current_row(subject.name)
        status_row = {"subject": subject.name, "status": row["status"], "reason": row["reason"]}
        if row["status"] == "check" and decision != ACCEPTED and not self._include_flagged:
            manifest.remove_files()
            return status_row | {"status": "skipped", "folder": ""}

        if self._exporter.reads_scan:
            sources = self._locator.locate_scans(subject.name, partial(hash_source_files, context))
            subject = replace(subject, scans=sources)
        export = ExportSubject(
            subject=replace(subject, name=self._bids_names.get(subject.name, subject.name)),
            modality=next(iter(subject.scans), self._results.manifest["modalities"][0]),
            target=self._results.target,
            results_directory=self._results.path / subject.directory_name,
            output_directory=self._output_directory,
            options=self._options,
            merged_classes=get_merged_classes(row, self._results.target),
        )
        manifest.publish_files(export_subject(context, self._exporter, export), origin)
        directory = bids.get_session_directory(export.subject.name) if self._bids_names else manifest.owner
        return status_row | {"folder": directory}

    def publish_cohort_files(self, results: Sequence[SubjectResult[Row]]) -> list[Row]:
        """Add `results` to the export's table, write the shared files, and return the new rows."""
        rows = [
            result.value or create_status_row(result.subject.name, result.failure) | {"folder": ""}
            for result in results
        ]
        table_path = self._output_directory / self._table_name
        table = {row["subject"]: row for row in read_table(table_path)} if table_path.is_file() else {}
        for name, row in table.items():  # format 1 stored paths
            row["reason"] = redact_paths(row["reason"], Subject(name, {}))
        for row in rows:
            # If a subject failed and its earlier files stayed, the row that describes those stays too.
            name = row["subject"]
            if row["status"] != "failed" or name not in table or not self._get_manifest(name).path.exists():
                table[name] = row
        table_file = {self._table_name: _encode_table(list(table.values()))}
        self._cohort_manifest.publish_files(self._cohort_files | table_file)
        return rows

    def _get_manifest(self, name: str) -> ExportManifest:
        owner = Subject(self._bids_names.get(name, name), {}).directory_name
        return ExportManifest(self._output_directory, self._kind, owner)

    def _compute_origin(self, subject: Subject) -> ExportOrigin:
        entry = self._results.entries.get(subject.name, JournalEntry({}))
        return ExportOrigin(
            directory=compute_hash(str(self._results.path)),
            inputs=compute_hash(entry.model_key, entry.scans_hash),
            labels=hash_file(self._results.path / subject.directory_name / LABELS_FILE),
        )


def _encode_table(rows: Sequence[Row]) -> bytes:
    with TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        write_table(path, rows)
        return path.read_bytes()
