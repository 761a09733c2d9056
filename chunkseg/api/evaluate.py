"""The command `chunkseg evaluate`."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Unpack

from chunkseg.api.results import CohortLike, Results, resolve_cohort
from chunkseg.cohorts import Cohort, Subject
from chunkseg.console import log_message
from chunkseg.errors import SubjectError, UsageError
from chunkseg.evaluation.scoring import OVERLAP_METRICS, LabelMapScore, ScoringReference, score_label_map
from chunkseg.execution.context import ExecutionContext, ExecutionOptions, open_context
from chunkseg.execution.scheduling import SubjectResult, map_subjects
from chunkseg.io.csv_tables import read_table, write_table
from chunkseg.io.manifest import read_manifest
from chunkseg.models.model import get_package_versions
from chunkseg.models.recipe import TargetConfig
from chunkseg.outputs.result_rows import Row
from chunkseg.preprocessing.ground_truth import (
    check_label_grid,
    load_ground_truth,
    read_label_mapping,
    require_ground_truth,
)
from chunkseg.preprocessing.ingestion import ingest_scan, ingest_source
from chunkseg.reporting.html_report import write_report
from chunkseg.reporting.redaction import redact_paths
from chunkseg.storage.volume import Pyramid

TRAINING_SUBJECT_WARNING = (
    "the model was trained on a subject of this name. If it is the same subject, the score is too high."
)


def evaluate(
    out: str | PathLike[str],
    cohort: CohortLike,
    *,
    labels: str | None = None,
    **options: Unpack[ExecutionOptions],
) -> Results:
    """Score the results of `segment` against ground truth, and write scores.csv and scores.html beside them.

    The label files are scored as they are now, with any manual corrections. A subject that could not be
    segmented scores as an empty mask, so a failure never raises a mean.

    Parameters
    ----------
    out
        The directory that `segment` wrote, or its `Results`.
    cohort
        The cohort that was segmented, with a column ``label`` or ``ct``.
    labels
        The tumour label scheme, for a recipe with ``target.tumour_labels``.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`. None of them changes a score.

    Returns
    -------
    Results
        The rows of scores.csv.

    Raises
    ------
    UsageError
        If `out` holds no results of `cohort`, or `cohort` has no ground truth.
    """
    results_directory, cohort = Path(out), resolve_cohort(cohort, labels)
    manifest, table_path = read_manifest(results_directory, "results"), results_directory / "results.csv"
    if manifest is None or not table_path.is_file():
        raise UsageError(
            f"{results_directory} holds no results. Give a directory that `chunkseg segment` wrote."
        )
    target, modalities = TargetConfig.model_validate(manifest["target"]), manifest["modalities"]
    result_rows = {row["subject"]: row for row in read_table(table_path)}
    subjects = _select_segmented_subjects(cohort, result_rows, table_path)
    if not set(modalities) & set(cohort.columns):
        cohort.require_columns(modalities[:1], "the scores")
    require_ground_truth(cohort, target)

    display_modalities: dict[str, str] = {}
    with open_context(len(subjects), **options) as context:
        label_mapping = read_label_mapping(context, cohort, target)

        def score_subject(subject: Subject) -> LabelMapScore:
            available = [name for name in modalities if name in subject.scans] or modalities
            reference_modality = available[0]
            display_modalities[subject.name], scan = _select_display_scan(context, subject, available)
            row, prediction = result_rows[subject.name], None
            if row["labels"]:
                prediction = ingest_source(
                    context, str(results_directory.absolute() / row["labels"]), "label"
                ).levels[0]
                check_label_grid(prediction.grid, scan.grid, reference_modality)
            ground_truth = load_ground_truth(context, subject, label_mapping, reference_modality)
            # results.csv is the only record of which modalities the subject had when it was segmented.
            merged_classes = [
                name for name in target.classes if row["labels"] and row.get(f"{name}_ml") == ""
            ]
            reference = ScoringReference(scan, ground_truth, target)
            return context.run_task("score", score_label_map, prediction, reference, merged_classes)

        results = map_subjects(context, "Scoring", subjects, score_subject)

    training_names = set(manifest.get("seen", ())) & {subject.name for subject in subjects}
    if training_names:
        log_message(
            f"The model was trained on {len(training_names)} subjects of these names. They are marked."
        )
    rows = [
        {"recipe": manifest["recipe"]}
        | _create_score_row(result, result_rows[result.subject.name], training_names)
        for result in results
    ]
    longest_row = max(rows, key=len)
    rows = [dict.fromkeys(longest_row) | row for row in rows]
    write_table(results_directory / "scores.csv", rows)
    write_report(
        results_directory / "scores.html",
        title=f"Scores of {manifest['recipe']}",
        rows=rows,
        thumbnails={
            result.subject.name: [(display_modalities[result.subject.name], result.value.thumbnail)]
            for result in results
            if result.value
        },
        recipe=manifest.get("recipe_text", ""),
        versions=get_package_versions(),
    )
    return Results(rows, results_directory)


def _select_segmented_subjects(
    cohort: Cohort, segmented_names: Container[str], table_path: Path
) -> list[Subject]:
    subjects = [subject for subject in cohort if subject.name in segmented_names]
    if not subjects:
        raise UsageError(f"No subject of the cohort is in {table_path}. Give the cohort that was segmented.")
    if len(subjects) < len(cohort):
        log_message(f"Only {len(subjects)} of the cohort's {len(cohort)} subjects are in {table_path}.")
    return subjects


def _select_display_scan(
    context: ExecutionContext, subject: Subject, modalities: Sequence[str]
) -> tuple[str, Pyramid]:
    """Return the last scan on the grid of the labels, as T2 and FLAIR show a lesion better than T1 does."""
    reference_modality, *other_modalities = modalities
    reference_scan = ingest_scan(context, subject, reference_modality)
    for modality in reversed(other_modalities):
        with suppress(SubjectError):
            scan = ingest_scan(context, subject, modality)
            if scan.grid.matches(reference_scan.grid):
                return modality, scan
    return reference_modality, reference_scan


def _create_score_row(
    result: SubjectResult[LabelMapScore], result_row: Mapping[str, str], training_names: Container[str]
) -> Row:
    """Combine a subject's metrics with the status in its `result_row` of results.csv."""
    subject = result.subject
    # Format-1 results hold source paths in their reasons.
    status, reason = result_row["status"], redact_paths(result_row["reason"], subject)
    metrics: Row = result.value.metrics if result.value else {"dice": None}
    if not result_row["labels"]:
        # Without the scan there is no grid to measure distances on, but the overlap is still 0.
        if result.failure and {"label", "ct"} & subject.scans.keys():
            metrics = dict.fromkeys(OVERLAP_METRICS, 0.0)
        reason = f"not segmented: {reason}"
    elif result.failure:
        status, reason = "failed", f"not scored: {result.failure}"
    elif subject.name in training_names:
        status, reason = "check", "; ".join(filter(None, [reason, TRAINING_SUBJECT_WARNING]))
    return {"subject": subject.name, "site": subject.site, **metrics, "status": status, "reason": reason}
