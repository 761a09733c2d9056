"""The channels, grid and chunks of one pass over one subject. Prediction and sampling share them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from chunkseg.execution.chunking import ChunkIndex, ChunkPlan
from chunkseg.features.base import compute_halo_voxels
from chunkseg.geometry import Box, Grid
from chunkseg.inference.probability_map import ProbabilityMap
from chunkseg.inference.working_grid import WorkingSpace, create_working_grid
from chunkseg.models.atlas import REGION_CELL_MM, Atlas
from chunkseg.models.channel_spec import FIELD_OF_VIEW_CHANNEL, ChannelSource, ChannelSpec
from chunkseg.models.pass_config import FeaturePassConfig, PassConfig
from chunkseg.models.plug_ins import hash_feature_code
from chunkseg.models.recipe import Recipe
from chunkseg.preprocessing.alignment import RegisteredSubject

CHUNK_VOXELS, SLICE_CHUNK_VOXELS = 128, 1024
HEAD_MARGIN_MM = 7.0


@dataclass(frozen=True)
class PassInputs:
    """The data that one pass reads."""

    subject: RegisteredSubject
    recipe: Recipe
    pass_config: PassConfig
    previous_probabilities: ProbabilityMap | None

    @property
    def space(self) -> WorkingSpace:
        return WorkingSpace.from_registration(self.subject, self.recipe)

    @property
    def feature_pass(self) -> FeaturePassConfig:
        """`pass_config`, for code that runs only for a pass with features."""
        assert isinstance(self.pass_config, FeaturePassConfig)
        return self.pass_config

    def find_head_points(self) -> np.ndarray:
        """Return the centres of the cells of the subject's head mask, in working space."""
        cells = self.subject.preprocessed.head_cells
        return self.space.from_subject(cells.grid.index_to_world(np.argwhere(cells.array)))

    def get_cache_inputs(self) -> list[Any]:
        """Return what the channels depend on, apart from the configuration of the pass."""
        previous_key = self.previous_probabilities and self.previous_probabilities.volume.key
        return [self.subject.registration.key, list(self.recipe.target.classes), previous_key]


@dataclass(frozen=True)
class BlockSpec:
    """The blocks that a predictor, or the sampling of its training data, needs.

    `NetworkBlockSpec` overrides the region, the grid and the chunks.

    Attributes
    ----------
    channels
        The channels along the first axis of a block, in order.
    halo_voxels
        The context around a chunk. It is clipped at the border of the grid.
    """

    channels: tuple[ChannelSpec, ...]
    halo_voxels: int
    clips_positions: ClassVar[bool] = True
    """Whether `position.*` is sampled from the atlas's grid, and so is 0 beyond it."""

    @property
    def border_voxels(self) -> int:
        """The context that the working grid keeps around the candidates."""
        return self.halo_voxels

    @classmethod
    def from_features(cls, pass_config: FeaturePassConfig) -> Self:
        """Return the blocks from which the features of `pass_config` are computed."""
        gradient_halo_voxels = 1 if pass_config.planes else 0
        feature_halo_voxels = compute_halo_voxels(pass_config.features, pass_config.spacing_mm)
        return cls(tuple(pass_config.channels), max(feature_halo_voxels, gradient_halo_voxels))

    def find_candidate_region(self, inputs: PassInputs, atlas: Atlas) -> tuple[np.ndarray, float]:
        """Return points in working space, and a distance in mm from them within which all candidates lie."""
        config, previous = inputs.pass_config.candidates, inputs.previous_probabilities
        if previous is not None and config.is_from_previous_pass:
            return previous.find_region_points(config.above), 0.75 * previous.cell_maxima.grid.spacing.max()
        if config.channel_spec.source is ChannelSource.HEAD_MASK:
            return inputs.find_head_points(), HEAD_MARGIN_MM
        atlas_points = atlas.find_region_points(config.volume_name, config.above)
        return inputs.space.from_atlas(atlas_points), 1.5 * REGION_CELL_MM

    def create_grid(self, inputs: PassInputs, atlas: Atlas) -> Grid:
        """Return the working grid, cropped to the candidates and their halo."""
        grid = create_working_grid(inputs.subject, inputs.recipe, atlas, inputs.pass_config.spacing_mm)
        if len(grid.axes) < len(atlas.grid.axes):
            return grid  # a slice intersects too few cells of the atlas to be cropped by them
        points, margin_mm = self.find_candidate_region(inputs, atlas)
        if len(points):
            box = grid.compute_enclosing_box(points, margin_mm / grid.spacing.min() + self.border_voxels)
        else:
            box = grid.compute_enclosing_box(grid.centre, 1)
        if any(spec.is_mirrored for spec in self.channels):  # the midline must stay central
            border = min(box[2].start, grid.shape[2] - box[2].stop)
            box = (*box[:2], slice(border, grid.shape[2] - border))
        return grid.crop(box)

    def create_chunk_plan(self, grid: Grid, chunk_size: int | None) -> ChunkPlan:
        """Divide `grid` into chunks whose edges are about `chunk_size` at most."""
        chunk_size = chunk_size or (CHUNK_VOXELS if len(grid.axes) == 3 else SLICE_CHUNK_VOXELS)
        return ChunkPlan.from_grid(grid, chunk_size, self.halo_voxels)


@dataclass(frozen=True)
class PassPlan:
    """One pass over one subject, as its tasks receive it."""

    inputs: PassInputs
    block_spec: BlockSpec
    grid: Grid
    chunk_plan: ChunkPlan

    @classmethod
    def create(cls, inputs: PassInputs, block_spec: BlockSpec, atlas: Atlas, chunk_size: int | None) -> Self:
        grid = block_spec.create_grid(inputs, atlas)
        return cls(inputs, block_spec, grid, block_spec.create_chunk_plan(grid, chunk_size))

    @cached_property
    def channels(self) -> list[ChannelSpec]:
        """The channels that are computed: those of `block_spec`, then any that only select candidates."""
        mask_channels = [*self.inputs.pass_config.candidates.input_channels, FIELD_OF_VIEW_CHANNEL]
        extra_channels = [spec for spec in mask_channels if spec not in self.block_spec.channels]
        return [*self.block_spec.channels, *extra_channels]

    def find_candidate_chunks(self, atlas: Atlas) -> list[ChunkIndex]:
        """Return the indices of the chunks that may contain candidates."""
        if len(self.grid.axes) < len(atlas.grid.axes):
            return self.chunk_plan.list_indices()
        points, margin_mm = self.block_spec.find_candidate_region(self.inputs, atlas)
        margin_voxels = margin_mm / self.grid.spacing
        return self.chunk_plan.find_intersecting_chunks(self.grid.world_to_index(points), margin_voxels)

    def select_channel(self, block: np.ndarray, spec: ChannelSpec) -> np.ndarray:
        """Return one channel of `block`, whose first axis corresponds to `channels`."""
        return block[self.channels.index(spec)]

    def compute_candidate_mask(self, block: np.ndarray, core_box: Box) -> np.ndarray:
        """Return which voxels of `block` to classify: candidates in `core_box` and in the field of view."""
        config = self.inputs.pass_config.candidates
        core = block[(slice(None), *core_box)]
        core_mask = self.select_channel(core, config.channel_spec) > config.above
        core_mask &= self.select_channel(core, FIELD_OF_VIEW_CHANNEL) > 0
        if config.least_depth_mm is not None:
            core_mask &= self.select_channel(core, ChannelSpec.parse("depth")) >= config.least_depth_mm
        mask = np.zeros(block.shape[1:], bool)
        mask[core_box] = core_mask
        return mask


def get_feature_cache_inputs(pass_config: FeaturePassConfig) -> list[Any]:
    """Return the settings and the plug-in code that determine the candidates and features of a pass."""
    settings = pass_config.model_dump(exclude={"sampling", "classifier", "weeding"})
    return [settings, hash_feature_code(pass_config.features)]
