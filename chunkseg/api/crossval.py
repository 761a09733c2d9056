"""The command `chunkseg crossval`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from chunkseg.api.results import CohortLike, Results, resolve_cohort
from chunkseg.evaluation.cross_validation import CrossValidation
from chunkseg.evaluation.folds import VALIDATION_FOLD, check_atlas_leakage, create_folds
from chunkseg.evaluation.method_resolution import resolve_methods
from chunkseg.evaluation.plots import plot_distances, plot_scores
from chunkseg.evaluation.scoring import DISTANCE_EDGES_MM
from chunkseg.evaluation.statistics import ALL_SITES, compute_paired_tests, pool_by_patient, summarise
from chunkseg.execution.context import ExecutionOptions, open_context
from chunkseg.io.csv_tables import write_table
from chunkseg.io.manifest import check_output_directory, replace_directory_contents
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import get_package_versions
from chunkseg.models.recipe import Recipe
from chunkseg.outputs.result_rows import Row
from chunkseg.preprocessing.ground_truth import read_label_mapping, require_ground_truth
from chunkseg.reporting.html_report import render_table_html, write_report

RecipeLike = str | Path | Recipe
PLOT_TITLE_BY_METRIC = {"dice": "Dice", "jaccard": "Jaccard", "mcc": "MCC"}


@dataclass(frozen=True)
class Comparison(Results):
    """The result of `crossval`.

    Attributes
    ----------
    rows, summary, pairs, choices
        The rows of scores.csv, summary.csv, pairs.csv and folds.csv.
    figures
        The title and the image of each plot and rendering.
    """

    summary: Sequence[Row] = ()
    pairs: Sequence[Row] = ()
    choices: Sequence[Row] = ()
    figures: Sequence[tuple[str, bytes]] = ()

    @property
    def overall(self) -> list[Row]:
        """Each recipe's row of `summary` over all sites."""
        return [row for row in self.summary if row["site"] == ALL_SITES]

    def __str__(self) -> str:
        name_width = max(len(row["recipe"]) for row in self.overall)
        lines = [
            f"{row['recipe']:<{name_width}}  Dice {row['dice']:.3f} "
            f"({row['dice_low']:.3f} to {row['dice_high']:.3f}), "
            f"Jaccard {row['jaccard']:.3f}, MCC {row['mcc']:.3f}, n = {row['patients']}"
            for row in self.overall
            if row["patients"]
        ]
        status_counts = Results([{"status": row["status"]} for row in self], self.path)
        return "\n".join([*lines, str(status_counts)])

    def _repr_html_(self) -> str:
        return render_table_html(self.overall, len(self.overall))


def crossval(
    cohort: CohortLike,
    recipes: RecipeLike | Sequence[RecipeLike],
    out: str | Path,
    *,
    folds: str | int = "5",
    atlas: str | Path | None = None,
    labels: str | None = None,
    gpu: bool = False,
    **options: Unpack[ExecutionOptions],
) -> Comparison:
    """Cross-validate recipes and baselines, with all subjects of a patient in one fold.

    Parameters
    ----------
    cohort
        A cohort table, a directory in a known layout, or a `Cohort`, with ground truth.
    recipes
        One or more recipes, sets of recipes or names of baselines.
    out
        The directory for the tables, the plots and report.html.
    folds
        A number, ``"site"``, ``"loo"`` or ``"split"``. A split trains on half of the patients, validates on a
        quarter and tests on a quarter, and only the test patients are summarised.
    atlas
        An atlas that was built from no test subject. The volumes that it lacks are built in each fold.
    labels
        The tumour label scheme, for recipes with ``target.tumour_labels``.
    gpu
        Whether to train networks on this host's NVIDIA GPU, and to predict on each worker's.
    **options
        `workspace`, `workers`, `scheduler` and `chunk`. None of them changes a score.

    Returns
    -------
    Comparison
        The scores, their summary and the paired tests.

    Raises
    ------
    UsageError
        If an argument is invalid, or a fold has no usable training subject.
    """
    cohort, output_directory = resolve_cohort(cohort, labels), Path(out)
    names, methods = resolve_methods(
        [recipes] if isinstance(recipes, str | os.PathLike | Recipe) else recipes
    )
    for method in methods:
        cohort.require_columns(method.recipe.required_modalities, f"the recipe {method.names[0]}")
        require_ground_truth(cohort, method.recipe.target)
    cohort_folds = create_folds(cohort, folds)
    check_output_directory(output_directory, "crossval")
    input_atlas = Atlas.load(atlas) if atlas else None
    if input_atlas:
        check_atlas_leakage(cohort, cohort_folds, input_atlas.subjects)

    with open_context(len(cohort), use_gpu=gpu, **options) as context:
        validations = [
            CrossValidation(context, method, read_label_mapping(context, cohort, method.recipe.target))
            for method in methods
        ]
        for validation in validations:
            validation.run_folds(cohort_folds, input_atlas)
        rows = _collect_score_rows(validations, names)
        test_rows = [row for row in rows if folds != "split" or row["fold"] != VALIDATION_FOLD]
        plots = _create_plots(validations, test_rows)
        renderings = [figure for validation in validations for figure in validation.render_extreme_cases()]

    comparison = Comparison(
        rows,
        output_directory,
        summary=summarise(test_rows),
        pairs=compute_paired_tests(test_rows),
        choices=[row for validation in validations for row in validation.fold_rows],
        figures=[*plots.items(), *renderings],
    )
    manifest = {"recipes": names, "folds": str(folds), "versions": get_package_versions()}
    with replace_directory_contents(output_directory, "crossval", manifest) as staging_directory:
        _write_tables_and_plots(staging_directory, comparison, plots)
        _write_comparison_report(staging_directory / "report.html", comparison, validations)
    return comparison


def _collect_score_rows(validations: Sequence[CrossValidation], names: Sequence[str]) -> list[Row]:
    """Return all rows with the same columns, in the order of `names` and then by subject."""
    rows = [row for validation in validations for row in validation.score_rows]
    empty_row = dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row)
    rows.sort(key=lambda row: (names.index(row["recipe"]), row["subject"]))
    return [empty_row | row for row in rows]


def _create_plots(validations: Sequence[CrossValidation], test_rows: Sequence[Row]) -> dict[str, bytes]:
    """Return PNG images by title."""
    patient_rows = pool_by_patient(test_rows)
    if not patient_rows:
        return {}
    test_names = {row["subject"] for row in test_rows}
    histogram_by_recipe = {}
    for validation in validations:
        for name, evaluations in validation.evaluations.items():
            histograms = [
                evaluation.artifacts.distance_histogram
                for subject, evaluation in evaluations.items()
                if evaluation.artifacts and subject.name in test_names
            ]
            if histograms:
                histogram_by_recipe[name] = np.sum(histograms, axis=0)
    plots = {title: plot_scores(patient_rows, metric) for metric, title in PLOT_TITLE_BY_METRIC.items()}
    return plots | {"Distances": plot_distances(histogram_by_recipe, DISTANCE_EDGES_MM)}


def _write_tables_and_plots(directory: Path, comparison: Comparison, plots: Mapping[str, bytes]) -> None:
    tables = {
        "scores.csv": comparison.rows,
        "summary.csv": comparison.summary,
        "pairs.csv": comparison.pairs,
        "folds.csv": comparison.choices,
    }
    for file_name, rows in tables.items():
        if rows:
            write_table(directory / file_name, rows)
    for title, png in plots.items():
        (directory / f"{title.lower()}.png").write_bytes(png)


def _write_comparison_report(
    path: Path, comparison: Comparison, validations: Sequence[CrossValidation]
) -> None:
    tables = {"Means, with 95% confidence intervals": comparison.overall}
    best_name = max(comparison.overall, key=lambda row: row.get("dice", 0))["recipe"]
    dice_pairs = [row for row in comparison.pairs if row["measure"] == "dice"]
    if best_pairs := [row for row in dice_pairs if best_name in (row["recipe"], row["against"])]:
        tables[f"Paired t-tests with {best_name}"] = best_pairs
    thumbnails = {
        f"{name}/{subject.name}": [
            (
                validation.method.recipe.select_reference_modality(subject.scans),
                evaluation.artifacts.thumbnail,
            )
        ]
        for validation in validations
        for name, evaluations in validation.evaluations.items()
        for subject, evaluation in evaluations.items()
        if evaluation.artifacts
    }
    write_report(
        path,
        title="Scores on held-out patients",
        rows=comparison.rows,
        key_columns=("recipe", "subject"),
        thumbnails=thumbnails,
        figures=comparison.figures,
        tables=tables,
        versions=get_package_versions(),
    )
