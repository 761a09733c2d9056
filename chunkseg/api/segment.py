"""`chunkseg segment`."""

import itertools
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Unpack

from chunkseg.api.results import CohortLike, Results, resolve_cohort
from chunkseg.cohorts import Cohort, Subject
from chunkseg.console import log_message
from chunkseg.errors import SubjectError, UsageError
from chunkseg.execution.context import ExecutionContext, ExecutionOptions, open_context
from chunkseg.execution.scheduling import iterate_subjects
from chunkseg.io import list_source_files
from chunkseg.io.manifest import check_output_directory
from chunkseg.models.model import Model, get_package_versions
from chunkseg.outputs.cohort_results import write_results_manifest, write_results_report
from chunkseg.outputs.corrections import UnreadableLabelsError, adopt_labels
from chunkseg.outputs.decisions import track_decisions
from chunkseg.outputs.disk_space import (
    MAX_CACHED_SUBJECTS,
    check_directory_space,
    check_workspace_space,
    estimate_stored_bytes,
)
from chunkseg.outputs.journal import JournalEntry, compute_scans_hash
from chunkseg.outputs.result_rows import Row
from chunkseg.outputs.results_directory import (
    LABELS_FILE,
    REPORT_FILE,
    ResultsDirectory,
    get_subject_files,
    open_results_directory,
)
from chunkseg.outputs.results_table import get_cohort_cells
from chunkseg.outputs.resumption import ResultState, check_same_model, classify_result, remove_stale_results
from chunkseg.outputs.source_index import record_sources
from chunkseg.pipeline import get_model_sources, write_subject_results
from chunkseg.preprocessing.ingestion import find_missing_files, hash_source_files
from chunkseg.reporting.redaction import redact_paths

MIN_RESULT_BYTES = 100_000
MIN_RESULT_INODE_COUNT = 4
HASHING_THREAD_COUNT = 8
TABLE_INTERVAL_S = 10


def segment(
    cohort: CohortLike | Mapping[str, str | Path],
    model: str | Path | Model,
    out: str | Path,
    *,
    subject: str | None = None,
    overwrite: bool = False,
    gpu: bool = False,
    **options: Unpack[ExecutionOptions],
) -> Results:
    """Segment a cohort or one subject. A repeated call does only what is missing or has changed.

    Parameters
    ----------
    cohort : str, Path, Cohort or mapping of str to path
        A table, a directory in a known layout, or one subject's scans as ``{"t1": path, ...}``.
    model : str, Path or Model
        The name of a pretrained model, or a directory that `train` wrote.
    out : str or Path
        The results directory. Its results.csv then lists the cohort, or gains the one subject.
    subject : str, optional
        The name of the one subject. The default is the name of its first file.
    overwrite : bool
        Replace the results of another model, or of other scans that got the same default name.
    gpu : bool
        Classify on each worker's NVIDIA GPU.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`.

    Returns
    -------
    Results
        The row of results.csv of each subject in `cohort`.

    Raises
    ------
    UsageError
        If an argument is unusable, or `out` holds results that only `overwrite` may replace.
    """
    is_single_subject = isinstance(cohort, Mapping)
    if subject is not None and not (is_single_subject and subject.strip()):
        raise UsageError("subject (--subject) must be a name for the scans given with --t1 and so on.")
    subjects = (
        _create_single_cohort(cohort, subject) if isinstance(cohort, Mapping) else resolve_cohort(cohort)
    )
    model, output_directory = Model.load(model), Path(out)
    subjects.require_columns(model.recipe.required_modalities, f"the model {model.recipe.name}")
    unread_columns = [column for column in subjects.columns if column not in model.recipe.modalities]
    if is_single_subject and unread_columns:
        log_message(
            f"Ignoring {' and '.join(unread_columns)}: the model {model.recipe.name} reads only "
            f"{', '.join(model.recipe.modalities)}."
        )
    check_output_directory(output_directory, "results")
    names = [subject.name for subject in subjects]

    with (
        open_context(len(subjects), use_gpu=gpu, **options) as context,
        open_results_directory(output_directory) as results,
        closing(context),  # the subjects' threads must end before the directory is unlocked
    ):
        if not overwrite:
            check_same_model(results, names, model)
        run = _SegmentationRun(context, subjects, model, results)
        run.inspect_subjects()
        if is_single_subject and subject is None and not overwrite:
            run.check_default_name_available()
        run.check_disk_space()
        earlier_names = _list_earlier_subjects(results, model) if is_single_subject else []
        listed_names = list(dict.fromkeys([*earlier_names, *names]))
        with track_decisions(results.path, results.entries, listed_names):
            rows = run.update_results(listed_names)
    row_by_name = {row["subject"]: row for row in rows}
    return Results([row_by_name[name] for name in names], output_directory)


def _create_single_cohort(scans: Mapping[str, str | Path], name: str | None) -> Cohort:
    if name is None:
        # A directory's name is never used, as that of a DICOM series often holds the patient's.
        first_path = Path(next(iter(scans.values()), ""))
        name = first_path.name.split(".")[0] if first_path.suffix and not first_path.is_dir() else ""
    sources = {column: str(Path(path).absolute()) for column, path in scans.items()}
    return Cohort((Subject(name or "subject", sources),))


def _list_earlier_subjects(results: ResultsDirectory, model: Model) -> list[str]:
    """Return the listed subjects that have a result from `model`."""
    names = (name for name in results.manifest.get("subjects", ()) if name in results.entries)
    return [name for name in names if results.entries[name].model_key == model.key]


class _SegmentationRun:
    """One call of `segment`. The directory changes only in `update_results`, after all checks."""

    def __init__(
        self, context: ExecutionContext, cohort: Cohort, model: Model, results: ResultsDirectory
    ) -> None:
        self._context, self._cohort, self._model, self._results = context, cohort, model, results
        self._read_failures: dict[str, str] = {}
        self._states: dict[str, ResultState] = {}
        self._started_counter = itertools.count()

    def inspect_subjects(self) -> None:
        """Find the subjects whose scans cannot be read, and the state of each stored result."""
        recipe, entries = self._model.recipe, self._results.entries
        self._read_failures = find_missing_files(
            self._cohort.subjects, lambda subject: recipe.select_modalities(subject.scans)
        )
        stored = [
            subject
            for subject in self._cohort
            if subject.name in entries and entries[subject.name].file_hashes
        ]
        pool = self._context.create_thread_pool(HASHING_THREAD_COUNT, "hash")
        for subject, state in zip(stored, pool.map(self._classify_result, stored), strict=True):
            self._states[subject.name] = state

    def check_default_name_available(self) -> None:
        """Raise `UsageError` if the only subject's name belongs to the result of other scans."""
        (subject,) = self._cohort
        if self._states.get(subject.name) in (ResultState.OTHER_SCANS, ResultState.UNVERIFIABLE):
            raise UsageError(
                f"{self._results.path} holds a result named {subject.name!r} that is not from these scans. "
                "Name this subject with --subject, or add --overwrite to replace that result."
            )

    def check_disk_space(self) -> None:
        """Raise `UsageError` if the new subjects do not fit in the workspace or the results directory."""
        known_names = self._states.keys() | self._read_failures.keys()
        new_subjects = [subject for subject in self._cohort if subject.name not in known_names]
        cached_subjects = new_subjects[:MAX_CACHED_SUBJECTS]
        sources = [source for subject in cached_subjects for source in self._get_sources(subject).values()]
        check_workspace_space(self._context.workspace, estimate_stored_bytes(sources))
        size_bytes, inode_count = (
            MIN_RESULT_BYTES * len(new_subjects),
            MIN_RESULT_INODE_COUNT * len(new_subjects),
        )
        check_directory_space(self._results.path, size_bytes, inode_count, "Give -o another directory.")

    def update_results(self, listed_names: Sequence[str]) -> list[Row]:
        """Bring the directory up to date, and return the rows of results.csv for `listed_names`."""
        results = self._results
        cohort_cells = {subject.name: get_cohort_cells(subject) for subject in self._cohort}
        (results.path / REPORT_FILE).unlink(missing_ok=True)
        remove_stale_results(results, self._states, self._model)
        write_results_manifest(results, listed_names, self._model)
        try:
            pending_subjects = self._reset_failures()
            results.rewrite_journal()
            results.write_table(cohort_cells)
            self._log_kept_results(listed_names)
            self._process_subjects(pending_subjects, cohort_cells)
        finally:
            rows = results.write_table(cohort_cells)
        results.rewrite_journal()
        write_results_report(results, rows)
        return rows

    def _get_sources(self, subject: Subject) -> dict[str, str]:
        return get_model_sources(subject, self._model)

    def _hash_scans(self, subject: Subject) -> str:
        """Return the hash of the scans of `subject`, and record where they are."""
        sources = self._get_sources(subject)
        source_hashes = {name: hash_source_files(self._context, source) for name, source in sources.items()}
        scans_hash = compute_scans_hash(source_hashes)
        record_sources(subject.name, scans_hash, sources)
        return scans_hash

    def _classify_result(self, subject: Subject) -> ResultState:
        sources, scans_hash = {}, None
        try:
            sources = self._get_sources(subject)
            if subject.name not in self._read_failures:
                # The mount point of an unmounted share is an empty directory.
                if empty_sources := [source for source in sources.values() if not list_source_files(source)]:
                    raise SubjectError(f"{empty_sources[0]} is empty. Mount its share, or correct the path.")
                scans_hash = self._hash_scans(subject)
        except (SubjectError, OSError) as error:
            if subject.name not in self._read_failures:
                log_message(f"{subject.name}: {error}")
                self._read_failures[subject.name] = str(error)
        return classify_result(self._results, subject.name, self._model, sources, scans_hash)

    def _reset_failures(self) -> list[Subject]:
        """Replace the earlier run's failures with those known now, and return the subjects to process."""
        pending_subjects = []
        for subject in self._cohort:
            state = self._states.get(subject.name)
            has_result = state in (ResultState.CURRENT, ResultState.EDITED)
            failure = "" if has_result else redact_paths(self._read_failures.get(subject.name, ""), subject)
            self._results.set_failure(subject.name, failure)
            if not failure and state is not ResultState.CURRENT:
                pending_subjects.append(subject)
        # Edited labels come first, as their rows are out of date until they are adopted.
        return sorted(
            pending_subjects, key=lambda subject: self._states.get(subject.name) is not ResultState.EDITED
        )

    def _log_kept_results(self, listed_names: Sequence[str]) -> None:
        if current_count := sum(state is ResultState.CURRENT for state in self._states.values()):
            log_message(f"{current_count} of {len(self._cohort)} subjects have a result already.")
        if unread_count := len(self._read_failures.keys() & self._states.keys()):
            log_message(f"The scans of {unread_count} subjects cannot be read. Their files are kept.")
        stored_names = {name for name, entry in self._results.entries.items() if entry.file_hashes}
        if unlisted_count := len(stored_names.difference(listed_names)):
            log_message(
                f"{self._results.path} has results of {unlisted_count} other subjects. "
                "They stay, and are no longer listed."
            )

    def _process_subjects(self, subjects: Sequence[Subject], cohort_cells: Mapping[str, Row]) -> None:
        if not subjects:
            return
        table_time = time.monotonic()
        for result in iterate_subjects(self._context, "Segmenting", subjects, self._process_subject):
            if result.failure:
                self._results.set_failure(result.subject.name, result.failure)
            if time.monotonic() - table_time > TABLE_INTERVAL_S:
                self._results.write_table(cohort_cells)
                table_time = time.monotonic()

    def _process_subject(self, subject: Subject) -> None:
        """Segment `subject` unless it has a result, and adopt its labels if they were edited."""
        results, name = self._results, subject.name
        if name not in results.entries or not results.entries[name].model_key:
            self._segment_subject(subject)
        if get_subject_files(results.path, results.entries[name]).is_modified(LABELS_FILE):
            try:
                adopt_labels(results, name, self._get_sources(subject))
            except UnreadableLabelsError:
                results.remove_result(name)
                self._segment_subject(subject)

    def _segment_subject(self, subject: Subject) -> None:
        scans_hash, staging_directory = self._hash_scans(subject), self._results.create_staging_directory()
        is_cached = next(self._started_counter) < MAX_CACHED_SUBJECTS
        with nullcontext(self._context) if is_cached else self._context.use_temporary_workspace() as context:
            row = write_subject_results(context, subject, self._model, staging_directory)
        previous_entry = self._results.entries.get(subject.name)
        kept_hashes = previous_entry.file_hashes if previous_entry else {}
        for file_name in kept_hashes:  # a manual correction takes precedence
            (staging_directory / file_name).unlink()
        entry = JournalEntry(
            row=row | {"reason": redact_paths(row["reason"], subject)},
            model_key=self._model.key,
            scans_hash=scans_hash,
            file_hashes=kept_hashes,
            thumbnail_modality=list(self._get_sources(subject))[-1],
            package_version=get_package_versions()["chunkseg"],
        )
        self._results.publish_result(entry, staging_directory)
