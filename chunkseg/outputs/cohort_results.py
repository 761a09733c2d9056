"""The files of a results directory that describe the whole cohort: the manifest and the report."""

from collections.abc import Sequence

from chunkseg.models.model import Model, get_package_versions
from chunkseg.models.recipe_io import format_recipe
from chunkseg.outputs.result_rows import Row
from chunkseg.outputs.results_directory import (
    REPORT_FILE,
    THUMBNAIL_FILE,
    ResultsDirectory,
    get_subject_files,
)
from chunkseg.reporting.html_report import write_report
from chunkseg.reporting.table import ReportTable

MAX_REPORT_THUMBNAILS = 500  # a browser cannot open a page with many more


def write_results_manifest(results: ResultsDirectory, subject_names: Sequence[str], model: Model) -> None:
    """Make `results` list `subject_names`, and record what `evaluate` and `export` need of `model`."""
    recipe = model.recipe
    results.update_manifest(
        recipe=recipe.name,
        modalities=recipe.modalities,
        target=recipe.target.model_dump(),
        versions=get_package_versions(),
        subjects=list(subject_names),
        seen=model.find_training_subjects(subject_names),
        recipe_text=format_recipe(recipe),
    )


def write_results_report(results: ResultsDirectory, table_rows: Sequence[Row]) -> None:
    """Write report.html, with the thumbnails of the worst subjects.

    Of `table_rows`, the rows of results.csv, only `site` is used. The cohort's other columns and the user's
    may identify a patient.
    """
    site_by_name = {row["subject"]: row.get("site") or "" for row in table_rows}
    listed_rows = [row for row in results.get_listed_rows().values() if row]
    empty_row = dict.fromkeys(max(listed_rows, key=len, default=()))
    rows: list[Row] = [empty_row | row | {"site": site_by_name[row["subject"]]} for row in listed_rows]
    rows_worst_first = [rows[index] for index in ReportTable.from_rows(rows).order_worst_first()]
    thumbnails = {}
    for row in [row for row in rows_worst_first if row["labels"]][:MAX_REPORT_THUMBNAILS]:
        entry = results.entries[row["subject"]]
        path = get_subject_files(results.path, entry).directory / THUMBNAIL_FILE
        if path.is_file():
            thumbnails[entry.subject_name] = [(entry.thumbnail_modality, path.read_bytes())]
    manifest = results.manifest
    write_report(
        results.path / REPORT_FILE,
        title=f"Segmentation with {manifest['recipe']}",
        rows=rows,
        thumbnails=thumbnails,
        recipe=manifest["recipe_text"],
        versions=manifest["versions"],
        label_names=dict(enumerate(manifest["target"]["classes"], 1)),
    )
