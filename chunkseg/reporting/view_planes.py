"""The planes to display, in radiological convention: the patient's left is on the right of the image."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

from chunkseg.geometry import Grid

LEFT, POSTERIOR, SUPERIOR = np.eye(3)
# Of the axial, coronal and sagittal view: the normal, and the directions down and right in the image.
STANDARD_NORMALS = np.stack([SUPERIOR, POSTERIOR, LEFT])
STANDARD_VIEW_AXES = ((POSTERIOR, LEFT), (-SUPERIOR, LEFT), (-SUPERIOR, POSTERIOR))
MAX_TILT_DEGREES = 20


@dataclass(frozen=True, eq=False)
class ViewPlane:
    """A rectangle in LPS space.

    Attributes
    ----------
    centre : ndarray, shape (3,)
    axes : ndarray, shape (2, 3)
        The unit vectors that point down and right in the image.
    size_mm : ndarray, shape (2,)
        The extent along `axes`.
    """

    centre: np.ndarray
    axes: np.ndarray
    size_mm: np.ndarray

    def fit_to_points(self, points: np.ndarray) -> Self:
        """Return the bounding rectangle of `points` (n, 3) projected on this plane, or `self` if n is 0."""
        if not len(points):
            return self
        offsets_mm = (points - self.centre) @ self.axes.T
        lower_mm, upper_mm = offsets_mm.min(axis=0), offsets_mm.max(axis=0)
        centre = self.centre + (lower_mm + upper_mm) / 2 @ self.axes
        return type(self)(centre, self.axes, upper_mm - lower_mm)

    def create_grid(self, side_mm: float, side_pixels: int) -> Grid:
        """Create a square grid of shape (1, `side_pixels`, `side_pixels`) about the centre."""
        directions = np.stack([np.cross(*self.axes), *self.axes], axis=1)
        affine = np.eye(4)
        affine[:3, :3] = directions * side_mm / side_pixels
        affine[:3, 3] = self.centre - affine[:3, 1:3].sum(axis=1) * (side_pixels - 1) / 2
        return Grid((1, side_pixels, side_pixels), affine)


def create_view_planes(grid: Grid, display_centre: np.ndarray) -> list[ViewPlane]:
    """Create the planes in which to display a scan.

    A scan that is tilted by at most `MAX_TILT_DEGREES` is displayed in its own voxel planes, which are
    sharper and need fewer voxels to be read.

    Parameters
    ----------
    grid : Grid
        The scan's grid.
    display_centre : ndarray, shape (3,)
        An LPS point. The planes pass through the nearest voxel centre.

    Returns
    -------
    list of ViewPlane
        Axial, coronal and sagittal planes that span `grid`; for a single slice, only its own plane.
    """
    grid = grid.to_canonical()
    centre_index = np.clip(np.round(grid.world_to_index(display_centre)), 0, np.array(grid.shape) - 1)
    centre = grid.index_to_world(centre_index)
    corner_indices = itertools.product(*[(-0.5, length - 0.5) for length in grid.shape])
    corners = grid.index_to_world(list(corner_indices))

    normals = np.linalg.inv(grid.affine)[:3, :3]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    singleton_axes = [axis for axis in range(3) if axis not in grid.axes]
    min_cosine = (normals * STANDARD_NORMALS).sum(axis=1).min()
    if not singleton_axes and min_cosine < np.cos(np.radians(MAX_TILT_DEGREES)):
        normals = STANDARD_NORMALS

    planes = []
    for axis in singleton_axes[:1] or range(3):
        normal = normals[axis]
        standard_down, standard_right = STANDARD_VIEW_AXES[axis]
        right = standard_right - (standard_right @ normal) * normal
        right /= np.linalg.norm(right)
        vertical = np.cross(normal, right)
        down = vertical * np.sign(vertical @ standard_down)
        planes.append(ViewPlane(centre, np.stack([down, right]), np.zeros(2)).fit_to_points(corners))
    return planes


def get_orientation_letter(direction: np.ndarray) -> str:
    """Return the anatomical direction (one of ``RLAPIS``) that is nearest to the LPS vector `direction`."""
    axis = int(np.abs(direction).argmax())
    negative_letter, positive_letter = (("R", "L"), ("A", "P"), ("I", "S"))[axis]
    return positive_letter if direction[axis] > 0 else negative_letter
