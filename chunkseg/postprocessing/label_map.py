"""Resampling of probabilities to the subject's grid, thresholding, and cleaning of the mask."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from chunkseg.execution.chunking import ChunkBounds, ChunkIndex, ChunkPlan
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.tasks import TaskSpec
from chunkseg.filters.components import ChunkComponents, label_components, merge_chunk_components
from chunkseg.filters.median_root import compute_median_root
from chunkseg.filters.mrf import apply_markov_field
from chunkseg.geometry import Box, Grid, Transform
from chunkseg.geometry.grid import create_box, get_box_start
from chunkseg.geometry.resample import resample_to_array
from chunkseg.inference.probability_map import HALF_PROBABILITY, PROBABILITY_SCALE, ProbabilityMap
from chunkseg.inference.working_grid import WorkingSpace
from chunkseg.models.recipe import PostprocessingConfig
from chunkseg.storage.serialisation import register_record
from chunkseg.storage.volume import Volume, create_volume

CHUNK_VOXELS = 192
SLAB_VOXELS = 2**26
MARKOV_ITERATION_COUNT = 8
MIN_STORED_PROBABILITY = 0.02
LABEL_CHANNEL, PROBABILITY_CHANNEL = range(2)


@register_record(
    "Labels",
    volume="volume",
    grid="grid",
    offset="corner",
    voxel_counts="counts",
    uncertainty="uncertainty",
    display_centre="focus",
)
@dataclass(frozen=True)
class LabelMap:
    """A subject's segmentation.

    Attributes
    ----------
    volume
        `LABEL_CHANNEL` and the quantised foreground probability `PROBABILITY_CHANNEL`, cropped to the
        foreground.
    grid
        The grid of the subject's reference scan.
    offset
        The index in `grid` of the first voxel of `volume`.
    voxel_counts
        One for each class.
    uncertainty
        One minus the Dice of the labels that is expected under the probabilities.
    display_centre
        A world point in the middle of the foreground.
    """

    volume: Volume
    grid: Grid
    offset: Sequence[int]
    voxel_counts: Sequence[int]
    uncertainty: float
    display_centre: Sequence[float]

    def read_slabs(self, channel_index: int) -> Iterator[np.ndarray]:
        """Yield one channel on the whole of `grid`, in slabs along z."""
        channel = self.volume.select_channel(channel_index)
        (z_offset, y_offset, x_offset), (depth, height, width) = self.offset, self.volume.grid.shape
        plane_box = (slice(y_offset, y_offset + height), slice(x_offset, x_offset + width))
        slab_depth = max(SLAB_VOXELS // (self.grid.shape[1] * self.grid.shape[2]), 1)
        for slab_start in range(0, self.grid.shape[0], slab_depth):
            slab_stop = min(slab_start + slab_depth, self.grid.shape[0])
            slab = np.zeros((slab_stop - slab_start, *self.grid.shape[1:]), np.uint8)
            start, stop = max(slab_start, z_offset), min(slab_stop, z_offset + depth)
            if start < stop:
                stored_box = create_box((start - z_offset, 0, 0), (stop - z_offset, height, width))
                slab[(slice(start - slab_start, stop - slab_start), *plane_box)] = channel.read(stored_box)
            yield slab


@dataclass(frozen=True)
class ChunkStatistics:
    """Counts by class, and the quantised probability summed over the labelled voxels and over all voxels."""

    voxel_counts: np.ndarray
    labelled_probability_sum: int
    probability_sum: int
    components: ChunkComponents | None

    @classmethod
    def from_chunk(cls, chunk: np.ndarray, class_count: int, find_components: bool) -> Self:
        labels, probability = chunk[LABEL_CHANNEL], chunk[PROBABILITY_CHANNEL]
        mask = labels > 0
        return cls(
            np.array([np.count_nonzero(labels == label) for label in range(1, class_count + 1)]),
            int(probability[mask].sum(dtype=np.int64)),
            int(probability.sum(dtype=np.int64)),
            ChunkComponents.from_mask(mask) if find_components else None,
        )


def create_label_map(
    context: ExecutionContext,
    probabilities: ProbabilityMap,
    space: WorkingSpace,
    grid: Grid,
    config: PostprocessingConfig,
    class_count: int,
) -> LabelMap:
    """Label each voxel whose foreground probability exceeds one half with its most probable class.

    Parameters
    ----------
    context
        The workspace, executor and chunk size.
    probabilities
        The result of the last pass.
    space
        The space of `probabilities`.
    grid
        The grid of the labels, in subject space.
    config
        How the mask is smoothed, and which of its components are kept.
    class_count
        The number of classes, without the background.
    """

    def compute(key: str) -> LabelMap:
        box = _find_foreground_box(probabilities, space, grid)
        cropped_grid = grid.crop(box)
        halo_voxels = config.median_passes + (MARKOV_ITERATION_COUNT if config.markov_beta else 0)
        plan = ChunkPlan.from_grid(cropped_grid, context.chunk_size or CHUNK_VOXELS, halo_voxels)
        volume = create_volume(context.workspace, key, cropped_grid, np.uint8, plan.chunk_shape, 2)
        # Interpolating a halo again costs less than holding whole chunks until their neighbours are done.
        read_block = partial(_resample_probabilities, probabilities.volume, cropped_grid, space.from_subject)
        tasks = [
            TaskSpec(
                "label", _label_chunk, read_block, plan.get_bounds(chunk_index), config, volume, class_count
            )
            for chunk_index in plan.list_indices()
        ]
        results = context.executor.compute([task.create_task() for task in tasks])
        statistics = dict(zip(plan.list_indices(), results, strict=True))
        if _filters_components(config):
            statistics |= _remove_small_components(context, plan, volume, statistics, config, class_count)

        voxel_counts = np.sum([chunk.voxel_counts for chunk in statistics.values()], axis=0).tolist()
        overlap = sum(chunk.labelled_probability_sum for chunk in statistics.values())
        probability_sum = sum(chunk.probability_sum for chunk in statistics.values())
        expected_dice = 2 * overlap / max(PROBABILITY_SCALE * sum(voxel_counts) + probability_sum, 1)
        points = probabilities.find_region_points(0.5)
        centre = space.to_subject(np.median(points, axis=0)) if len(points) else grid.centre
        return LabelMap(
            volume, grid, get_box_start(box).tolist(), voxel_counts, 1 - expected_dice, centre.tolist()
        )

    return context.load_or_compute("labels", [probabilities.volume.key, config.model_dump()], compute)


def _find_foreground_box(probabilities: ProbabilityMap, space: WorkingSpace, grid: Grid) -> Box:
    points = space.to_subject(probabilities.find_region_points(MIN_STORED_PROBABILITY))
    if not len(points):
        return grid.compute_enclosing_box(grid.centre)
    margin_voxels = 1.5 * probabilities.cell_maxima.grid.spacing.max() / grid.spacing + 2
    return grid.compute_enclosing_box(points, margin_voxels)


def _filters_components(config: PostprocessingConfig) -> bool:
    return config.largest_only or config.smallest_ml > 0


def _resample_probabilities(volume: Volume, grid: Grid, to_volume: Transform, box: Box) -> np.ndarray:
    """Return the label of the most probable foreground class, and the foreground probability."""
    probabilities = resample_to_array(volume, grid, to_volume, box=box)
    block = np.ones((2, *probabilities.shape[1:]), np.uint8)
    total = probabilities[0]
    if len(probabilities) > 1:
        maximum, total = total.copy(), total.copy()
        for label, probability in enumerate(probabilities[1:], 2):
            block[LABEL_CHANNEL][probability > maximum] = label
            np.maximum(maximum, probability, out=maximum)
            total += probability
    block[PROBABILITY_CHANNEL] = np.minimum(np.rint(total, out=total), PROBABILITY_SCALE, out=total)
    return block


def _label_chunk(
    read_block: Callable[[Box], np.ndarray],
    bounds: ChunkBounds,
    config: PostprocessingConfig,
    volume: Volume,
    class_count: int,
) -> ChunkStatistics:
    block = read_block(bounds.padded_box)
    if config.markov_beta:
        probability = block[PROBABILITY_CHANNEL] / np.float32(PROBABILITY_SCALE)
        mask = apply_markov_field(probability, config.markov_beta, MARKOV_ITERATION_COUNT)
    else:
        mask = block[PROBABILITY_CHANNEL] > HALF_PROBABILITY
    if config.median_passes:
        mask = compute_median_root(mask, config.median_passes)
    chunk = block[(slice(None), *bounds.local_core_box)].copy()
    chunk[LABEL_CHANNEL] *= mask[bounds.local_core_box]
    volume.write(bounds.core_box, chunk)
    return ChunkStatistics.from_chunk(chunk, class_count, _filters_components(config))


def _remove_small_components(
    context: ExecutionContext,
    plan: ChunkPlan,
    volume: Volume,
    statistics: Mapping[ChunkIndex, ChunkStatistics],
    config: PostprocessingConfig,
    class_count: int,
) -> dict[ChunkIndex, ChunkStatistics]:
    """Join components across chunks and erase the small ones. Return the statistics of the changed chunks."""
    global_indices_by_chunk, voxel_counts = merge_chunk_components(
        {chunk_index: chunk.components for chunk_index, chunk in statistics.items() if chunk.components}
    )
    keep_flags = voxel_counts * volume.grid.voxel_ml >= config.smallest_ml
    if config.largest_only:
        keep_flags &= voxel_counts == voxel_counts.max(initial=0)
    tasks = {}
    for chunk_index in statistics:
        chunk_keep_flags = keep_flags[global_indices_by_chunk[chunk_index]]
        if not chunk_keep_flags.all():
            box = plan.get_bounds(chunk_index).core_box
            task = TaskSpec("erase", _erase_components, volume, box, chunk_keep_flags, class_count)
            tasks[chunk_index] = task.create_task()
    return dict(zip(tasks, context.executor.compute(list(tasks.values())), strict=True))


def _erase_components(volume: Volume, box: Box, keep_flags: np.ndarray, class_count: int) -> ChunkStatistics:
    chunk = volume.read(box)
    component_labels, component_count = label_components(chunk[LABEL_CHANNEL] > 0)
    # With fewer components, this task has already run on a worker that then died.
    if component_count == len(keep_flags):
        chunk[LABEL_CHANNEL] *= np.append(False, keep_flags)[component_labels]
        volume.write(box, chunk)
    return ChunkStatistics.from_chunk(chunk, class_count, find_components=False)
