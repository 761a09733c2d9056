"""The predictor that applies a convolutional network to tiles that are anchored to the working grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from chunkseg.anatomy.head_mask import AIR_HU
from chunkseg.execution.chunking import ChunkBounds, ChunkPlan
from chunkseg.geometry import Grid
from chunkseg.inference.onnx_runtime import run_network
from chunkseg.inference.pass_plan import BlockSpec, PassInputs
from chunkseg.inference.predictors import BlockPrediction, merge_class_probabilities
from chunkseg.inference.probability_map import PROBABILITY_SCALE
from chunkseg.models.atlas import Atlas
from chunkseg.models.channel_spec import ChannelSource
from chunkseg.models.model import Network
from chunkseg.models.pass_config import NetworkPassConfig
from chunkseg.preprocessing.corrected_scan import HEAD_CELL_MM
from chunkseg.storage.serialisation import compute_hash

TILE_HALO_VOXELS = 16
MAX_TILE_VOXELS = 6_000_000  # with the halo; about 0.6 GB in the pretrained networks
MAX_HU = 3071


@dataclass(frozen=True)
class NetworkBlockSpec(BlockSpec):
    """Blocks whose chunks are the network's tiles.

    A network with strides gives different results for different block origins. The tiles therefore depend on
    the working grid alone, and not on the option `chunk`.
    """

    stride: int = 1
    clips_positions: ClassVar[bool] = False

    @classmethod
    def from_network(cls, pass_config: NetworkPassConfig) -> NetworkBlockSpec:
        network_config = pass_config.network
        return cls(network_config.channel_specs, TILE_HALO_VOXELS, network_config.architecture.stride)

    @property
    def border_voxels(self) -> int:
        return 0

    def find_candidate_region(self, inputs: PassInputs, atlas: Atlas) -> tuple[np.ndarray, float]:
        """Bound a stripped brain by its own outline, which is half the volume of the atlas's region."""
        is_brain = inputs.pass_config.candidates.channel_spec.source is ChannelSource.BRAIN_MASK
        if is_brain and inputs.subject.preprocessed.is_stripped:
            return inputs.find_head_points(), HEAD_CELL_MM / 2
        return super().find_candidate_region(inputs, atlas)

    def create_chunk_plan(self, grid: Grid, chunk_size: int | None) -> ChunkPlan:
        """Divide the longest edge of a tile until the tile, with its halo, fits in `MAX_TILE_VOXELS`."""
        tile_counts = np.ones(3, int)
        while True:
            edges = tuple(map(self._choose_tile_length, grid.shape, tile_counts.tolist(), strict=True))
            plan = ChunkPlan(grid.shape, edges, self.halo_voxels)
            halo_counts = np.minimum(np.array(plan.chunk_counts) - 1, 2)
            if math.prod(edges + self.halo_voxels * halo_counts) <= MAX_TILE_VOXELS:
                return plan
            tile_counts[np.argmax(grid.shape / tile_counts)] += 1

    def _choose_tile_length(self, axis_length: int, tile_count: int) -> int:
        """Return a multiple of the stride at which every tile can supply a whole halo, or the whole axis."""
        min_length = math.ceil(max(axis_length / tile_count, self.halo_voxels) / self.stride) * self.stride
        lengths = range(min_length, axis_length, self.stride)
        return next((n for n in lengths if (axis_length % n or n) >= self.halo_voxels), axis_length)


@dataclass(frozen=True)
class NetworkPredictor:
    """A `Predictor` whose network gives the logits of the background and each class, then optionally HU."""

    pass_config: NetworkPassConfig
    network: Network
    class_names: Sequence[str]
    merged_classes: Sequence[str]
    use_gpu: bool = False

    @cached_property
    def key(self) -> str:
        settings = self.pass_config.model_dump(exclude={"weeding"})
        return compute_hash(settings, self.network.key, self.class_names, self.merged_classes, self.use_gpu)

    @cached_property
    def block_spec(self) -> NetworkBlockSpec:
        return NetworkBlockSpec.from_network(self.pass_config)

    @property
    def predicts_hounsfield(self) -> bool:
        return self.pass_config.network.hounsfield

    def predict_probabilities(
        self, block: np.ndarray, bounds: ChunkBounds, candidate_mask: np.ndarray, grid: Grid
    ) -> BlockPrediction:
        """See `Predictor.predict_probabilities`."""
        padding = [(0, 0), *((0, -length % self.block_spec.stride) for length in block.shape[1:])]
        outputs = run_network(self.network, np.pad(block, padding), use_gpu=self.use_gpu)
        outputs, core_mask = (
            outputs[(slice(None), *bounds.local_core_box)],
            candidate_mask[bounds.local_core_box],
        )
        probabilities = quantise_softmax(outputs[: len(self.class_names) + 1], core_mask)
        merge_class_probabilities(probabilities, self.class_names, self.merged_classes)
        if not self.predicts_hounsfield:
            return BlockPrediction(probabilities)
        hounsfield = np.rint(np.clip(outputs[-1], AIR_HU, MAX_HU)).astype(np.int16)
        return BlockPrediction(probabilities, np.where(core_mask, hounsfield, np.int16(AIR_HU)))


def quantise_softmax(logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the uint8 probability of each class but the first within `mask`. They sum to at most 255."""
    probabilities = np.zeros((len(logits) - 1, *mask.shape), np.uint8)
    # Most voxels are certain background, whose probabilities round to 0.
    max_log_odds = logits[1:].max(axis=0) - logits[0]
    uncertain_mask = mask & (max_log_odds > -np.log(2 * PROBABILITY_SCALE * len(logits)))
    selected = logits[:, uncertain_mask]
    exponentials = np.exp(selected - selected.max(axis=0))
    cumulative = np.rint(PROBABILITY_SCALE * np.cumsum(exponentials[1:], axis=0) / exponentials.sum(axis=0))
    probabilities[:, uncertain_mask] = np.diff(cumulative, axis=0, prepend=0)
    return probabilities
