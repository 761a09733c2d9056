"""Resampling and binning. A resampled voxel depends on its index in the whole grid, never on the box."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from chunkseg.geometry.grid import Box, Grid, Image, apply_matrix, get_box_shape, get_box_start
from chunkseg.geometry.interpolation import resample_channels
from chunkseg.geometry.transform import IDENTITY, Transform
from chunkseg.jit import compile_kernel

INTERPOLATION_MARGIN_VOXELS = 2
"""Support radius of the widest interpolation kernel, the cubic B-spline."""


class VoxelSource(Protocol):
    """Voxels that can be read one box at a time: an `Image`, or a stored volume."""

    @property
    def grid(self) -> Grid: ...

    def read(self, box: Box) -> np.ndarray: ...


def resample_to_array(
    source: VoxelSource,
    grid: Grid,
    to_source: Transform | None = None,
    *,
    order: int = 1,
    fill_value: float | None = 0.0,
    box: Box | None = None,
) -> np.ndarray:
    """Resample `source` at the voxels of `grid`, reading only the region that is needed.

    Parameters
    ----------
    source : VoxelSource
        Voxels to resample. Leading axes are channels.
    grid : Grid
        Output grid.
    to_source : Transform, optional
        Maps world points of `grid` to world points of `source`. The default is the identity.
    order : {0, 1, 3}, optional
        Nearest-neighbour, linear or cubic interpolation. For 3, `source` must hold B-spline coefficients.
    fill_value : float or None, optional
        Value of points outside `source`. None replicates the edge values.
    box : Box, optional
        Part of `grid` to compute. The default is the whole grid.

    Returns
    -------
    ndarray of float32
        The channel axes of `source`, followed by the shape of `box`.
    """
    box = box or grid.full_box
    to_source = to_source or IDENTITY
    world_to_source_index = np.linalg.inv(source.grid.affine)
    if (warp := to_source.warp) is None:
        warp_voxels, output_to_warp_index = np.zeros((0, 1, 1, 1), np.float32), np.eye(4)
        max_displacement_voxels = np.zeros(3)
    else:
        mm_to_voxels = world_to_source_index[:3, :3].astype(np.float32)
        warp_voxels = np.einsum("ij,jzyx->izyx", mm_to_voxels, warp.array)
        output_to_warp_index = np.linalg.inv(warp.grid.affine) @ grid.affine
        max_displacement_voxels = np.abs(warp_voxels).max(axis=(1, 2, 3))

    if isinstance(source, Image) and source.array.dtype == np.float32 and source.array.flags.c_contiguous:
        source_box = source.grid.full_box  # cropping would only add a copy
    else:
        corners = apply_matrix(to_source.matrix, grid.crop(box).compute_corners())
        margin_voxels = max_displacement_voxels + INTERPOLATION_MARGIN_VOXELS
        source_box = source.grid.compute_enclosing_box(corners, margin_voxels)
    values = source.read(source_box)
    channels = np.ascontiguousarray(values, np.float32).reshape(-1, *values.shape[-3:])

    output = np.empty((len(channels), *get_box_shape(box)), np.float32)
    resample_channels(
        channels,
        get_box_start(source_box),
        np.array(source.grid.shape),
        world_to_source_index @ to_source.matrix @ grid.affine,
        np.ascontiguousarray(warp_voxels, np.float32),
        output_to_warp_index,
        get_box_start(box),
        order,
        fill_value is not None,
        np.float32(fill_value or 0),
        output,
    )
    return output.reshape(*values.shape[:-3], *output.shape[1:])


def resample_to_image(
    source: VoxelSource,
    grid: Grid,
    to_source: Transform | None = None,
    order: int = 1,
    fill_value: float | None = 0.0,
) -> Image:
    """Resample `source` to an image on `grid`. See `resample_to_array` for the parameters."""
    return Image(resample_to_array(source, grid, to_source, order=order, fill_value=fill_value), grid)


def bin_image(image: Image, factors: ArrayLike) -> Image:
    """Downsample `image` by averaging blocks of voxels.

    Parameters
    ----------
    image : Image
        Input image. Leading axes are channels.
    factors : int or (3,) array_like of int
        Block size along z, y and x. A partial block at the edge is averaged over the voxels that it has.

    Returns
    -------
    Image
        Block means, as float32.
    """
    grid = image.grid.downsample_grid(factors)
    channels = np.ascontiguousarray(image.array, np.float32).reshape(-1, *image.grid.shape)
    if grid.shape == image.grid.shape:
        return Image(channels.reshape(image.array.shape), grid)
    factor_z, factor_y, factor_x = (int(factor) for factor in np.broadcast_to(factors, 3))
    output = np.zeros((len(channels), *grid.shape), np.float32)
    for channel, output_channel in zip(channels, output, strict=True):
        _average_blocks(channel, factor_z, factor_y, factor_x, output_channel)
    return Image(output.reshape(image.array.shape[:-3] + grid.shape), grid)


def downsample_image(image: Image, spacing_mm: float) -> Image:
    """Bin `image` by the integer factors that come closest to `spacing_mm`. Coarser axes are unchanged."""
    factors = np.round(spacing_mm / image.grid.spacing - 0.01)  # ties round down
    return bin_image(image, np.clip(factors, 1, image.grid.shape).astype(int))


@compile_kernel()
def _average_blocks(
    values: np.ndarray, factor_z: int, factor_y: int, factor_x: int, output: np.ndarray
) -> None:
    depth, height, width = values.shape
    row_sum = np.empty(width, np.float32)
    for z in range(output.shape[0]):
        for y in range(output.shape[1]):
            row_sum[:] = 0
            row_count = 0
            for source_z in range(z * factor_z, min(z * factor_z + factor_z, depth)):
                for source_y in range(y * factor_y, min(y * factor_y + factor_y, height)):
                    row_count += 1
                    for source_x in range(width):
                        row_sum[source_x] += values[source_z, source_y, source_x]
            for x in range(output.shape[2]):
                start, stop = x * factor_x, min(x * factor_x + factor_x, width)
                block_sum = np.float32(0)
                for source_x in range(start, stop):
                    block_sum += row_sum[source_x]
                output[z, y, x] = block_sum / np.float32(row_count * (stop - start))
