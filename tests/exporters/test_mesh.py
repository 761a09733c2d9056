import numpy as np
import pytest

from chunkseg.exporters.mesh import STL_TRIANGLE, extract_surface
from chunkseg.geometry import Grid, Image
from chunkseg.io import read_image

Z, Y, X = np.indices((24, 24, 24)) - 11.5
RADIUS = np.sqrt(X * X + Y * Y + Z * Z)
MASKS = {
    "one voxel": np.ones((1, 1, 1), bool),
    "one slice": RADIUS[11:12] < 8,
    "thin shell": np.abs(RADIUS - 9) < 0.6,
    "truncated sphere": RADIUS < 15,
    "noise": np.random.default_rng(0).random(X.shape) < 0.5,
    "checkerboard": (X + Y + Z) % 2 < 1,
}


def measure_closed_volume_ml(triangle_vertices):
    """Assert, by coordinates alone, that each edge occurs once in each direction, and return the volume."""
    _, triangles = np.unique(triangle_vertices.reshape(-1, 3), axis=0, return_inverse=True)
    start, stop = triangles.ravel(), np.roll(triangles.reshape(-1, 3), 1, axis=1).ravel()
    forward_edges, backward_edges = np.sort(start * len(start) + stop), np.sort(stop * len(start) + start)
    assert (forward_edges == backward_edges).all() and np.diff(forward_edges).all()
    return np.linalg.det(triangle_vertices.astype(float)).sum() / 6000


@pytest.mark.parametrize("handedness", [1, -1])
@pytest.mark.parametrize("name", MASKS)
def test_extract_surface_is_closed_and_preserves_volume(name, handedness):
    mask = MASKS[name]
    grid = Grid.from_spacing(mask.shape, (3, 0.5, handedness), (10, -20, 30))
    vertices, triangles = extract_surface(Image(mask, grid))
    assert measure_closed_volume_ml(vertices[triangles]) == pytest.approx(
        mask.sum() * grid.voxel_ml, rel=0.02
    )


def test_stl_matches_volume_and_centroid_of_labels(dicom_results, run_export):
    content = (run_export(dicom_results, "mesh").path / "a/skull.stl").read_bytes()
    triangle_vertices = np.frombuffer(content, STL_TRIANGLE, offset=84)["vertices"]
    labels = read_image(dicom_results / "a/labels.nii.gz")
    assert int.from_bytes(content[80:84], "little") == len(triangle_vertices)
    assert measure_closed_volume_ml(triangle_vertices) == pytest.approx(
        labels.array.sum() * labels.grid.voxel_ml, rel=0.02
    )
    volumes = np.linalg.det(triangle_vertices.astype(float))
    centroid = volumes @ triangle_vertices.sum(axis=1) / 4 / volumes.sum()
    expected_centroid = labels.grid.index_to_world(np.argwhere(labels.array)).mean(axis=0)
    assert centroid == pytest.approx(expected_centroid, abs=1.5)
