import numpy as np
import pytest
from scipy import stats

from chunkseg.evaluation.statistics import compute_paired_tests, pool_by_patient, summarise


def create_row(recipe, patient, tp, fp=0, fn=0, site="A"):
    counts = {"tp": tp, "fp": fp, "fn": fn, "tn": 1000}
    scores = {"dice": 2 * tp / (2 * tp + fp + fn), "rms_mm": float(fp)}
    return {"recipe": recipe, "patient": patient, "site": site, "status": "ok"} | counts | scores


def create_failed_row(recipe, patient, dice):
    return {"recipe": recipe, "patient": patient, "site": "A", "status": "failed", "dice": dice}


def create_random_rows(recipe, seed):
    errors = np.random.default_rng(seed).integers(10, 40 + 15 * seed, 12).tolist()
    return [create_row(recipe, f"p{index}", 100, fp, site="AB"[index % 2]) for index, fp in enumerate(errors)]


def get_dice_values(rows):
    return [row["dice"] for row in rows]


def test_pool_by_patient_sums_counts():
    [patient] = pool_by_patient([create_row("a", "p", 90), create_row("a", "p", 5, 4, 6)])
    assert patient["dice"] == pytest.approx(190 / 200)
    assert patient["rms_mm"] == 2


def test_summarise_gives_t_interval_overall_and_by_site():
    rows = create_random_rows("a", 0)
    for summary, site_rows in zip(summarise(rows), (rows, rows[::2], rows[1::2]), strict=True):
        assert summary["patients"] == len(site_rows)
        interval = stats.ttest_1samp(get_dice_values(site_rows), 0).confidence_interval()
        assert (summary["dice_low"], summary["dice_high"]) == pytest.approx(interval)


def test_failure_lowers_mean_unless_ground_truth_is_missing():
    rows = [create_row("a", "p", 9), create_failed_row("a", "q", 0.0), create_failed_row("a", "r", None)]
    [summary] = summarise(rows)
    assert (summary["patients"], summary["failed"], summary["dice"]) == (2, 2, 0.5)
    assert pool_by_patient([create_row("a", "p", 9), create_failed_row("a", "p", 0.0)])[0]["dice"] == 0.5


def test_paired_tests_match_patients_and_apply_holm_correction():
    rows_by_recipe = {name: create_random_rows(name, seed) for seed, name in enumerate("abc")}
    tests = compute_paired_tests([*rows_by_recipe["a"], *rows_by_recipe["b"][::-1], *rows_by_recipe["c"]])[:3]
    for test in tests:
        expected = stats.ttest_rel(
            get_dice_values(rows_by_recipe[test["recipe"]]), get_dice_values(rows_by_recipe[test["against"]])
        )
        assert test["p"] == pytest.approx(expected.pvalue)
        assert (test["low"], test["high"]) == pytest.approx(expected.confidence_interval())
    tests.sort(key=lambda test: test["p"])
    expected_p_values = np.maximum.accumulate(
        [test["p"] * factor for test, factor in zip(tests, (3, 2, 1), strict=True)]
    )
    assert [test["p_holm"] for test in tests] == pytest.approx(np.minimum(expected_p_values, 1))


def test_p_value_is_one_for_equal_scores_and_nan_for_one_patient():
    assert {
        test["p"] for test in compute_paired_tests(create_random_rows("a", 0) + create_random_rows("b", 0))
    } == {1}
    assert np.isnan(compute_paired_tests([create_row("a", "p", 9), create_row("b", "p", 5, 5)])[0]["p_holm"])


def test_metric_without_value_is_excluded_from_means():
    rows = [
        create_row("a", "p", 9) | {"dice_enhancing": 0.8},
        create_row("a", "p", 9) | {"dice_enhancing": None},
        create_row("a", "q", 9) | {"dice_enhancing": None},
    ]
    [summary] = summarise(rows)
    assert (summary["patients"], summary["dice_enhancing"]) == (2, 0.8)
