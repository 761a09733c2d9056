import numpy as np
import pytest

from chunkseg.anatomy.tissue_classes import classify_tissues, compute_brain_mask
from chunkseg.geometry import Grid, Image


@pytest.mark.parametrize("depth", [1, 61])
def test_brain_mask_excludes_scalp_and_fills_ventricle(depth):
    grid = Grid.from_spacing((depth, 61, 61), 3.0, (-90, -90, -1.5 * (depth - 1)))
    points = grid.compute_voxel_centres()
    radii_mm = np.linalg.norm(points, axis=-1)
    t1 = np.select([radii_mm < 15, radii_mm < 60, radii_mm < 68, radii_mm < 80], [0.2, 1, 0.1, 1])
    t1[(np.linalg.norm(points[..., 1:], axis=-1) < 2) & (radii_mm > 50) & (radii_mm < 80)] = 1  # a bridge
    mask = compute_brain_mask(Image(t1, grid), depth_mm=80 - radii_mm)
    assert mask[radii_mm < 58].all()
    assert not mask[radii_mm > 67].any()


def test_classify_tissues_separates_three_intensities_inside_mask():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, (6, 7, 8), p=[0.2, 0.45, 0.35])
    brain_mask = rng.random(labels.shape) < 0.8
    actual = classify_tissues(labels + rng.normal(0, 0.05, labels.shape), brain_mask)
    assert np.array_equal(actual, [(labels == label) & brain_mask for label in range(3)])
