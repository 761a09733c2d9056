import math

import numpy as np
from hypothesis import given, strategies
from scipy.special import softmax

from chunkseg.geometry import Grid
from chunkseg.inference.network_predictor import (
    MAX_TILE_VOXELS,
    TILE_HALO_VOXELS,
    NetworkBlockSpec,
    quantise_softmax,
)


@given(strategies.tuples(*[strategies.integers(2, 900)] * 3), strategies.sampled_from([2, 16, 64]))
def test_tiles_are_bounded_and_aligned_with_stride(shape, stride):
    plan = NetworkBlockSpec((), TILE_HALO_VOXELS, stride).create_chunk_plan(Grid.from_spacing(shape), 8)
    for index in plan.list_indices():
        bounds = plan.get_bounds(index)
        assert all(side.start % stride == 0 for side in bounds.core_box)
        assert all(
            side.stop - side.start >= min(TILE_HALO_VOXELS, length)
            for side, length in zip(bounds.core_box, shape, strict=True)
        )
        assert math.prod(side.stop - side.start for side in bounds.padded_box) <= MAX_TILE_VOXELS


def test_quantise_softmax_equals_scipy_within_rounding():
    random = np.random.default_rng(0)
    logits, mask = random.normal(0, 6, (4, 9, 10, 11)).astype(np.float32), random.random((9, 10, 11)) < 0.8
    actual = quantise_softmax(logits, mask)
    np.testing.assert_allclose(actual, 255 * softmax(logits, axis=0)[1:] * mask, atol=1.001)
    assert actual.sum(axis=0).max() == 255
