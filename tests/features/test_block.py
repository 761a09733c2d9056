import numpy as np
import pytest

from chunkseg.features import Block, Voxels

IMAGE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
VOXELS = Voxels.from_mask(np.ones(IMAGE.shape, bool))


@pytest.mark.parametrize(("name", "expected"), [("a - b", 9), ("a - b - c", -91), ("a - b - c - a", -101)])
def test_image_subtracts_terms_left_to_right_without_modifying_channels(name, expected):
    values = {"a": 10, "b": 1, "c": 100}
    block = Block({channel: np.full((2, 2, 2), value, np.float32) for channel, value in values.items()}, 1.0)
    assert (block.image(name) == expected).all()
    assert all((block.image(channel) == value).all() for channel, value in values.items())


@pytest.mark.parametrize("image", [IMAGE, IMAGE[:, ::-1], np.asfortranarray(IMAGE)])
def test_around_replicates_edges_for_any_memory_layout(image):
    expected = np.pad(image, 1, "edge")[2:, 1:-1, :-2]
    assert np.array_equal(VOXELS.around(image, [(1, 0, -1)]), [expected.ravel()])


def test_voxel_readers_reject_arguments_of_wrong_shape():
    directions = np.ones((3, len(VOXELS)), np.float32)
    with pytest.raises(ValueError, match="image has shape"):
        VOXELS.around(IMAGE[1:], [(0, 0, 0)])
    with pytest.raises(ValueError, match="offsets has shape"):
        VOXELS.around(IMAGE, [(0, 1)])
    with pytest.raises(ValueError, match="image has shape"):
        VOXELS.interpolate_in_frame(IMAGE[1:], (0, 1, 2), directions, [(1, 0)])
    with pytest.raises(ValueError, match="directions has shape"):
        VOXELS.interpolate_in_frame(IMAGE, (0, 1, 2), directions[:2], [(1, 0)])
