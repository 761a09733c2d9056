"""Plots of a cohort's scores, as PNG."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.evaluation.confidence_intervals import compute_mean_and_margin
from chunkseg.reporting import palette
from chunkseg.reporting.table import ReportTable, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes


MARKERS = "os^Dv"


def plot_scores(rows: Sequence[Row], metric: str) -> bytes:
    """Plot each recipe's mean `metric` with its 95% confidence interval, over all subjects and by site."""
    table = ReportTable.from_rows(rows)
    values = table.numbers.get(metric, np.full(table.row_count, np.nan))
    indices_by_recipe, indices_by_pair = table.group_rows("recipe"), table.group_rows("recipe", "site")
    recipes = [recipe for (recipe,) in indices_by_recipe]
    sites = sorted(set(table.get_column("site")))
    sites = sites if len(sites) > 1 else []
    axes = _create_axes(height_inches=0.8 + len(recipes) * (0.24 + 0.07 * len(sites)))

    series = {"All subjects": list(indices_by_recipe.values())}
    for site in sites:
        series[f"Site {site or '(none)'}"] = [indices_by_pair.get((recipe, site), []) for recipe in recipes]
    for series_index, (name, groups) in enumerate(series.items()):
        is_overall = series_index == 0
        y_offset = 0.8 * ((series_index + 0.5) / len(series) - 0.5)
        intervals = [compute_mean_and_margin(values[row_indices]) for row_indices in groups]
        means, margins = np.reshape(intervals, (-1, 2)).T
        axes.errorbar(
            means,
            np.arange(len(recipes)) + y_offset,
            xerr=margins,
            fmt=MARKERS[series_index % len(MARKERS)],
            markersize=6 if is_overall else 4,
            color="black" if is_overall else _get_series_colour(series_index - 1),
            label=_escape_label(name),
        )
    finite_values = values[np.isfinite(values)]
    # The wide interval of a small site must not compress the others.
    if finite_values.size and (margin := 0.1 * np.ptp(finite_values)):
        axes.set_xlim(*np.clip(axes.get_xlim(), finite_values.min() - margin, finite_values.max() + margin))
    for recipe_index in range(0, len(recipes), 2):
        axes.axhspan(recipe_index - 0.5, recipe_index + 0.5, color="0.95", zorder=0)
    axes.set_yticks(range(len(recipes)), [_escape_label(recipe) for recipe in recipes])
    axes.set(
        xlabel=f"{_escape_label(metric)} (mean and 95% confidence interval)", ylim=(len(recipes) - 0.5, -0.5)
    )
    axes.grid(axis="x", color="0.85")
    return _render_png(axes)


def plot_distances(histograms: Mapping[str, np.ndarray], edges_mm: ArrayLike) -> bytes:
    """Plot the distances from true voxels to the nearest predicted one (Sjölund et al., Fig. 4).

    `histograms` are counts by recipe name. `edges_mm` has one entry more than each, and may end in infinity.
    """
    edges = np.asarray(edges_mm, float)
    axes = _create_axes(height_inches=2.6)
    for series_index, (name, counts) in enumerate(histograms.items()):
        bar_width = 0.8 / len(histograms)
        percentages = 100 * counts / (counts.sum() or 1)
        axes.bar(
            np.arange(len(counts)) + 0.1 + series_index * bar_width,
            percentages,
            bar_width,
            align="edge",
            color=_get_series_colour(series_index),
            label=_escape_label(name),
        )
    ticks = range(0, len(edges), math.ceil(len(edges) / 16))
    axes.set_xticks(ticks, [f"{edges[tick]:g}".replace("inf", "∞") for tick in ticks])
    axes.set(
        xlabel="Distance from a true voxel to the nearest predicted voxel (mm)", ylabel="True voxels (%)"
    )
    axes.grid(axis="y", color="0.85")
    return _render_png(axes)


def _get_series_colour(series_index: int) -> str:
    return palette.SERIES_COLOURS[series_index % len(palette.SERIES_COLOURS)]


def _escape_label(label: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics, and hides labels that start with `_`."""
    return (" " if label.startswith("_") else "") + label.replace("$", r"\$")


def _create_axes(height_inches: float) -> Axes:
    from matplotlib.figure import Figure

    axes = Figure((7.6, height_inches), dpi=100).add_axes((0, 0, 0.75, 1), axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _render_png(axes: Axes) -> bytes:
    if axes.containers:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    buffer = io.BytesIO()
    axes.figure.canvas.print_figure(buffer, format="png", bbox_inches="tight", metadata={"Software": None})
    return buffer.getvalue()
