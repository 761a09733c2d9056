import numpy as np

from chunkseg.filters.regions import compute_bounding_box, fill_holes, keep_large_components


def test_bounding_box_with_margin_is_clipped_to_array():
    mask = np.zeros((5, 6, 7), bool)
    mask[0, 2:4, 6] = True
    assert compute_bounding_box(mask, margin=1) == (slice(0, 2), slice(1, 5), slice(5, 7))


def test_keep_large_components_selects_by_fraction_of_largest():
    mask = np.array([[[1, 0, 1, 1, 1, 1, 0, 1, 1]]], bool)
    assert [keep_large_components(mask, fraction).sum() for fraction in (1.0, 0.5, 0.1)] == [4, 6, 7]


def test_fill_holes_fills_cavity_that_touches_array_edge():
    expected = np.zeros((1, 9, 9), bool)
    expected[:, :7, 1:8] = True
    mask = expected.copy()
    mask[:, :5, 3:6] = False
    assert np.array_equal(fill_holes(mask), expected)
