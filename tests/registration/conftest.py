import numpy as np
import pytest

from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.geometry import Grid, Image


@pytest.fixture(scope="session")
def phantom_image():
    """A small ellipsoid with scalp, dark skull and a textured brain, at 2 mm."""
    grid = Grid.from_spacing((72, 88, 72), 2.0, (-71, -87, -71))
    radii = np.linalg.norm(grid.compute_voxel_centres() / (54, 70, 58), axis=-1)
    texture = apply_gaussian_filter(np.random.default_rng(0).normal(size=grid.shape), 2.5)
    brain = 0.6 + 0.2 * np.tanh(texture / texture.std())
    intensities = np.select([radii < 0.8, radii < 0.9, radii < 1], [brain, 0.15, 1.0])
    return Image(apply_gaussian_filter(intensities, 0.6), grid)
