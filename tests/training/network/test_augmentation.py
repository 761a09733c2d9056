from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from chunkseg.models.network_config import AugmentationConfig
from chunkseg.training.network.augmentation import Augmenter
from chunkseg.training.network.layout import ChannelLayout, TrainingVolume
from chunkseg.training.network.patches import crop_patch, flip_patch, warp_patch

CPU = torch.device("cpu")
TRANSFORM_NAMES = [field.name for field in fields(AugmentationConfig)]
NO_AUGMENTATION = AugmentationConfig(**dict.fromkeys(TRANSFORM_NAMES, 0))
LAYOUT = ChannelLayout(
    5, 1, [[1]], "root", {"t1": [0], "t2": [1]}, {"t1": 2, "t2": 3}, ("t1", "t2"), {"x": 4}, True
)
CENTRE = np.array([20, 20, 20])


def create_volume():
    """Return a ball with a bright off-centre cube, which is the foreground and has 1000 HU."""
    z, y, x = np.indices((40, 40, 40)) - 19.5
    ball = z**2 + y**2 + x**2 < 14**2
    cube = (abs(z) < 4) & (abs(y + 2) < 4) & (abs(x - 5) < 4)
    image = ball * (1 + 0.6 * cube)
    array = np.stack([image, image, ball, ball, x, cube, 1000.0 * cube]).astype(np.float16)
    return TrainingVolume(array, np.argwhere(cube))


def test_crop_patch_marks_voxels_outside_volume_unknown():
    volume = create_volume()
    patch = crop_patch(volume, LAYOUT, np.array([4, 20, 36]), 16, CPU)
    np.testing.assert_array_equal(patch.inputs[:, 4:, :, :12], volume.array[:5, :12, 12:28, 28:])
    assert patch.targets.sum() == patch.hounsfield[1].sum() == 12 * 16 * 12


@pytest.mark.parametrize("seed", range(5))
def test_warp_patch_moves_inputs_and_targets_together(seed):
    patch = warp_patch(create_volume(), LAYOUT, CENTRE, 24, CPU, np.random.default_rng(seed))
    assert patch.targets[1].sum() > 200
    torch.testing.assert_close(patch.inputs[0] - patch.inputs[2], 0.6 * patch.targets[1], atol=1e-3, rtol=0)
    torch.testing.assert_close(patch.hounsfield[0], 1000 * patch.targets[1], atol=0.1, rtol=0)


def test_flip_patch_keeps_x_coordinate_increasing():
    patch = crop_patch(create_volume(), LAYOUT, CENTRE, 24, CPU)
    flipped = flip_patch(patch, LAYOUT)
    assert torch.equal(flipped.inputs[4], patch.inputs[4])
    assert torch.equal(flipped.targets, patch.targets.flip(-1))


@pytest.mark.parametrize("normalisation", ["root", "spread"])
@pytest.mark.parametrize("name", TRANSFORM_NAMES)
def test_each_transform_changes_inputs_and_keeps_them_finite(name, normalisation):
    layout = replace(LAYOUT, normalisation=normalisation)

    def draw_correlations(config):
        """Ignore the gain and the offset, which are always drawn."""
        original = create_volume().array[0, 8:32, 8:32, 8:32].ravel()
        for seed in range(8):
            torch.manual_seed(seed)
            patch = Augmenter(config, layout, CPU, np.random.default_rng(seed)).draw_patch(
                create_volume(), CENTRE, 24
            )
            assert all(tensor.isfinite().all() for tensor in vars(patch).values())
            assert patch.targets.min() >= 0 and patch.targets.sum(0).max() < 1.001
            yield np.corrcoef(patch.inputs[0].ravel(), original)[0, 1] if patch.inputs[0].any() else 0

    min_correlation = min(draw_correlations(replace(NO_AUGMENTATION, **{name: 1})))
    if normalisation == "root":  # under "spread", the offset alone lowers the correlation
        assert min_correlation < 1 - 1e-5 < min(draw_correlations(NO_AUGMENTATION))


def test_sequence_dropout_keeps_required_sequence():
    layout, config = replace(LAYOUT, optional=("t2",)), replace(NO_AUGMENTATION, sequence_dropout=1)
    augmenter = Augmenter(config, layout, CPU, np.random.default_rng(0))
    patches = [augmenter.draw_patch(create_volume(), CENTRE, 16) for _ in range(12)]
    presence = {tuple(patch.inputs[:4].flatten(1).any(1).tolist()) for patch in patches}
    assert presence == {(True, True, True, True), (True, False, True, False)}


def test_craniotomy_removes_bone_from_targets_and_ct():
    config = replace(NO_AUGMENTATION, craniotomy=1)
    patch = Augmenter(config, LAYOUT, CPU, np.random.default_rng(0)).draw_patch(create_volume(), CENTRE, 24)
    assert patch.targets[1].sum() == 0 and patch.targets[0].all() and patch.hounsfield[0].max() < 100
