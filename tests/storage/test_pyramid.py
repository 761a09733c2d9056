import itertools

import numpy as np
import pytest

from chunkseg.geometry import Grid
from chunkseg.geometry.resample import bin_image
from chunkseg.io import Scan, read_image
from chunkseg.storage.pyramid import write_pyramid
from chunkseg.storage.workspace import Workspace

GRID = Grid.from_spacing((71, 45, 38), (0.9, 0.4, 0.4), (10, -20, 30))


def write_random_pyramid(tmp_path, dtype=np.int16, image_type="intensity"):
    array = np.random.default_rng(0).integers(0, 200, GRID.shape).astype(dtype)
    scan = Scan(GRID, array.dtype, lambda: iter(np.array_split(array, 9)))
    pyramid = write_pyramid(Workspace.open(tmp_path), "scan-1/key", scan, image_type)
    return array, pyramid, pyramid.levels[0].url.removesuffix("/0")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.int16, 0.5), (np.float32, 1e-4)])
def test_each_level_is_binned_mean_of_previous_level(tmp_path, dtype, tolerance):
    array, pyramid, _ = write_random_pyramid(tmp_path, dtype)
    levels = [level.load() for level in pyramid.levels]
    assert len(levels) == 3
    assert np.array_equal(levels[0].array, array)
    for fine, coarse in itertools.pairwise(levels):
        means = bin_image(fine, np.rint(coarse.grid.spacing / fine.grid.spacing).astype(int))
        assert means.grid.matches(coarse.grid)
        assert np.abs(means.array - coarse.array).max() <= tolerance


def test_labels_are_subsampled_not_averaged(tmp_path):
    array, pyramid, _ = write_random_pyramid(tmp_path, np.uint8, "label")
    coarse = pyramid.levels[-1].load()
    indices = (
        GRID.world_to_index(coarse.grid.index_to_world(np.argwhere(np.ones(coarse.grid.shape))))
        .round()
        .astype(int)
    )
    assert np.array_equal(coarse.array.ravel(), array[tuple(indices.T)])


def test_pyramid_is_readable_as_scan(tmp_path):
    array, _, path = write_random_pyramid(tmp_path)
    image = read_image(path)
    assert image.grid.matches(GRID)
    assert np.array_equal(image.array, array)


@pytest.mark.servers
def test_ngff_zarr_validates_and_reads_pyramid(tmp_path):
    ngff = pytest.importorskip("ngff_zarr")
    array, pyramid, path = write_random_pyramid(tmp_path)
    images = ngff.from_ngff_zarr(path, validate=True).images
    assert np.array_equal(images[0].data.compute(), array)
    for image, level in zip(images, pyramid.levels, strict=True):
        assert np.allclose([image.scale[axis] for axis in "zyx"], level.grid.spacing)
        assert np.allclose([image.translation[axis] for axis in "xyz"], level.grid.origin)
