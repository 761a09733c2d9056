"""Volumes in Zarr. Every chunk is written and checksummed, so a lost or corrupt one is detected."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from chunkseg.errors import CorruptCacheError
from chunkseg.geometry import Box, Grid, Image, Transform
from chunkseg.geometry.grid import get_box_start
from chunkseg.geometry.resample import downsample_image
from chunkseg.storage.serialisation import register_record
from chunkseg.storage.workspace import Workspace

ImageType = Literal["intensity", "label"]

LEVEL_SPACING_TOLERANCE = 1.13
"""A pyramid level serves for a spacing that is finer than its own by at most this factor."""


@register_record(
    "Volume", workspace="workspace", key="key", path="path", grid="grid", channel_index="only_channel"
)
@dataclass(frozen=True)
class Volume:
    """A stored array of shape (z, y, x) or (c, z, y, x), which is read and written by box.

    Attributes
    ----------
    workspace : Workspace
        The workspace that holds the array.
    key : str
        The cache key of the result to which the array belongs.
    path : str
        The array's path within the workspace.
    grid : Grid
        The geometry of the last three axes.
    channel_index : int or None
        The only channel to read, or None for all.
    """

    workspace: Workspace
    key: str
    path: str
    grid: Grid
    channel_index: int | None = None

    @property
    def url(self) -> str:
        return f"{self.workspace.url}/{self.path}"

    def read(self, box: Box) -> np.ndarray:
        """Return the voxels in `box`, or raise `CorruptCacheError` if a chunk is missing or corrupt."""
        from chunkseg.storage.zarr_arrays import read_array

        channels = ... if self.channel_index is None else self.channel_index
        with self._open_array() as array:
            return read_array(array, (channels, *box))

    def write(self, box: Box, values: np.ndarray) -> None:
        """Write `values` to `box`, which must consist of whole chunks so that tasks cannot race."""
        with self._open_array() as array:
            chunk_shape = array.chunks[-3:]
        stop = np.array([side.stop for side in box])
        is_start_aligned = get_box_start(box) % chunk_shape == 0
        is_stop_aligned = (stop % chunk_shape == 0) | (stop >= self.grid.shape)
        if not (is_start_aligned & is_stop_aligned).all():
            raise ValueError(f"box {box} does not consist of whole chunks of shape {chunk_shape}")
        array[(..., *box)] = values

    def load(self) -> Image:
        """Return the whole volume in memory."""
        return Image(self.read(self.grid.full_box), self.grid)

    def select_channel(self, channel_index: int) -> Volume:
        """Return a view that reads only `channel_index`."""
        return replace(self, channel_index=channel_index)

    def apply_transform(self, to_volume: Transform) -> Volume:
        """Return a view of the same voxels in the source space of the linear transform `to_volume`."""
        return replace(self, grid=Grid(self.grid.shape, to_volume.inverse().matrix @ self.grid.affine))

    @contextmanager
    def _open_array(self) -> Iterator[Any]:
        from chunkseg.storage.zarr_arrays import CorruptArrayError, open_array

        try:
            array = open_array(self.url)
            if array.shape[-3:] != self.grid.shape:
                raise CorruptArrayError(f"the array has shape {array.shape}, expected {self.grid.shape}")
            yield array
        except CorruptArrayError as error:
            self.workspace.check_accessible()
            raise CorruptCacheError(self.key) from error


@register_record("Pyramid", levels="levels", label_values="labels")
@dataclass(frozen=True)
class Pyramid:
    """A stored scan at several resolutions.

    Attributes
    ----------
    levels : sequence of Volume
        From the scan's own resolution to the coarsest.
    label_values : sequence of int
        The non-zero values that occur in a label image.
    """

    levels: Sequence[Volume]
    label_values: Sequence[int] = ()

    @property
    def grid(self) -> Grid:
        return self.levels[0].grid

    @property
    def key(self) -> str:
        return self.levels[0].key

    def select_level(self, spacing_mm: float) -> Volume:
        """Return the coarsest level that has lost no detail at `spacing_mm`."""
        max_spacing_mm = np.maximum(self.grid.spacing, spacing_mm) * LEVEL_SPACING_TOLERANCE
        return [level for level in self.levels if (level.grid.spacing <= max_spacing_mm).all()][-1]

    def load_coarse_image(self) -> Image:
        """Return the scan in memory, at the spacing of `get_coarse_spacing_mm`."""
        spacing_mm = get_coarse_spacing_mm(self.grid)
        return downsample_image(self.select_level(spacing_mm).load(), spacing_mm)


def get_coarse_spacing_mm(grid: Grid) -> float:
    """Return the spacing at which bias fields, masks and transforms are estimated for a scan on `grid`."""
    is_volume = len(grid.axes) == 3
    return 2.0 if is_volume else 1.0


def create_volume(
    workspace: Workspace,
    key: str,
    grid: Grid,
    dtype: DTypeLike,
    chunks: Iterable[int],
    channel_count: int | None = None,
    path: str | None = None,
) -> Volume:
    """Create a stored array whose chunks are yet to be written.

    Parameters
    ----------
    workspace : Workspace
        Where to store the array.
    key : str
        The cache key of the result to which the array belongs.
    grid : Grid
        The geometry of the array.
    dtype : dtype-like
        The type of the voxels.
    chunks : iterable of int
        The chunk shape (z, y, x). A chunk spans all channels.
    channel_count : int, optional
        The length of a leading channel axis.
    path : str, optional
        The path of a level within an OME-Zarr group. By default a unique path is generated.

    Returns
    -------
    Volume
    """
    from chunkseg.storage.zarr_arrays import create_array

    workspace.check_accessible()
    volume = Volume(workspace, key, path or workspace.generate_volume_path(key), grid)
    channel_shape = () if channel_count is None else (channel_count,)
    shape, chunk_shape = (*channel_shape, *grid.shape), (*channel_shape, *map(int, chunks))
    create_array(volume.url, shape, chunk_shape, np.dtype(dtype), is_nested=bool(path))
    return volume


def save_volume(workspace: Workspace, key: str, image: Image) -> Volume:
    """Store the small `image` in `workspace` as a single chunk that belongs to the cache key `key`."""
    channel_count = len(image.array) if image.array.ndim == 4 else None
    volume = create_volume(workspace, key, image.grid, image.array.dtype, image.grid.shape, channel_count)
    volume.write(image.grid.full_box, image.array)
    return volume
