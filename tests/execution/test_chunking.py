import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from chunkseg.execution.chunking import ChunkPlan, map_chunks
from chunkseg.execution.context import open_context
from chunkseg.execution.tasks import TaskSpec
from chunkseg.geometry import Grid


@given(st.tuples(*[st.integers(1, 70)] * 3), st.integers(8, 40), st.integers(0, 20))
def test_chunks_tile_grid_and_none_is_thinner_than_halo(shape, chunk_size, halo_voxels):
    plan, visit_counts = (
        ChunkPlan.from_grid(Grid.from_spacing(shape), chunk_size, halo_voxels),
        np.zeros(shape, int),
    )
    for index in plan.list_indices():
        box = plan.get_bounds(index).core_box
        visit_counts[box] += 1
        assert all(side.stop - side.start >= min(halo_voxels, n) for side, n in zip(box, shape, strict=True))
    assert (visit_counts == 1).all()


@pytest.mark.parametrize("shape", [(20, 17, 9), (1, 30, 19), (2, 9, 25)])
def test_map_chunks_equals_filter_on_whole_array(shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    plan, actual = ChunkPlan.from_grid(Grid.from_spacing(shape), 8, 3), np.zeros_like(values)

    def consume(block, bounds):
        actual[bounds.core_box] = ndimage.maximum_filter(block[0], 7)[bounds.local_core_box]

    with open_context(1) as context:
        context.executor.compute(
            map_chunks(plan, TaskSpec("produce", lambda box: values[box][None]), TaskSpec("consume", consume))
        )
    assert np.array_equal(actual, ndimage.maximum_filter(values, 7))


def test_map_chunks_produces_only_requested_chunk_and_neighbours():
    plan, produced_starts = ChunkPlan.from_grid(Grid.from_spacing((1, 8, 80)), 8, 1), []

    def produce(box):
        produced_starts.append(box[2].start)
        return np.zeros((1, 1, 8, 8), np.float32)

    with open_context(1) as context:
        context.executor.compute(
            map_chunks(plan, TaskSpec("produce", produce), TaskSpec("consume", lambda *_: 0), [(0, 0, 4)])
        )
    assert sorted(produced_starts) == [24, 32, 40]


@given(st.integers(0, 1000), st.integers(0, 12))
def test_find_intersecting_chunks_equals_brute_force(seed, margin_voxels):
    plan = ChunkPlan.from_grid(Grid.from_spacing((30, 41, 17)), 8)
    voxels = np.random.default_rng(seed).integers(0, plan.shape, (4, 3))
    mask = np.zeros(plan.shape, bool)
    mask[tuple(voxels.T)] = True
    mask = ndimage.maximum_filter(mask, 2 * margin_voxels + 1, mode="constant")
    expected = [index for index in plan.list_indices() if mask[plan.get_bounds(index).core_box].any()]
    assert plan.find_intersecting_chunks(voxels, margin_voxels) == expected
