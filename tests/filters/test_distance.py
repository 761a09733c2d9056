import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from chunkseg.filters.distance import compute_distance, compute_squared_distance, dilate_mask, erode_mask

shapes = st.tuples(*[st.integers(1, 24)] * 3)
spacings = st.tuples(*[st.floats(0.5, 6)] * 3)


def create_sparse_mask(shape):
    mask = np.random.default_rng(0).random(shape) < 0.01
    mask[0, 0, -1] = True
    return mask


@given(shapes, spacings, st.floats(1, 200))
def test_distances_match_scipy_up_to_limit(shape, spacing, limit_mm):
    mask = create_sparse_mask(shape)
    expected = np.minimum(ndimage.distance_transform_edt(~mask, spacing), limit_mm)
    squared_distances = compute_squared_distance(mask, np.array(spacing), limit_mm)
    np.testing.assert_allclose(np.sqrt(squared_distances), expected, rtol=1e-5)
    np.testing.assert_allclose(compute_distance(mask, spacing, limit_mm), expected, rtol=1e-12)


@given(shapes, spacings, st.sampled_from([0, 0.02, 0.5, 1]))
def test_queried_distances_equal_those_of_whole_transform(shape, spacing, query_fraction):
    mask, query_mask = create_sparse_mask(shape), np.random.default_rng(1).random(shape) < query_fraction
    expected = compute_distance(mask, spacing)[query_mask]
    assert np.array_equal(compute_distance(mask, spacing, query_mask=query_mask), expected)


@pytest.mark.parametrize("limit_mm", [50, np.inf])
def test_distance_to_empty_mask_is_limit(limit_mm):
    assert (compute_distance(np.zeros((3, 4, 5), bool), (1, 1, 1), limit_mm) == limit_mm).all()


def test_distance_rejects_query_mask_of_different_shape():
    with pytest.raises(ValueError, match="query_mask has shape"):
        compute_distance(np.ones((3, 4, 5), bool), (1, 1, 1), query_mask=np.ones((3, 4, 4), bool))


def test_dilate_mask_tolerates_rounded_spacing():
    mask = np.zeros((5, 5, 5), bool)
    mask[2, 2, 2] = True
    assert dilate_mask(mask, np.full(3, 2.000001), 2.0).sum() == 7


def test_erode_mask_ignores_array_edge():
    assert erode_mask(np.ones((4, 5, 6), bool), np.ones(3), 2.0).all()
