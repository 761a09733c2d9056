import io

import numpy as np
import PIL.Image
import pytest
from PIL import ImageColor
from scipy import stats

from chunkseg.evaluation.confidence_intervals import compute_mean_and_margin
from chunkseg.evaluation.plots import plot_distances, plot_scores
from chunkseg.reporting import palette


def decode_png(png):
    return PIL.Image.open(io.BytesIO(png)).convert("RGB")


def find_pixels(png, colour):
    return np.argwhere((np.asarray(decode_png(png)) == ImageColor.getrgb(colour)).all(-1))


def test_confidence_interval_matches_t_test():
    values = np.array([0.7, 0.9, 0.85, 0.6])
    mean, margin = compute_mean_and_margin(np.append(values, [np.nan, np.inf]))
    assert (mean - margin, mean + margin) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_plot_scores_draws_higher_mean_further_right():
    rows = [
        {"site": site, "dice": dice + i / 50} for site, dice in (("A", 0.9), ("B", 0.3)) for i in range(4)
    ]
    png = plot_scores(rows, "dice")
    site_a_x, site_b_x = (find_pixels(png, colour)[:, 1].min() for colour in palette.SERIES_COLOURS[:2])
    assert site_a_x > site_b_x + 300


def test_plot_scores_has_line_per_recipe_and_escapes_names():
    rows = [{"recipe": rf"$\no_{i}$", "site": "_$^$", "dice": i / 32 if i else None} for i in range(32)]
    assert decode_png(plot_scores(rows, "dice")).height > 32 * 20


def test_plot_distances_normalises_counts():
    edges = [0, 1, 2, np.inf]
    plot, scaled_plot, reversed_plot = (
        plot_distances({"a": np.array(counts)}, edges) for counts in ([8, 1, 1], [80, 10, 10], [1, 1, 8])
    )
    assert plot == scaled_plot != reversed_plot
