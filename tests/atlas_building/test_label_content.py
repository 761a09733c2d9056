import numpy as np
import pytest

from chunkseg.atlas_building.label_content import is_skull_mask
from chunkseg.geometry import Grid, Image
from chunkseg.phantoms import create_phantom


@pytest.fixture(scope="module")
def phantom():
    return create_phantom(0, 4, random_pose=False)


@pytest.mark.parametrize("scale", [0.7, 1.0])
@pytest.mark.parametrize("slice_axis", [None, 0, 1, 2])
def test_skull_is_recognised_in_volume_and_slice(phantom, scale, slice_axis):
    skull = phantom.skull
    box = list(skull.grid.full_box)
    if slice_axis is not None:
        index = int(np.median(np.nonzero(phantom.brain.array)[slice_axis]))
        box[slice_axis] = slice(index, index + 1)
    grid = Grid(skull.grid.shape, np.diag([scale, scale, scale, 1]) @ skull.grid.affine)
    assert is_skull_mask(Image(skull.array, grid).crop(tuple(box)))


def test_tumour_brain_and_empty_mask_are_not_skulls(phantom):
    empty = phantom.skull.with_array(np.zeros_like(phantom.skull.array))
    assert not any(map(is_skull_mask, [phantom.tumour, phantom.brain, empty]))
