import numpy as np
import pytest

from chunkseg.geometry.resample import resample_to_array
from chunkseg.phantoms import create_phantom


@pytest.fixture(scope="module")
def phantom():
    return create_phantom(0)


def compute_volume_ml(image):
    return np.count_nonzero(image.array) * image.grid.voxel_ml


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_phantom_is_determined_by_seed():
    first, repeated, other = (create_phantom(seed, 4) for seed in (1, 1, 2))
    for name, scan in first.scans.items():
        assert np.array_equal(scan.array, repeated.scans[name].array)
    assert compute_dice(first.skull.array, other.skull.array) < 0.8


def test_phantom_images_share_grid_except_ct(phantom):
    ct = phantom.scans["ct"]
    images = [*(phantom.scans[name] for name in ("t1", "t1c", "t2", "flair")), phantom.tumour, phantom.brain]
    assert all(image.grid.matches(phantom.skull.grid) for image in images)
    assert not ct.grid.matches(phantom.skull.grid)
    assert (ct.array.dtype, phantom.skull.array.dtype, phantom.tumour.array.dtype) == (
        np.int16,
        bool,
        np.uint8,
    )


def test_t1_to_ct_is_rigid_and_aligns_bone(phantom):
    def compute_bone_dice(t1_to_ct):
        return compute_dice(
            resample_to_array(phantom.scans["ct"], phantom.skull.grid, t1_to_ct) > 450, phantom.skull.array
        )

    rotation = phantom.t1_to_ct.matrix[:3, :3]
    assert rotation @ rotation.T == pytest.approx(np.eye(3))
    assert compute_bone_dice(phantom.t1_to_ct) > 0.9
    assert compute_bone_dice(None) < 0.5


@pytest.mark.parametrize("seed", range(12))
def test_phantom_has_adult_volumes_and_fits_field_of_view(seed):
    phantom = create_phantom(seed, 4)
    assert 1300 < compute_volume_ml(phantom.brain) < 2000
    assert 450 < compute_volume_ml(phantom.skull) < 1000
    assert 20 < compute_volume_ml(phantom.tumour) < 130
    assert set(np.unique(phantom.tumour.array)) == {0, 1, 2, 3}
    assert phantom.brain.array[phantom.tumour.array > 0].all()
    assert phantom.brain.array[1:-1, 1:-1, 1:-1].sum() == phantom.brain.array.sum()


def test_anatomy_is_independent_of_spacing(phantom):
    coarse = create_phantom(0, 4)
    for name, min_dice in (("brain", 0.98), ("tumour", 0.9)):
        fine_labels = getattr(phantom, name)
        fine_mask = fine_labels.with_array(fine_labels.array > 0)
        resampled_mask = resample_to_array(fine_mask, coarse.brain.grid) > 0.5
        assert compute_dice(resampled_mask, getattr(coarse, name).array > 0) > min_dice


def test_healthy_phantom_is_symmetric_only_left_to_right():
    phantom = create_phantom(3, 4, tumour=False, bias=0, noise=0, random_pose=False)
    t1 = phantom.scans["t1"].array
    assert not phantom.tumour.array.any()
    assert np.abs(t1 - t1[:, :, ::-1]).max() < 1e-3 * t1.max()
    assert compute_dice(phantom.skull.array, phantom.skull.array[:, ::-1]) < 0.6


def test_tissue_contrast_is_realistic(phantom):
    def compute_relative_intensity(name, region):
        scan = phantom.scans[name].array
        return np.percentile(scan[region], 30) / np.median(scan[phantom.brain.array])

    assert compute_relative_intensity("t1", phantom.skull.array) < 0.4
    assert compute_relative_intensity("t1c", phantom.tumour.array == 3) > 1.3
    assert compute_relative_intensity("t1c", phantom.tumour.array == 1) < 0.7
    assert compute_relative_intensity("flair", phantom.tumour.array == 2) > 1.3


def test_background_noise_is_rayleigh_and_uncorrelated(phantom):
    air = phantom.scans["t1"].array[-16:, :16, :12]
    assert air.mean() / air.std() == pytest.approx(np.sqrt(np.pi / (4 - np.pi)), rel=0.06)
    for axis in range(3):
        assert abs(np.corrcoef(air.ravel(), np.roll(air, 1, axis).ravel())[0, 1]) < 0.07
