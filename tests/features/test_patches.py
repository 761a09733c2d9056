import numpy as np
import pytest

from chunkseg.features import MR8, Block, NearestPatch, VonNeumann, Voxels
from chunkseg.features.base import compute_features, compute_halo_voxels

SHAPE = (3, 60, 60)
NORMAL = np.random.default_rng(0).random(SHAPE, np.float32)
SCAN = np.roll(NORMAL, 1, axis=2)
SCAN[:, 28:33, 28:33] += 2


def compute_at_voxel(feature, y, x, box=np.s_[:, :, :]):
    mask = np.zeros(SHAPE, bool)
    mask[1, y, x] = True
    block = Block({"scan": SCAN[box].copy(), "normal": NORMAL[box].copy()}, 2.0)
    return compute_features([feature], block, Voxels.from_mask(mask[box]))[:, 0]


def test_von_neumann_reads_axial_voxels_within_manhattan_radius():
    neighbourhood_mask = np.abs(np.indices(SHAPE[1:]) - 20).sum(axis=0) <= 6
    assert compute_at_voxel(VonNeumann(("scan",)), 20, 20).tolist() == SCAN[1][neighbourhood_mask].tolist()


def test_nearest_patch_matches_shifted_normal_but_not_lesion():
    feature = NearestPatch(("scan",), (("normal",),))
    assert not compute_at_voxel(feature, 12, 12).any()
    assert (compute_at_voxel(feature, 30, 30) > 0.5).all()


@pytest.mark.parametrize(
    "feature", [VonNeumann(("scan",)), NearestPatch(("scan",), (("normal",),)), MR8(("scan - normal",))]
)
def test_patch_feature_reads_only_within_halo(feature):
    halo = compute_halo_voxels([feature], 2.0)
    extent = slice(30 - halo, 31 + halo)
    expected = compute_at_voxel(feature, 30, 30)
    assert compute_at_voxel(feature, 30, 30, np.s_[:, extent, extent]).tolist() == expected.tolist()


def test_nearest_patch_rejects_normal_with_missing_channel():
    with pytest.raises(ValueError, match="as many names"):
        NearestPatch(("t1", "t2"), (("atlas.t1",),))
