import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from chunkseg.features import Block, Voxels
from chunkseg.inference.multiplanar import iterate_planar_views


def compute_view_weights(gradient):
    guide = np.tensordot(gradient, np.indices((3, 3, 3)), 1).astype(np.float32)
    central_voxel = Voxels(np.array([13]), guide.shape)
    views = iterate_planar_views(Block({"guide": guide}, 1.0), central_voxel, "guide")
    return {view.axes: float(weights[0]) for view, weights in views}


@given(st.tuples(*[st.floats(-1, 1)] * 3))
def test_view_weights_sum_to_one(gradient):
    weights = compute_view_weights(gradient).values()
    assert min(weights) >= 0
    assert np.isclose(sum(weights), 1)


def test_tangential_plane_has_zero_weight():
    assert compute_view_weights((1, 0, 0)) == {(0, 1): 0.5, (0, 2): 0.5, (1, 2): 0}
    assert compute_view_weights((0, 1, 1)) == {(0, 1): 0, (0, 2): 0, (1, 2): 1}
