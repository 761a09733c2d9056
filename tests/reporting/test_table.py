import numpy as np
import pytest

from chunkseg.reporting.strip_plots import create_strip_plots
from chunkseg.reporting.table import ReportTable


def test_order_worst_first_ranks_status_before_metrics():
    rows = [
        {"status": "ok", "dice": 0.9},
        {"status": "ok", "dice": 0.2},
        {"status": "check", "dice": 0.95},
        {"status": "failed"},
    ]
    assert ReportTable.from_rows(rows).order_worst_first() == [3, 2, 1, 0]


def test_order_worst_first_prefers_estimated_dice_to_uncertainty():
    rows = [
        {"status": status, "estimated_dice": estimate, "uncertainty": estimate}
        for status, estimate in (("ok", 0.9), ("ok", 0.5), ("check", 0.7), ("check", 0.6))
    ]
    assert ReportTable.from_rows(rows).order_worst_first() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("metric", "expected_order"), [("dice", [2, 0, 1]), ("uncertainty", [2, 1, 0]), ("alignment", [2, 0, 1])]
)
def test_order_worst_first_follows_metric_direction_with_missing_first(metric, expected_order):
    table = ReportTable.from_rows([{metric: value} for value in (0.1, 0.8, None)])
    assert table.order_worst_first() == expected_order


def test_from_rows_keeps_identifiers_as_text_and_aligns_decimals():
    rows = [
        {"subject": "007", "site": "01", "dice": "0.91234", "skull_ml": np.float32(612.34), "fold": 1},
        {"subject": "1e3", "site": "02", "dice": np.nan, "skull_ml": np.inf, "fold": 2},
    ]
    assert ReportTable.from_rows(rows).get_row_cells() == [
        ("007", "01", "0.912", "612.3", "1"),
        ("1e3", "02", "", "inf", "2"),
    ]


def test_strip_plots_count_missing_values():
    rows = [{"site": site, "dice": dice} for site, dice in (("A", 0.8), ("A", 0.6), ("B", 0.1), ("B", None))]
    (plot,) = create_strip_plots(ReportTable.from_rows(rows))
    assert [(strip.group, strip.mean, strip.standard_deviation, strip.count) for strip in plot.strips] == [
        ("All subjects", "0.500", "0.361", "3 of 4"),
        ("Site A", "0.700", "0.141", "2"),
        ("Site B", "0.100", "", "1 of 2"),
    ]


def test_strip_plots_separate_recipes():
    (plot,) = create_strip_plots(
        ReportTable.from_rows([{"recipe": "a", "dice": 0.2}, {"recipe": "b", "dice": 0.8}])
    )
    assert [(strip.group, strip.mean) for strip in plot.strips] == [("a", "0.200"), ("b", "0.800")]
