"""Division of a grid into chunks, and the mapping of a function over chunks with halos."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from dask.delayed import Delayed
from numpy.typing import ArrayLike

from chunkseg.execution.tasks import TaskSpec
from chunkseg.geometry import Box, Grid
from chunkseg.geometry.grid import create_box, get_box_start

ChunkIndex = tuple[int, ...]


@dataclass(frozen=True)
class ChunkBounds:
    """The position of a chunk in its grid: `core_box` without the halo, and `padded_box` with it."""

    core_box: Box
    padded_box: Box

    @property
    def local_core_box(self) -> Box:
        """`core_box` relative to the start of `padded_box`."""
        offset = get_box_start(self.padded_box)
        core_stop = np.array([side.stop for side in self.core_box])
        return create_box(get_box_start(self.core_box) - offset, core_stop - offset)


@dataclass(frozen=True)
class ChunkPlan:
    """A division of a grid into chunks.

    Attributes
    ----------
    shape : tuple of int
        The shape (z, y, x) of the grid.
    chunk_shape : tuple of int
        The shape of every chunk but the last along each axis.
    halo_voxels : int
        The padding around each chunk. It is clipped at the border of the grid.
    """

    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    halo_voxels: int

    @classmethod
    def from_grid(cls, grid: Grid, chunk_size: int, halo_voxels: int = 0) -> Self:
        """Divide `grid` into nearly equal chunks.

        An edge exceeds `chunk_size` only where a chunk would otherwise be thinner than `halo_voxels`.
        """
        chunk_shape = tuple(_choose_chunk_length(length, chunk_size, halo_voxels) for length in grid.shape)
        return cls(grid.shape, chunk_shape, halo_voxels)

    @property
    def chunk_counts(self) -> ChunkIndex:
        """The number of chunks along each axis."""
        return tuple(math.ceil(n / size) for n, size in zip(self.shape, self.chunk_shape, strict=True))

    def list_indices(self) -> list[ChunkIndex]:
        """Return the index of every chunk, in C order."""
        return list(itertools.product(*map(range, self.chunk_counts)))

    def get_bounds(self, index: ChunkIndex) -> ChunkBounds:
        """Return the position of the chunk at `index`."""
        start = np.multiply(index, self.chunk_shape)
        stop = np.minimum(start + self.chunk_shape, self.shape)
        padded_start = np.maximum(start - self.halo_voxels, 0)
        padded_stop = np.minimum(stop + self.halo_voxels, self.shape)
        return ChunkBounds(create_box(start, stop), create_box(padded_start, padded_stop))

    def find_intersecting_chunks(self, voxels: np.ndarray, margin_voxels: ArrayLike) -> list[ChunkIndex]:
        """Return the indices of the chunks within `margin_voxels` of any row of `voxels`, of shape (n, 3)."""
        margin, max_index = np.asarray(margin_voxels), np.array(self.chunk_counts) - 1
        first_indices = np.clip((voxels - margin) // self.chunk_shape, 0, max_index)
        last_indices = np.clip((voxels + margin) // self.chunk_shape, 0, max_index)
        # Most voxels share their range of chunks. Flat indices deduplicate faster than rows do.
        ranges, range_shape = np.hstack([first_indices, last_indices]).astype(int), self.chunk_counts * 2
        flat_ranges = np.unique(np.ravel_multi_index(tuple(ranges.T), range_shape))
        is_intersecting = np.zeros(self.chunk_counts, bool)
        for index_range in np.transpose(np.unravel_index(flat_ranges, range_shape)):
            is_intersecting[create_box(index_range[:3], index_range[3:] + 1)] = True
        return [tuple(index) for index in np.argwhere(is_intersecting).tolist()]


def map_chunks(
    plan: ChunkPlan, producer: TaskSpec, consumer: TaskSpec, indices: Iterable[ChunkIndex] | None = None
) -> list[Delayed]:
    """Build the tasks that compute each chunk once, exchange halos, and process the padded chunks.

    Parameters
    ----------
    plan : ChunkPlan
    producer : TaskSpec
        Is called with a chunk's `core_box`, and returns float32 channels of shape (c, z, y, x).
    consumer : TaskSpec
        Is called with the contiguous channels of a chunk's `padded_box`, and its `ChunkBounds`.
    indices : iterable of ChunkIndex, optional
        The chunks to consume; by default all. Other chunks are produced only if they supply a halo.

    Returns
    -------
    list of Delayed
        The result of `consumer` for each of `indices`.
    """
    import dask.array as da  # takes a second, which a finished run saves

    chunk_lengths = [
        tuple(np.diff([*range(0, length, size), length]).tolist())
        for length, size in zip(plan.shape, plan.chunk_shape, strict=True)
    ]
    # The channel axis is never divided, so Dask does not need its true length.
    layout: dict[str, Any] = {"chunks": ((1,), *chunk_lengths), "meta": np.empty((0, 0, 0, 0), np.float32)}
    depths = [0, *(plan.halo_voxels if count > 1 else 0 for count in plan.chunk_counts)]
    channels = da.map_blocks(
        _call_producer,
        name=producer.generate_key(),
        task=producer,
        plan=plan,
        broadcast_values=producer.broadcast_arguments,
        **layout,
    )
    results = da.map_overlap(
        _call_consumer,
        channels,
        depth=dict(enumerate(depths)),
        boundary="none",
        allow_rechunk=False,
        trim=False,
        name=consumer.generate_key(),
        task=consumer,
        plan=plan,
        broadcast_values=consumer.broadcast_arguments,
        **layout,
    )
    tasks = results.to_delayed(optimize_graph=False)[0]
    return [tasks[index] for index in (plan.list_indices() if indices is None else indices)]


def _choose_chunk_length(axis_length: int, chunk_size: int, halo_voxels: int) -> int:
    chunk_count = math.ceil(axis_length / chunk_size)
    for chunk_length in range(math.ceil(axis_length / chunk_count), axis_length):
        last_chunk_length = axis_length % chunk_length or chunk_length
        if last_chunk_length >= halo_voxels:
            return chunk_length
    return axis_length


def _call_producer(
    task: TaskSpec, plan: ChunkPlan, broadcast_values: list[Any], block_id: ChunkIndex = ()
) -> np.ndarray:
    return task(broadcast_values, plan.get_bounds(block_id[1:]).core_box)


def _call_consumer(
    block: np.ndarray, task: TaskSpec, plan: ChunkPlan, broadcast_values: list[Any], block_id: ChunkIndex = ()
) -> Any:
    return task(broadcast_values, np.ascontiguousarray(block), plan.get_bounds(block_id[1:]))
