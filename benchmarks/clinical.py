"""CTs of clinical size, made by randomly transforming real ones. No two have the same voxels."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from chunkseg import Cohort, Subject
from chunkseg.geometry import Grid, Image, Transform
from chunkseg.geometry.resample import resample_to_array
from chunkseg.io import read_image, write_image

SHAPE = (150, 512, 512)
SPACING_MM = np.array([1.25, 0.49, 0.49])
NOISE_HU, HEAD_REST_HU, AIR_HU = 5, 500, -1000


def write_clinical_cts(
    data_directory: Path, directory: Path, seeds: Iterable[int], thread_count: int = 2
) -> Path:
    """Write one CT per seed, and return the path of their cohort table."""
    sources = sorted(data_directory.glob("ct/*.nii.gz"))

    def write_subject(seed: int) -> Subject:
        path = directory / f"ct-{seed:03}.nii.gz"
        ct, centre = _read_source_ct(sources[seed % len(sources)])
        write_image(path, _simulate_clinical_ct(ct, centre, np.random.default_rng(seed)))
        return Subject(f"ct-{seed:03}", {"ct": str(path)})

    with ThreadPoolExecutor(thread_count) as pool:
        subjects = list(pool.map(write_subject, seeds))
    Cohort(tuple(subjects)).write(directory / "cohort.csv")
    return directory / "cohort.csv"


@cache
def _read_source_ct(path: Path) -> tuple[Image, np.ndarray]:
    """Read a CT, and locate the point 85 mm below the vertex of its skull."""
    ct = read_image(path)
    bone_points = ct.grid.index_to_world(np.argwhere(ct.array > 500))
    vertex_mm = np.quantile(bone_points[:, 2], 0.999)
    return ct, np.append(bone_points[bone_points[:, 2] > vertex_mm - 100, :2].mean(axis=0), vertex_mm - 85)


def _simulate_clinical_ct(ct: Image, centre: np.ndarray, rng: np.random.Generator) -> Image:
    grid = Grid.from_spacing(SHAPE, SPACING_MM, rng.uniform(-300, 300, 3))
    matrix = np.eye(4)
    rotation = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * (15, 6, 10), degrees=True)
    matrix[:3, :3] = rotation.as_matrix() * rng.uniform(0.95, 1.05, 3)
    matrix[:3, 3] = centre + rng.uniform(-6, 6, 3) - matrix[:3, :3] @ grid.centre
    control_grid = grid.with_spacing(40.0)
    warp = Image(rng.normal(0, 1.5, (3, *control_grid.shape)).astype(np.float32), control_grid)
    # The sources have 1 mm voxels, so each value can serve 2 × 2 voxels.
    coarse_grid = grid.downsample_grid((1, 2, 2))
    hu = resample_to_array(ct, coarse_grid, Transform(matrix, warp), fill_value=AIR_HU).astype(np.int16)
    hu = hu.repeat(2, 1).repeat(2, 2)
    y, x = np.indices(SHAPE[1:]) - (SHAPE[1] - 1) / 2
    radius_mm = np.hypot(y, x) * SPACING_MM[1]
    hu[:, (np.abs(radius_mm - 120) < 1.5) & (y > 100)] = HEAD_REST_HU
    noise = np.rint(rng.normal(0, NOISE_HU, 2 * y.size)).astype(np.int16)
    for plane, start in zip(hu, rng.integers(y.size, size=len(hu)), strict=True):
        plane += noise[start : start + y.size].reshape(y.shape)
        plane[radius_mm > 125] = -1024  # outside the reconstructed circle
    return Image(hu, grid)
