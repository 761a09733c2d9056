"""The inputs of a feature: the channels of one chunk with its halo, and the voxels to compute it at."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.filters.separable import apply_gaussian_filter
from chunkseg.jit import compile_kernel

DIFFERENCE_SEPARATOR = " - "


@dataclass(frozen=True, eq=False)
class MemoisationMixin:
    """Adds a cache whose lifetime is that of the instance."""

    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def once[T](self, key: Hashable, function: Callable[[], T]) -> T:
        """Return the result of `function`, which is called only the first time that `key` is used.

        Parameters
        ----------
        key : hashable
            Identifies the result. All features share the cache, so include the feature, as in ``(self,
            name)``.
        function : callable
            Computes the result, without arguments.

        Returns
        -------
        object
            The cached result. It must not be modified.
        """
        if key not in self._cache:
            self._cache[key] = function()
        return self._cache[key]


@dataclass(frozen=True, eq=False)
class Block(MemoisationMixin):
    """The channels of one chunk and its halo, on an isotropic grid.

    Parameters
    ----------
    channels : mapping of str to (Z, Y, X) ndarray of float32
        Arrays of equal shape, by channel name.
    spacing_mm : float
        Voxel size.
    axes : tuple of int, optional
        Array axes along which features operate: all three in a volume, or the two of a plane.
    """

    channels: Mapping[str, np.ndarray]
    spacing_mm: float
    axes: tuple[int, ...] = (0, 1, 2)

    def image(self, name: str, sigma_mm: float = 0.0) -> np.ndarray:
        """Return a channel, optionally smoothed. The result is cached.

        Parameters
        ----------
        name : str
            A channel, or a difference such as "t1c - t1". Several terms are subtracted from left to right.
        sigma_mm : float, optional
            Standard deviation of a Gaussian along `axes`. Smoothing needs a halo of three times this.

        Returns
        -------
        (Z, Y, X) ndarray of float32
            The whole block. It must not be modified.
        """
        if sigma_mm:
            return self.once((name, sigma_mm), lambda: self.smooth_array(self.image(name), sigma_mm))
        if DIFFERENCE_SEPARATOR in name:
            terms = [self.channels[term] for term in name.split(DIFFERENCE_SEPARATOR)]
            return self.once(name, lambda: reduce(np.subtract, terms))
        return self.channels[name]

    def smooth_array(self, array: np.ndarray, sigma_mm: float) -> np.ndarray:
        """Smooth `array` with a Gaussian along `axes`. The result is not cached.

        Parameters
        ----------
        array : (Z, Y, X) ndarray
            Values on the block's grid.
        sigma_mm : float
            Standard deviation. Smoothing needs a halo of three times this.

        Returns
        -------
        (Z, Y, X) ndarray of float32
            Smoothed values.
        """
        sigma_voxels = sigma_mm / self.spacing_mm
        return apply_gaussian_filter(array, [sigma_voxels if axis in self.axes else 0.0 for axis in range(3)])

    def steps(self, distance_mm: float = 0.0) -> np.ndarray:
        """Return one offset along each of `axes`, for `Voxels.around`.

        Parameters
        ----------
        distance_mm : float, optional
            Length of the offsets. It is rounded to whole voxels, and to at least one.

        Returns
        -------
        (len(axes), 3) ndarray of int
            Offsets (z, y, x) in voxels, in the positive direction.
        """
        distance_voxels = max(round(distance_mm / self.spacing_mm), 1)
        return np.eye(3, dtype=np.int64)[list(self.axes)] * distance_voxels


@dataclass(frozen=True, eq=False)
class Voxels(MemoisationMixin):
    """A selection of N voxels of a block. It supports `len`, and indexing with a slice or an array.

    Parameters
    ----------
    flat_indices : (N,) ndarray of int
        Indices into the block, flattened in C order.
    shape : tuple of int
        Shape (Z, Y, X) of the block.
    """

    flat_indices: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Select the voxels where `mask` is true.

        Parameters
        ----------
        mask : (Z, Y, X) ndarray of bool
            Mask of the block's shape.

        Returns
        -------
        Voxels
            The selected voxels, in C order.
        """
        return cls(np.flatnonzero(mask), mask.shape)

    def __len__(self) -> int:
        return len(self.flat_indices)

    def __getitem__(self, selection: Any) -> Voxels:
        return Voxels(self.flat_indices[selection], self.shape)

    @cached_property
    def coordinates(self) -> np.ndarray:
        """Indices (z, y, x) of the voxels within the block, as int32 of shape (3, N)."""
        return np.array(np.unravel_index(self.flat_indices, self.shape), np.int32)

    def gather_values(self, image: np.ndarray) -> np.ndarray:
        """Read `image` at the voxels.

        Parameters
        ----------
        image : (Z, Y, X) ndarray
            Values on the block's grid.

        Returns
        -------
        (N,) ndarray
            One value per voxel.
        """
        return image.take(self.flat_indices)

    def around(self, image: np.ndarray, offsets: ArrayLike) -> np.ndarray:
        """Read `image` at integer offsets from the voxels. Edge values are replicated outside the block.

        Parameters
        ----------
        image : (Z, Y, X) ndarray
            Values on the block's grid.
        offsets : (K, 3) array_like of int
            Offsets (z, y, x) in voxels.

        Returns
        -------
        (K, N) ndarray of float32
            One row per offset.
        """
        offsets = _validate_offsets(offsets, 3, np.int32)
        output = np.empty((len(offsets), len(self)), np.float32)
        _gather_at_offsets(self._flatten_image(image), self.shape, self.coordinates, offsets, output)
        return output

    def interpolate_in_frame(
        self, image: np.ndarray, axes: tuple[int, ...], directions: np.ndarray, offsets: ArrayLike
    ) -> np.ndarray:
        """Interpolate `image` linearly at offsets in a frame that each voxel orients for itself.

        Parameters
        ----------
        image : (Z, Y, X) ndarray
            Values on the block's grid. Edge values are replicated outside the block.
        axes : tuple of int
            The two or three array axes along which to move, usually `Block.axes`.
        directions : (len(axes), N) ndarray of float32
            One unit vector per voxel, with a component for each of `axes`.
        offsets : (K, 2) array_like
            Distances in voxels along the direction, and across it: along its projection on the last two of
            `axes`, rotated by 90°.

        Returns
        -------
        (K, N) ndarray of float32
            One row per offset.
        """
        if directions.shape != (len(axes), len(self)):
            raise ValueError(f"directions has shape {directions.shape}; expected {(len(axes), len(self))}")
        offsets = _validate_offsets(offsets, 2, np.float32)
        strides = np.array([self.shape[1] * self.shape[2], self.shape[2], 1], np.int32)[list(axes)]
        lengths = np.array(self.shape, np.int32)[list(axes)]
        coordinates = self.coordinates[list(axes)]
        plane_starts = (self.flat_indices - strides @ coordinates).astype(np.int32)
        output = np.empty((len(offsets), len(self)), np.float32)
        _interpolate_at_offsets(
            self._flatten_image(image),
            plane_starts,
            coordinates,
            strides,
            lengths,
            directions,
            offsets,
            output,
        )
        return output

    def _flatten_image(self, image: np.ndarray) -> np.ndarray:
        """Check the shape of `image` for the kernels, which do not check bounds."""
        if image.shape != self.shape:
            raise ValueError(f"image has shape {image.shape}; expected the block's shape {self.shape}")
        return image.ravel()


def _validate_offsets(offsets: ArrayLike, component_count: int, dtype: type) -> np.ndarray:
    array: np.ndarray = np.ascontiguousarray(offsets, dtype)
    if array.shape[1:] != (component_count,):
        raise ValueError(f"offsets has shape {array.shape}; expected (offset_count, {component_count})")
    return array


@compile_kernel()
def _gather_at_offsets(
    flat: np.ndarray, shape: tuple[int, ...], coordinates: np.ndarray, offsets: np.ndarray, output: np.ndarray
) -> None:
    depth, height, width = shape
    voxel_z, voxel_y, voxel_x = coordinates[0], coordinates[1], coordinates[2]
    for row in range(len(offsets)):
        dz, dy, dx = offsets[row, 0], offsets[row, 1], offsets[row, 2]
        output_row = output[row]
        for i in range(len(output_row)):
            z = min(max(voxel_z[i] + dz, 0), depth - 1)
            y = min(max(voxel_y[i] + dy, 0), height - 1)
            x = min(max(voxel_x[i] + dx, 0), width - 1)
            output_row[i] = flat[np.uint64((z * height + y) * width + x)]


@compile_kernel()
def _interpolate_at_offsets(
    flat: np.ndarray,
    plane_starts: np.ndarray,
    coordinates: np.ndarray,
    strides: np.ndarray,
    lengths: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    output: np.ndarray,
) -> None:
    """Compute cells and weights in loops that vectorise, then read the image one voxel at a time.

    `plane_starts` holds the flat index of each voxel with its `coordinates` along the active axes set to 0.
    """
    voxel_count, last_axis = output.shape[1], len(strides) - 1
    cells, weights = np.empty(voxel_count, np.int32), np.empty((3, voxel_count), np.float32)
    weights_x, weights_y, weights_z = weights[0], weights[1], weights[2]
    steps = strides * (lengths > 1)
    dx, dy = np.uint64(steps[last_axis]), np.uint64(steps[last_axis - 1])
    zero, one = np.float32(0), np.float32(1)
    for row in range(len(offsets)):
        along, across, output_row = offsets[row, 0], offsets[row, 1], output[row]
        for i in range(voxel_count):
            cells[i] = plane_starts[i]
        for axis in range(last_axis + 1):
            signed_across = np.float32(
                across if axis == last_axis else -across if axis == last_axis - 1 else 0
            )
            components = directions[axis]
            other_components = directions[last_axis - 1 if axis == last_axis else last_axis]
            axis_coordinates, axis_weights = coordinates[axis], weights[last_axis - axis]
            stride, last_cell = strides[axis], np.int32(max(lengths[axis] - 2, 0))
            for i in range(voxel_count):
                # The weight is derived from the shift alone, so it does not depend on where the block begins.
                shift = along * components[i] + signed_across * other_components[i]
                floor_shift = np.floor(shift)
                index = np.int32(axis_coordinates[i] + np.int32(floor_shift))
                axis_weights[i] = zero if index < 0 else one if index > last_cell else shift - floor_shift
                cells[i] += np.int32(min(max(index, np.int32(0)), last_cell) * stride)
        if last_axis == 1:
            for i in range(voxel_count):
                cell = np.uint64(cells[i])
                output_row[i] = _interpolate_bilinear(flat, cell, dy, dx, weights_y[i], weights_x[i])
        else:
            for i in range(voxel_count):
                cell, next_cell = np.uint64(cells[i]), np.uint64(cells[i] + steps[0])
                z0 = _interpolate_bilinear(flat, cell, dy, dx, weights_y[i], weights_x[i])
                z1 = _interpolate_bilinear(flat, next_cell, dy, dx, weights_y[i], weights_x[i])
                output_row[i] = z0 + weights_z[i] * (z1 - z0)


@compile_kernel(forceinline=True, fastmath={"contract"})
def _interpolate_bilinear(
    flat: np.ndarray, cell: int, dy: int, dx: int, weight_y: float, weight_x: float
) -> float:
    y0, y1 = flat[cell], flat[cell + dy]
    y0 += weight_x * (flat[cell + dx] - y0)
    y1 += weight_x * (flat[cell + dy + dx] - y1)
    return y0 + weight_y * (y1 - y0)
