"""A subdivided icosahedron in the vertex order of FreeSurfer and MNE. MNE accepts no other order."""

import numpy as np

# fmt: off
ICOSAHEDRON_TRIANGLES = (
    (0, 3, 4), (0, 4, 5), (0, 5, 1), (0, 1, 2), (0, 2, 3), (3, 2, 8), (3, 8, 9), (3, 9, 4), (4, 9, 10),
    (4, 10, 5), (5, 10, 6), (5, 6, 1), (1, 6, 7), (1, 7, 2), (2, 7, 8), (8, 11, 9), (9, 11, 10), (10, 11, 6),
    (6, 11, 7), (7, 11, 8),
)
# fmt: on


def create_icosphere(subdivision_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Create a triangulated unit sphere.

    Parameters
    ----------
    subdivision_count : int
        How often each triangle is split into four.

    Returns
    -------
    vertices : ndarray, shape (10 * 4**subdivision_count + 2, 3)
    triangles : ndarray of int, shape (20 * 4**subdivision_count, 3)
        Indices into `vertices`, counter-clockwise as seen from outside.
    """
    # Two pentagons, rotated by 36° against each other, lie between the poles.
    azimuths = np.radians(72 * np.concatenate([np.arange(5), np.arange(5) - 0.5]))
    heights = np.repeat([1, -1], 5)
    pentagons = np.column_stack([2 * np.cos(azimuths), 2 * np.sin(azimuths), heights]) / np.sqrt(5)
    vertices = [np.array([0, 0, 1.0]), *pentagons, np.array([0, 0, -1.0])]
    triangles = list(ICOSAHEDRON_TRIANGLES)
    midpoint_by_edge: dict[frozenset[int], int] = {}

    def split_edge(start: int, end: int) -> int:
        """Return the index of the edge's midpoint, which is appended to `vertices` on first use."""
        edge = frozenset((start, end))
        if edge not in midpoint_by_edge:
            midpoint_by_edge[edge] = len(vertices)
            direction = vertices[start] + vertices[end]
            vertices.append(direction / np.linalg.norm(direction))
        return midpoint_by_edge[edge]

    for _ in range(subdivision_count):
        parent_triangles, triangles = triangles, []
        for a, b, c in parent_triangles:
            ac, bc, ab = split_edge(a, c), split_edge(b, c), split_edge(a, b)
            triangles += [(a, ab, ac), (ac, bc, c), (ab, bc, ac), (ab, b, bc)]
    return np.array(vertices), np.array(triangles)
