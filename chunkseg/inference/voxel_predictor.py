"""The predictor that computes features for each candidate voxel, and classifies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from chunkseg.classifiers import GPU_BATCH_VOXELS
from chunkseg.execution.chunking import ChunkBounds
from chunkseg.features import Block, Voxels
from chunkseg.features.base import compute_features
from chunkseg.geometry import Grid
from chunkseg.inference.multiplanar import iterate_planar_views
from chunkseg.inference.pass_plan import BlockSpec, get_feature_cache_inputs
from chunkseg.inference.predictors import BlockPrediction, merge_class_probabilities
from chunkseg.inference.probability_map import PROBABILITY_SCALE
from chunkseg.models.channel_spec import ChannelSpec
from chunkseg.models.model import CalibratedClassifier
from chunkseg.models.pass_config import FeaturePassConfig
from chunkseg.models.plug_ins import hash_classifier_code
from chunkseg.models.recipe import Recipe
from chunkseg.storage.serialisation import compute_hash

BATCH_VOXELS = 4096  # the features of one batch fit in the CPU cache


@dataclass(frozen=True)
class ClassifierHead:
    """A classifier, and the indices of the feature columns that it reads: by default all."""

    classifier: CalibratedClassifier
    column_indices: np.ndarray | None = None


@dataclass(frozen=True)
class VoxelClassifierPredictor:
    """A `Predictor` with one output for each of `heads`, which share the features of `pass_config`."""

    pass_config: FeaturePassConfig
    class_names: Sequence[str]
    merged_classes: Sequence[str]
    heads: Sequence[ClassifierHead]
    use_gpu: bool = False
    predicts_hounsfield = False

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, pass_index: int, heads: Sequence[ClassifierHead], use_gpu: bool = False
    ) -> Self:
        return cls(
            recipe.feature_passes[pass_index],
            list(recipe.target.classes),
            recipe.get_merged_classes(recipe.modalities),
            heads,
            use_gpu,
        )

    @cached_property
    def key(self) -> str:
        return compute_hash(
            get_feature_cache_inputs(self.pass_config),
            hash_classifier_code(self.pass_config.classifier),
            self.class_names,
            self.merged_classes,
            self.use_gpu,  # it changes the rounding
            [[head.classifier.key, head.column_indices] for head in self.heads],
        )

    @cached_property
    def block_spec(self) -> BlockSpec:
        return BlockSpec.from_features(self.pass_config)

    def predict_probabilities(
        self, block: np.ndarray, bounds: ChunkBounds, candidate_mask: np.ndarray, grid: Grid
    ) -> BlockPrediction:
        """See `Predictor.predict_probabilities`."""
        feature_block = create_feature_block(block, self.block_spec.channels, self.pass_config, grid)
        voxels = Voxels.from_mask(candidate_mask)
        probabilities = np.zeros((len(self.heads), len(self.class_names), len(voxels)), np.float32)
        batch_voxels = GPU_BATCH_VOXELS if self.use_gpu else BATCH_VOXELS
        for view, view_weights in iterate_planar_views(feature_block, voxels, self.pass_config.planes):
            weighted_indices = np.flatnonzero(view_weights)
            for start in range(0, len(weighted_indices), batch_voxels):
                batch = weighted_indices[start : start + batch_voxels]
                features = compute_features(self.pass_config.features, view, voxels[batch])
                for head, head_probabilities in zip(self.heads, probabilities, strict=True):
                    columns = features if head.column_indices is None else features[head.column_indices]
                    prediction = head.classifier.predict_foreground(columns, self.use_gpu)
                    head_probabilities[:, batch] += view_weights[batch] * prediction
        for head_probabilities in probabilities:
            merge_class_probabilities(head_probabilities, self.class_names, self.merged_classes)

        quantised = np.zeros((*probabilities.shape[:2], candidate_mask.size), np.uint8)
        quantised[..., voxels.flat_indices] = np.rint(PROBABILITY_SCALE * probabilities)
        return BlockPrediction(
            quantised.reshape(-1, *candidate_mask.shape)[(slice(None), *bounds.local_core_box)]
        )


def create_feature_block(
    block: np.ndarray, channels: Sequence[ChannelSpec], pass_config: FeaturePassConfig, grid: Grid
) -> Block:
    """Wrap `block`, whose first axis corresponds to `channels`, as the argument of `Feature.compute`."""
    array_by_name = {spec.name: array for spec, array in zip(channels, block, strict=True)}
    return Block(array_by_name, pass_config.spacing_mm, grid.axes)
