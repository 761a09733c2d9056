"""Voxel grids, index boxes, and arrays on a grid."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[slice, ...]
"""A block of voxels: slices along z, y and x, each with an explicit start and stop."""

GRID_TOLERANCE_MM = 0.01
"""Two grids match if their corner voxels differ by less than this in each coordinate."""


def apply_matrix(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Apply the 4 × 4 affine `matrix` to `points` of shape (..., 3)."""
    return np.asarray(points, float) @ matrix[:3, :3].T + matrix[:3, 3]


def create_box(start: ArrayLike, stop: ArrayLike) -> Box:
    """Return the box from the index `start` up to, and excluding, the index `stop`."""
    bounds = zip(np.asarray(start), np.asarray(stop), strict=True)
    return tuple(slice(int(lower), int(upper)) for lower, upper in bounds)


def get_box_start(box: Box) -> np.ndarray:
    """Return the index of the first voxel of `box`."""
    return np.array([axis_slice.start for axis_slice in box], np.int64)


def get_box_shape(box: Box) -> tuple[int, ...]:
    """Return the number of voxels of `box` along each axis."""
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in box)


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of an image, without voxel values.

    Parameters
    ----------
    shape : tuple of int
        Number of voxels along z, y and x. A slice has one axis of length 1.
    affine : (4, 4) ndarray
        Maps the voxel index (z, y, x) to the LPS point (x, y, z), in mm.
    """

    shape: tuple[int, ...]
    affine: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(length) for length in self.shape))
        object.__setattr__(self, "affine", np.array(self.affine, float))

    @classmethod
    def from_spacing(cls, shape: Sequence[int], spacing: ArrayLike = 1.0, origin: ArrayLike = 0.0) -> Self:
        """Create a grid in canonical orientation: its axes point superior, posterior and left.

        Parameters
        ----------
        shape : sequence of int
            Number of voxels along z, y and x.
        spacing : float or (3,) array_like, optional
            Voxel size along z, y and x, in mm.
        origin : float or (3,) array_like, optional
            World point (x, y, z) of the first voxel's centre.
        """
        affine = np.eye(4)
        affine[:3, :3] = np.eye(3)[::-1] * np.asarray(spacing)
        affine[:3, 3] = origin
        return cls(tuple(shape), affine)

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        """Create a grid from the output of `to_json`."""
        return cls(value["shape"], value["affine"])

    def to_json(self) -> dict[str, Any]:
        """Return the shape and the affine as lists."""
        return {"shape": list(self.shape), "affine": self.affine.tolist()}

    @property
    def spacing(self) -> np.ndarray:
        """Voxel size along z, y and x, in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def origin(self) -> np.ndarray:
        """World point of the first voxel's centre."""
        return self.affine[:3, 3]

    @property
    def direction(self) -> np.ndarray:
        """Direction cosines: the columns are the unit vectors of the z, y and x axes."""
        return self.affine[:3, :3] / self.spacing

    @property
    def voxel_ml(self) -> float:
        """Volume of one voxel, in ml."""
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def axes(self) -> tuple[int, ...]:
        """Axes longer than one voxel: three for a volume, two for a slice."""
        return tuple(axis for axis, length in enumerate(self.shape) if length > 1)

    @property
    def full_box(self) -> Box:
        """Box that contains every voxel."""
        return create_box((0, 0, 0), self.shape)

    @property
    def centre(self) -> np.ndarray:
        """World point of the grid's centre."""
        return self.index_to_world((np.array(self.shape) - 1) / 2)

    def index_to_world(self, indices: ArrayLike) -> np.ndarray:
        """Convert voxel `indices` (z, y, x) of shape (..., 3) to world points (x, y, z)."""
        return apply_matrix(self.affine, indices)

    def world_to_index(self, points: ArrayLike) -> np.ndarray:
        """Convert world `points` (x, y, z) of shape (..., 3) to continuous voxel indices (z, y, x)."""
        return apply_matrix(np.linalg.inv(self.affine), points)

    def compute_corners(self) -> np.ndarray:
        """Return the world points of the centres of the corner voxels, with shape (8, 3)."""
        index_ranges = [(0, length - 1) for length in self.shape]
        return self.index_to_world(list(itertools.product(*index_ranges)))

    def compute_voxel_centres(self) -> np.ndarray:
        """Return the world points of all voxel centres, with shape ``(*self.shape, 3)``."""
        return self.index_to_world(np.moveaxis(np.indices(self.shape), 0, -1))

    def matches(self, other: Grid) -> bool:
        """Return whether `other` is the same grid, up to the rounding of file headers."""
        return (
            self.shape == other.shape
            and np.abs(self.compute_corners() - other.compute_corners()).max() < GRID_TOLERANCE_MM
        )

    def derive_grid(self, shape: ArrayLike, first_index: ArrayLike, step: ArrayLike = 1.0) -> Grid:
        """Return a grid whose axes are parallel to this grid's.

        Parameters
        ----------
        shape : (3,) array_like
            Shape of the new grid.
        first_index : float or (3,) array_like
            Position of the new grid's first voxel, as a continuous index of this grid.
        step : float or (3,) array_like, optional
            Spacing of the new grid, in voxels of this grid.
        """
        new_to_old_index = np.eye(4)
        new_to_old_index[:3, :3] *= np.asarray(step)
        new_to_old_index[:3, 3] = first_index
        return Grid(tuple(np.asarray(shape)), self.affine @ new_to_old_index)

    def crop(self, box: Box) -> Grid:
        """Return the grid of the voxels in `box`."""
        return self.derive_grid(get_box_shape(box), get_box_start(box))

    def downsample_grid(self, factors: ArrayLike) -> Grid:
        """Return the grid with one voxel for each block of `factors` voxels, partial blocks included."""
        factors = np.broadcast_to(factors, 3)
        block_counts = (np.array(self.shape) + factors - 1) // factors
        return self.derive_grid(block_counts, (factors - 1) / 2, factors)

    def with_spacing(self, spacing_mm: float) -> Grid:
        """Return a grid of the same extent with isotropic `spacing_mm`. A slice keeps its thickness."""
        shape = np.array(self.shape)
        step = np.where(shape > 1, spacing_mm / self.spacing, 1.0)
        new_shape = np.maximum(np.ceil(shape / step - 1e-3), 1)
        return self.derive_grid(new_shape, (step - 1) / 2, step)

    def to_canonical(self) -> Grid:
        """Return the same voxels, with axes permuted and flipped to be closest to canonical orientation."""
        cosines = self.direction[::-1]  # rows: superior, posterior, left
        axis_order = max(
            itertools.permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum()
        )
        new_to_old_index = np.diag([0.0, 0, 0, 1])
        for new_axis, old_axis in enumerate(axis_order):
            is_flipped = cosines[new_axis, old_axis] < 0
            new_to_old_index[old_axis, new_axis] = -1 if is_flipped else 1
            new_to_old_index[old_axis, 3] = self.shape[old_axis] - 1 if is_flipped else 0
        return Grid(tuple(self.shape[axis] for axis in axis_order), self.affine @ new_to_old_index)

    def compute_enclosing_box(self, points: ArrayLike, margin_voxels: ArrayLike = 0) -> Box:
        """Return the box around world `points` plus `margin_voxels`, clipped to the grid and never empty."""
        indices = self.world_to_index(points).reshape(-1, 3)
        start = np.clip(np.floor(indices.min(axis=0) - margin_voxels), 0, np.array(self.shape) - 1)
        stop = np.clip(np.ceil(indices.max(axis=0) + margin_voxels) + 1, start + 1, self.shape)
        return create_box(start, stop)


@dataclass(frozen=True, eq=False)
class Image:
    """An in-memory array on a grid.

    Parameters
    ----------
    array : (..., Z, Y, X) ndarray
        Voxel values. Leading axes are channels.
    grid : Grid
        Geometry of the last three axes.
    """

    array: np.ndarray
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape[-3:] != self.grid.shape:
            raise ValueError(
                f"array has shape {self.array.shape}; its last three axes must equal "
                f"the grid's shape {self.grid.shape}"
            )

    def read(self, box: Box) -> np.ndarray:
        """Return a view of the voxels in `box`, for all channels."""
        return self.array[..., box[0], box[1], box[2]]

    def crop(self, box: Box) -> Image:
        """Return the voxels in `box` as an image that shares this image's memory."""
        return Image(self.read(box), self.grid.crop(box))

    def with_array(self, array: np.ndarray) -> Image:
        """Return an image of `array` on the same grid."""
        return Image(array, self.grid)
