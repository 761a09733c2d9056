"""Means, confidence intervals and paired tests. The unit is the patient, whose scans are not independent."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from chunkseg.evaluation.confidence_intervals import compute_mean_and_margin
from chunkseg.evaluation.scoring import OVERLAP_METRICS
from chunkseg.metrics import compute_dice, compute_jaccard, compute_mcc
from chunkseg.outputs.result_rows import Row

CONFUSION_COLUMNS = ("tp", "fp", "fn", "tn")
ALL_SITES = "(all)"


def pool_by_patient(rows: Iterable[Row]) -> list[Row]:
    """Return one row for each recipe and patient that has a score in `rows`."""
    groups = _group_rows((row for row in rows if row["dice"] is not None), "recipe", "patient")
    return [
        {"recipe": recipe, "patient": patient, "site": patient_rows[0]["site"]} | _pool_scores(patient_rows)
        for (recipe, patient), patient_rows in groups.items()
    ]


def summarise(rows: Sequence[Row]) -> list[Row]:
    """Compute each recipe's mean scores over patients.

    Parameters
    ----------
    rows
        Rows of the scores that `crossval` returns.

    Returns
    -------
    list of dict
        The rows of summary.csv: for each recipe the means over all sites, and then, if there are several, by
        site. Dice, Jaccard and MCC get a 95% interval by Student's t, as ``*_low`` and ``*_high``.
    """
    groups: dict[tuple[str, ...], list[Row]] = {
        (recipe, ALL_SITES): recipe_rows for (recipe,), recipe_rows in _group_rows(rows, "recipe").items()
    }
    if len({row["site"] for row in rows}) > 1:
        groups |= _group_rows(sorted(rows, key=lambda row: row["site"]), "recipe", "site")
    return [
        {"recipe": recipe, "site": site} | _compute_means(group) for (recipe, site), group in groups.items()
    ]


def compute_paired_tests(rows: Sequence[Row]) -> list[Row]:
    """Return Student's paired t-test of every two recipes, on the patients that both have scored.

    `p` is two-sided. `p_holm` is corrected for all the pairs that are tested on the same metric.
    """
    scores_by_recipe = {
        recipe: {row["patient"]: row for row in recipe_rows}
        for (recipe,), recipe_rows in _group_rows(pool_by_patient(rows), "recipe").items()
    }
    tests = []
    for metric in OVERLAP_METRICS:
        pairs: list[Row] = [
            {"recipe": first, "against": second, "measure": metric}
            | _run_paired_test(scores_by_recipe[first], scores_by_recipe[second], metric)
            for first, second in itertools.combinations(scores_by_recipe, 2)
        ]
        corrected_p_values = _apply_holm_correction([pair["p"] for pair in pairs])
        tests += [pair | {"p_holm": p_value} for pair, p_value in zip(pairs, corrected_p_values, strict=True)]
    return tests


def _pool_scores(rows: Sequence[Row]) -> Row:
    """Pool one patient's subjects.

    Overlaps are those of the summed counts, times the fraction of subjects that did not fail. Other metrics
    are means over the subjects that have them.
    """
    scored_rows = [row for row in rows if row["status"] != "failed"]
    if not scored_rows:
        return dict.fromkeys(OVERLAP_METRICS, 0.0)
    pooled = {
        name: float(np.mean([row[name] for row in scored_rows if row.get(name) is not None]))
        for name in _list_metric_names(scored_rows)
    }
    tp, fp, fn, tn = (sum(row[column] for row in scored_rows) for column in CONFUSION_COLUMNS)
    overlaps = {
        "dice": compute_dice(tp, fp, fn),
        "jaccard": compute_jaccard(tp, fp, fn),
        "mcc": compute_mcc(tp, fp, fn, tn),
    }
    return pooled | {
        name: float(overlap) * len(scored_rows) / len(rows) for name, overlap in overlaps.items()
    }


def _list_metric_names(rows: Iterable[Row]) -> list[str]:
    return list(
        dict.fromkeys(name for row in rows for name, value in row.items() if isinstance(value, float))
    )


def _compute_means(rows: Sequence[Row]) -> Row:
    patient_rows = pool_by_patient(rows)
    means: Row = {"patients": len(patient_rows), "failed": sum(row["status"] == "failed" for row in rows)}
    for name in _list_metric_names(patient_rows):
        mean, margin = compute_mean_and_margin(np.array([row.get(name, math.nan) for row in patient_rows]))
        means[name] = mean
        if name in OVERLAP_METRICS:
            means |= {f"{name}_low": mean - margin, f"{name}_high": mean + margin}
    return means


def _run_paired_test(first_scores: Mapping[str, Row], second_scores: Mapping[str, Row], metric: str) -> Row:
    from scipy import stats

    patients = [patient for patient in first_scores if patient in second_scores]
    differences = np.array([first_scores[name][metric] - second_scores[name][metric] for name in patients])
    mean, margin = compute_mean_and_margin(differences)
    if len(patients) < 2:
        p_value = math.nan
    elif np.ptp(differences) == 0:  # the t statistic is undefined
        p_value = float(mean == 0)
    else:
        p_value = float(stats.ttest_1samp(differences, 0).pvalue)
    return {
        "patients": len(patients),
        "difference": mean,
        "low": mean - margin,
        "high": mean + margin,
        "p": p_value,
    }


def _apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)  # NaN comes last, and stays NaN
    factors = np.isfinite(p_values).sum() - np.arange(len(p_values))
    corrected = np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * factors)
    return np.minimum(corrected, 1).tolist()


def _group_rows(rows: Iterable[Row], *columns: str) -> dict[tuple[str, ...], list[Row]]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[column] for column in columns), []).append(row)
    return groups
