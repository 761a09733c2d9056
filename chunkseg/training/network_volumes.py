"""Preparation of a network's training volumes: its input channels and the ground truth, in Zarr."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.execution.chunking import ChunkPlan
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.tasks import TaskSpec
from chunkseg.geometry import Box
from chunkseg.geometry.grid import get_box_start
from chunkseg.inference.channels import compute_channels
from chunkseg.inference.network_predictor import NetworkBlockSpec
from chunkseg.inference.pass_plan import PassInputs, PassPlan
from chunkseg.models.atlas import Atlas
from chunkseg.models.channel_spec import AXIS_BY_POSITION_CHANNEL, FIELD_OF_VIEW_CHANNEL, ChannelSource
from chunkseg.models.pass_config import NetworkConfig, NetworkPassConfig
from chunkseg.models.recipe import Recipe
from chunkseg.preprocessing.ground_truth import UNKNOWN_CLASS, GroundTruth
from chunkseg.storage.serialisation import register_record
from chunkseg.storage.volume import Volume, create_volume
from chunkseg.training.network.layout import ChannelLayout

STORED_CHUNK_VOXELS, TASK_CHUNK_VOXELS = 64, 128
FOREGROUND_SAMPLE_COUNT = 300  # for each class
TRAINING_RANGE_HU = (-1000, 2500)  # beyond it lie padding and metal


@register_record(
    "NetworkVolume", volume="volume", channel_count="channel_count", foreground_indices="foreground"
)
@dataclass(frozen=True)
class NetworkVolume:
    """A stored `TrainingVolume.array`, which slicing reads, and a sample of its foreground voxels."""

    volume: Volume
    channel_count: int
    foreground_indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channel_count, *self.volume.grid.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.volume.read(index[1:])[index[0]]


def create_channel_layout(recipe: Recipe, config: NetworkConfig) -> ChannelLayout:
    """Describe the channels and outputs of the network `config` of `recipe`."""
    image_indices: dict[str, list[int]] = {}
    validity_indices, position_indices = {}, {}
    for index, spec in enumerate(config.channel_specs):
        if spec.source is ChannelSource.MODALITY:
            image_indices.setdefault(spec.member, []).append(index)
        elif spec.source is ChannelSource.VALIDITY and not spec.is_mirrored:
            validity_indices[spec.member] = index
        elif spec.name in AXIS_BY_POSITION_CHANNEL:
            position_indices["xyz"[AXIS_BY_POSITION_CHANNEL[spec.name]]] = index
    index_by_class = {name: index for index, name in enumerate(recipe.target.classes, 1)}
    regions = list_region_classes(recipe).values()
    return ChannelLayout(
        input_count=len(config.channels),
        class_count=len(index_by_class),
        regions=[[index_by_class[name] for name in class_names] for class_names in regions],
        normalisation=recipe.alignment.standardise,
        image_indices=image_indices,
        validity_indices=validity_indices,
        optional=recipe.optional,
        position_indices=position_indices,
        has_hounsfield=config.hounsfield,
    )


def list_region_classes(recipe: Recipe) -> dict[str, Sequence[str]]:
    """Return the regions whose Dice is optimised: the recipe's, and each class that they do not determine.

    For gliomas these are BraTS's three: the whole tumour, the core and the enhancing part.
    """
    regions: dict[str, Sequence[str]] = dict(recipe.target.regions)
    class_names = list(recipe.target.classes)
    for name in reversed(class_names):
        memberships = [[member in members for member in class_names] for members in regions.values()]
        rank = np.linalg.matrix_rank(memberships) if memberships else 0
        if np.linalg.matrix_rank([*memberships, [member == name for member in class_names]]) > rank:
            regions[name] = (name,)
    return regions


def prepare_network_volume(
    context: ExecutionContext, inputs: PassInputs, atlas: Atlas, ground_truth: GroundTruth
) -> NetworkVolume:
    """Write the network's inputs and `ground_truth` on the working grid of one subject, as float16."""
    pass_config = inputs.pass_config
    assert isinstance(pass_config, NetworkPassConfig)
    config = pass_config.network
    channel_count = len(config.channels) + 1 + config.hounsfield

    def write(key: str) -> NetworkVolume:
        plan = PassPlan.create(inputs, NetworkBlockSpec.from_network(pass_config), atlas, None)
        volume = create_volume(
            context.workspace, key, plan.grid, np.float16, (STORED_CHUNK_VOXELS,) * 3, channel_count
        )
        chunk_plan = ChunkPlan(plan.grid.shape, (TASK_CHUNK_VOXELS,) * 3, 0)
        shared_atlas = context.broadcast_value("atlas", atlas.key, atlas)
        boxes = [chunk_plan.get_bounds(chunk_index).core_box for chunk_index in chunk_plan.list_indices()]
        tasks = [
            TaskSpec("patches", _write_chunk, box, plan, shared_atlas, ground_truth, volume) for box in boxes
        ]
        chunk_samples = context.executor.compute([task.create_task() for task in tasks])
        return NetworkVolume(volume, channel_count, _merge_foreground_samples(chunk_samples))

    settings = [
        pass_config.spacing_mm,
        pass_config.candidates.model_dump(),
        config.channels,
        config.hounsfield,
    ]
    return context.load_or_compute(
        "network-volume", [*inputs.get_cache_inputs(), settings, ground_truth.key], write
    )


def _write_chunk(
    box: Box, plan: PassPlan, atlas: Atlas, ground_truth: GroundTruth, volume: Volume
) -> list[tuple[int, np.ndarray]]:
    """Write one chunk. Return for each class its voxel count, and the indices of a sample of its voxels."""
    recipe, to_subject = plan.inputs.recipe, plan.inputs.space.to_subject
    block = compute_channels(box, plan, atlas)
    classes = ground_truth.resample_to_grid(plan.grid, to_subject, box)
    classes[plan.select_channel(block, FIELD_OF_VIEW_CHANNEL) == 0] = UNKNOWN_CLASS
    channels = [*block[: len(plan.block_spec.channels)], classes]
    if recipe.predicts_hounsfield:
        hounsfield = ground_truth.resample_values(plan.grid, to_subject, box).clip(*TRAINING_RANGE_HU)
        is_known = (classes != UNKNOWN_CLASS) & ground_truth.is_ct
        channels.append(np.where(is_known, hounsfield, np.nan))
    volume.write(box, np.stack(channels, dtype=np.float16, casting="unsafe"))
    random, samples = np.random.default_rng(0), []
    for class_index in range(1, len(recipe.target.classes) + 1):
        indices = np.argwhere(classes == class_index) + get_box_start(box)
        samples.append(
            (len(indices), random.choice(indices, FOREGROUND_SAMPLE_COUNT) if len(indices) else indices)
        )
    return samples


def _merge_foreground_samples(chunk_samples: Sequence[Sequence[tuple[int, np.ndarray]]]) -> np.ndarray:
    """Take the same number of voxels of each class, from each chunk in proportion to its count."""
    parts = []
    for class_samples in zip(*chunk_samples, strict=True):
        total_count = max(sum(voxel_count for voxel_count, _ in class_samples), 1)
        for voxel_count, indices in class_samples:
            parts.append(indices[: round(FOREGROUND_SAMPLE_COUNT * voxel_count / total_count)])
    return np.concatenate(parts)
