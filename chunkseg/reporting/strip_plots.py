"""The strip plots at the top of a report: the distribution of each metric, by recipe and site."""

from dataclasses import dataclass

import numpy as np

from chunkseg.reporting.table import ReportTable, format_numbers

STRIP_WIDTH, STRIP_HEIGHT = 260, 18  # in SVG units
MAX_GROUPS = 24
JITTER_STEP = 0.618  # the golden ratio spreads consecutive rows evenly
METRIC_DESCRIPTIONS = {
    "hd95_mm": "surface distance, 95th percentile",
    "estimated_dice": "predicted without ground truth",
    "alignment": "correlation with the template",
    "coverage": "fraction of the region in the scan",
    "uncertainty": "fraction of the result that is uncertain",
}


@dataclass(frozen=True)
class Strip:
    """One group's values of one metric. The statistics are formatted, and `marker_path` is SVG path data."""

    group: str
    count: str
    mean: str
    standard_deviation: str
    mean_x: float | None
    marker_path: str


@dataclass(frozen=True)
class StripPlot:
    """The strips of one metric, on a common axis from `minimum` to `maximum`."""

    metric: str
    minimum: str
    maximum: str
    strips: list[Strip]


def create_strip_plots(table: ReportTable) -> list[StripPlot]:
    """Create a plot for each Dice score, volume and quality metric that has a finite value.

    Parameters
    ----------
    table : ReportTable
        Rows are grouped by the columns ``recipe`` and ``site``. Recipes are never pooled.

    Returns
    -------
    list of StripPlot
    """
    groups = _group_by_recipe_and_site(table)
    metrics = [column for column in table.numbers if "dice" in column]
    metrics += [column for column in table.numbers if column.endswith("_ml") or column in METRIC_DESCRIPTIONS]
    return [
        _create_strip_plot(metric, table.numbers[metric], groups)
        for metric in metrics
        if np.isfinite(table.numbers[metric]).any()
    ]


def _group_by_recipe_and_site(table: ReportTable) -> dict[str, list[int]]:
    """Map each strip's label to its row indices."""
    rows_by_recipe, rows_by_recipe_and_site = table.group_rows("recipe"), table.group_rows("recipe", "site")
    has_one_recipe = len(rows_by_recipe) == 1
    show_sites = has_one_recipe or len(rows_by_recipe_and_site) <= MAX_GROUPS
    groups = {}
    for (recipe,), row_indices in rows_by_recipe.items():
        groups["All subjects" if has_one_recipe else recipe] = row_indices
        sites = sorted(site for site_recipe, site in rows_by_recipe_and_site if site_recipe == recipe)
        if show_sites and len(sites) > 1:
            prefix = "" if has_one_recipe else f"{recipe}: "
            for site in sites:
                groups[f"{prefix}Site {site or '(none)'}"] = rows_by_recipe_and_site[recipe, site]
    return groups


def _create_strip_plot(metric: str, values: np.ndarray, groups: dict[str, list[int]]) -> StripPlot:
    is_finite = np.isfinite(values)
    minimum, maximum = values[is_finite].min(), values[is_finite].max()
    if maximum > minimum:
        x = STRIP_WIDTH * (values - minimum) / (maximum - minimum)
    else:
        x = np.full(len(values), STRIP_WIDTH / 2)
    jitter = (0.5 + JITTER_STEP * np.arange(len(values))) % 1
    y = STRIP_HEIGHT * (0.2 + 0.6 * jitter)

    strips = []
    for group, group_indices in groups.items():
        indices = [index for index in group_indices if is_finite[index]]
        is_complete = len(indices) == len(group_indices)
        mean = values[indices].mean() if indices else np.nan
        standard_deviation = values[indices].std(ddof=1) if len(indices) > 1 else np.nan
        mean_text, deviation_text = format_numbers(np.array([mean, standard_deviation]), values)
        strips.append(
            Strip(
                group,
                count=str(len(indices)) if is_complete else f"{len(indices)} of {len(group_indices)}",
                mean=mean_text,
                standard_deviation=deviation_text,
                mean_x=round(x[indices].mean(), 1) if indices else None,
                marker_path="".join(f"M{x[index]:.1f} {y[index]:.0f}h0" for index in indices),
            )
        )
    minimum_text, maximum_text = format_numbers(np.array([minimum, maximum]), values)
    return StripPlot(metric, minimum_text, maximum_text, strips)
