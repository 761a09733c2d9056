import numpy as np
import pytest

from chunkseg.errors import SubjectError
from chunkseg.evaluation.dogdas import estimate_brain_from_prior, segment_skull_dogdas
from chunkseg.geometry import Grid, Image

GRID = Grid.from_spacing((120, 120, 120))
RADIUS = np.linalg.norm(np.indices(GRID.shape) - 59.5, axis=0)
BRAIN, SKULL = RADIUS < 42, (RADIUS > 43) & (RADIUS < 49)
T1 = Image(np.select([RADIUS <= 43, SKULL, RADIUS < 57], [70.0, 10, 100], 0), GRID)


@pytest.mark.parametrize("slice_axis", [None, 0, 1, 2])
def test_dogdas_finds_dark_shell_in_volume_and_slice(slice_axis):
    box = tuple(slice(60, 61) if axis == slice_axis else slice(0, 120) for axis in range(3))
    predicted_mask = segment_skull_dogdas(T1.crop(box), BRAIN[box])
    assert 2 * (predicted_mask & SKULL[box]).sum() / (predicted_mask.sum() + SKULL[box].sum()) > 0.9
    assert not predicted_mask[BRAIN[box]].any()


def test_dogdas_rejects_stripped_scan():
    with pytest.raises(SubjectError, match="not stripped"):
        segment_skull_dogdas(T1.with_array(T1.array * BRAIN), BRAIN)


def test_dogdas_rejects_other_voxel_size():
    with pytest.raises(ValueError, match="1 mm"):
        segment_skull_dogdas(Image(T1.array, Grid.from_spacing(GRID.shape, 2.0)), BRAIN)


def test_estimate_brain_stays_inside_prior_with_opening():
    subsampling = np.s_[::2, ::2, ::2]
    t1 = Image(T1.array[subsampling] / 70, GRID.downsample_grid(2))
    bone = SKULL[subsampling].astype(float)
    bone[:30, 24:36, 24:36] = 0
    brain = estimate_brain_from_prior(t1, bone, 57 - RADIUS[subsampling])
    assert brain[RADIUS[subsampling] < 40].all()
    assert not brain[RADIUS[subsampling] > 52].any()
