import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import f1_score, jaccard_score, matthews_corrcoef

from chunkseg.metrics import (
    compute_dice,
    compute_distance_histogram,
    compute_jaccard,
    compute_mcc,
    compute_metrics,
    find_best_threshold,
)

UNIT_SPACING = (1.0, 1.0, 1.0)


def create_row_mask(*indices):
    return np.isin(np.arange(8), indices).reshape(1, 1, 8)


def draw_mask_pair(seed):
    """Return two smooth or noisy masks and their spacing, in a volume or in a slice along any axis."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(4, 24, 4)
    shape[seed % 4] = 1
    fields = [ndimage.gaussian_filter(rng.normal(size=shape[:3]), rng.uniform(0, 3)) for _ in range(2)]
    prediction, ground_truth = (
        field >= np.quantile(field, rng.choice([0.2, 0.7, 0.98, 1])) for field in fields
    )
    return prediction, ground_truth, rng.uniform(0.4, 4, 3)


def compute_scipy_distances(source, target, spacing):
    return ndimage.distance_transform_edt(~target, spacing)[source]


def extract_surface(mask):
    return mask ^ ndimage.binary_erosion(mask.squeeze()).reshape(mask.shape)


@pytest.mark.parametrize("seed", range(60))
def test_distance_metrics_match_scipy(seed):
    prediction, ground_truth, spacing = draw_mask_pair(seed)
    to_truth = compute_scipy_distances(prediction, ground_truth, spacing)
    to_prediction = compute_scipy_distances(ground_truth, prediction, spacing)
    metrics = compute_metrics(prediction, ground_truth, spacing)
    assert metrics["rms_mm"] == pytest.approx(np.sqrt((np.mean(to_truth**2) + np.mean(to_prediction**2)) / 2))
    assert metrics["within_3mm"] == pytest.approx(np.mean(to_prediction < 3))

    surfaces = extract_surface(prediction), extract_surface(ground_truth)
    percentiles = [
        np.percentile(compute_scipy_distances(*pair, spacing), 95) for pair in (surfaces, surfaces[::-1])
    ]
    assert metrics["hd95_mm"] == pytest.approx(max(percentiles))

    edges_mm = [0, 1, 2, 5, np.inf]
    histogram = compute_distance_histogram(prediction, ground_truth, spacing, edges_mm)
    np.testing.assert_array_equal(histogram, np.histogram(to_prediction, edges_mm)[0])


@pytest.mark.parametrize("seed", range(4))
def test_overlap_metrics_match_scikit_learn(seed):
    prediction, ground_truth, spacing = draw_mask_pair(seed)
    metrics = compute_metrics(prediction, ground_truth, spacing)
    for name, reference_metric in ("dice", f1_score), ("jaccard", jaccard_score), ("mcc", matthews_corrcoef):
        assert metrics[name] == pytest.approx(reference_metric(ground_truth.ravel(), prediction.ravel()))
    counts = np.bincount((2 * ground_truth + prediction).ravel(), minlength=4).tolist()
    assert [metrics[name] for name in ("tn", "fp", "fn", "tp")] == counts
    assert metrics["volume_ratio"] == prediction.sum() / ground_truth.sum()


def test_rms_covers_all_voxels_and_weights_directions_equally():
    assert compute_metrics(create_row_mask(0), create_row_mask(3), UNIT_SPACING)["rms_mm"] == 3
    assert compute_metrics(create_row_mask(0), create_row_mask(0, 2), UNIT_SPACING)["rms_mm"] == 1


@pytest.mark.parametrize("spacing_mm", [1.0, 0.99999994])
def test_within_3mm_excludes_exactly_3mm(spacing_mm):
    assert compute_metrics(create_row_mask(0), create_row_mask(2, 3), (spacing_mm,) * 3)["within_3mm"] == 0.5


def test_two_empty_masks_agree_and_one_empty_mask_has_diagonal_distance():
    names = "dice", "jaccard", "mcc", "within_3mm", "volume_ratio", "rms_mm", "hd95_mm"
    empty_mask = create_row_mask()
    for prediction, ground_truth, expected in [
        (empty_mask, empty_mask, [1, 1, 1, 1, 1, 0, 0]),
        (empty_mask, create_row_mask(1), [0, 0, 0, 0, 0, 8, 8]),
        (create_row_mask(1), empty_mask, [0, 0, 0, 0, np.nan, 8, 8]),
    ]:
        metrics = compute_metrics(prediction, ground_truth, UNIT_SPACING)
        np.testing.assert_array_equal([metrics[name] for name in names], expected)
    histogram = compute_distance_histogram(empty_mask, create_row_mask(1, 2), UNIT_SPACING, [0, 5, np.inf])
    assert histogram.tolist() == [0, 2]


def test_compute_metrics_rejects_masks_of_different_shapes():
    with pytest.raises(ValueError, match="same 3D grid"):
        compute_metrics(create_row_mask(1), np.ones((2, 1, 8), bool), UNIT_SPACING)


def test_overlap_metrics_accept_arrays_of_large_counts():
    correct_counts, error_counts = np.array([3 * 10**9, 0]), np.array([10**9, 0])
    assert compute_dice(correct_counts, error_counts, error_counts).tolist() == [0.75, 1]
    assert compute_jaccard(correct_counts, error_counts, error_counts).tolist() == [0.6, 1]
    assert compute_mcc(correct_counts, error_counts, error_counts, correct_counts).tolist() == [0.5, 1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("metric", "reference_metric"), [("mcc", matthews_corrcoef), ("dice", f1_score)])
def test_find_best_threshold_matches_exhaustive_search(metric, reference_metric, seed):
    rng = np.random.default_rng(seed)
    ground_truth = rng.random(200) < 0.3
    scores = (ground_truth + rng.normal(size=200)).round().astype(np.float32)  # with many ties
    threshold, value = find_best_threshold(scores, ground_truth, metric)
    expected = max(reference_metric(ground_truth, scores >= level) for level in np.unique(scores))
    assert value == pytest.approx(expected)
    assert value == pytest.approx(reference_metric(ground_truth, scores > threshold))
    assert threshold not in scores


def test_find_best_threshold_separates_adjacent_floats():
    scores = np.array([np.nextafter(np.float32(1), np.float32(0)), 1], np.float32)
    threshold, _ = find_best_threshold(scores, np.array([False, True]), "dice")
    assert (scores > threshold).tolist() == [False, True]
