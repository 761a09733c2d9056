"""Sampling of training voxels from one subject.

The voxels with the lowest hashes of their indices are drawn, so the sample does not depend on the chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkseg.execution.chunking import ChunkBounds, map_chunks
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.tasks import TaskSpec
from chunkseg.features import Block, Voxels
from chunkseg.features.base import compute_features
from chunkseg.geometry.grid import get_box_start
from chunkseg.inference.channels import compute_channels
from chunkseg.inference.multiplanar import iterate_planar_views
from chunkseg.inference.pass_plan import BlockSpec, PassInputs, PassPlan, get_feature_cache_inputs
from chunkseg.inference.voxel_predictor import create_feature_block
from chunkseg.models.atlas import Atlas
from chunkseg.models.channel_spec import FIELD_OF_VIEW_CHANNEL
from chunkseg.models.pass_config import FeaturePassConfig, SamplingConfig
from chunkseg.preprocessing.ground_truth import UNKNOWN_CLASS, GroundTruth
from chunkseg.storage.cache_versions import get_scan_seed
from chunkseg.storage.serialisation import compute_hash, register_record


@register_record("Rows", key="key", features="features", classes="classes", weights="weights")
@dataclass(frozen=True)
class TrainingSamples:
    """The voxels that were drawn from one subject.

    Attributes
    ----------
    key
        The cache key.
    features
        Float32 of shape (voxel_count, column_count).
    classes
        The true class of each voxel; 0 is the background.
    weights
        The number of candidate voxels that each represents.
    """

    key: str
    features: np.ndarray
    classes: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class ChunkSamples:
    """The voxels of lowest hash in one stratum of one chunk, and how many candidates there are in all."""

    hashes: np.ndarray
    features: np.ndarray
    classes: np.ndarray
    is_candidate: np.ndarray
    candidate_count: int


def sample_voxels(
    context: ExecutionContext, inputs: PassInputs, atlas: Atlas, ground_truth: GroundTruth, pass_index: int
) -> TrainingSamples:
    """Draw the training voxels of one subject for the pass `inputs.feature_pass`, and compute their features.

    The random seed depends on `pass_index`, so that passes draw different voxels.
    """
    recipe, config = inputs.recipe, inputs.feature_pass.sampling
    quotas = _compute_quotas(config, len(recipe.target.classes))
    scan = inputs.subject.preprocessed.reference_scan
    # `gamma` differs between the augmented variants of a scan.
    seed = int(compute_hash(recipe.seed, get_scan_seed(scan.pyramid.key), scan.gamma, pass_index)[:15], 16)

    def sample(key: str) -> TrainingSamples:
        plan = PassPlan.create(
            inputs, BlockSpec.from_features(inputs.feature_pass), atlas, context.chunk_size
        )
        chunk_indices = None if config.foreground_anywhere else plan.find_candidate_chunks(atlas) or None
        tasks = map_chunks(
            plan.chunk_plan,
            TaskSpec("channels", compute_channels, plan, context.broadcast_value("atlas", atlas.key, atlas)),
            TaskSpec("sample", _sample_chunk, plan, ground_truth, quotas, seed),
            chunk_indices,
        )
        chunks_by_stratum = zip(*context.executor.compute(tasks), strict=True)
        strata = [
            _merge_chunks(chunks, quota) for chunks, quota in zip(chunks_by_stratum, quotas, strict=True)
        ]
        features, classes, weights = (np.concatenate(arrays) for arrays in zip(*strata, strict=True))
        return TrainingSamples(key, features, classes, weights)

    cache_inputs = [*inputs.get_cache_inputs(), *get_feature_cache_inputs(inputs.feature_pass)]
    return context.load_or_compute(
        "samples", [*cache_inputs, ground_truth.key, config.model_dump(), seed], sample
    )


def _compute_quotas(config: SamplingConfig, class_count: int) -> list[int]:
    """Return the sample size of each stratum: the background and each class, or one for all voxels."""
    if isinstance(config.foreground_share, str):
        return [config.per_subject]
    class_quota = max(round(config.per_subject * config.foreground_share / class_count), 1)
    background_quota = max(config.per_subject - class_quota * class_count, 1)
    return [background_quota, *[class_quota] * class_count]


def _sample_chunk(
    block: np.ndarray,
    bounds: ChunkBounds,
    plan: PassPlan,
    ground_truth: GroundTruth,
    quotas: Sequence[int],
    seed: int,
) -> list[ChunkSamples]:
    pass_config = plan.inputs.feature_pass
    feature_block = create_feature_block(block, plan.channels, pass_config, plan.grid)
    classes = np.full(block.shape[1:], UNKNOWN_CLASS, np.int8)
    to_subject = plan.inputs.space.to_subject
    classes[bounds.local_core_box] = ground_truth.resample_to_grid(plan.grid, to_subject, bounds.core_box)
    candidate_mask = plan.compute_candidate_mask(block, bounds.local_core_box) & (classes != UNKNOWN_CLASS)
    eligible_mask = candidate_mask
    if pass_config.sampling.foreground_anywhere:
        eligible_mask = candidate_mask | (
            (classes > 0) & (plan.select_channel(block, FIELD_OF_VIEW_CHANNEL) > 0)
        )

    samples = []
    for class_index, quota in enumerate(quotas):
        voxels = Voxels.from_mask(
            candidate_mask if len(quotas) == 1 else eligible_mask & (classes == class_index)
        )
        grid_indices = voxels.coordinates + get_box_start(bounds.padded_box)[:, None]
        hashes = _hash_indices(np.ravel_multi_index(tuple(grid_indices), plan.grid.shape), seed)
        selection = np.argpartition(hashes, quota)[:quota] if len(voxels) > quota else np.arange(len(voxels))
        selected_voxels, selected_hashes = voxels[selection], hashes[selection]
        samples.append(
            ChunkSamples(
                selected_hashes,
                _compute_sample_features(pass_config, feature_block, selected_voxels, selected_hashes),
                selected_voxels.gather_values(classes),
                selected_voxels.gather_values(candidate_mask),
                int(voxels.gather_values(candidate_mask).sum()),
            )
        )
    return samples


def _compute_sample_features(
    pass_config: FeaturePassConfig, block: Block, voxels: Voxels, hashes: np.ndarray
) -> np.ndarray:
    """Return a row for each voxel, from one planar view that is drawn in proportion to the views' weights."""
    remainders = (hashes % np.uint64(1000) + 0.5) / 1000  # uniform in (0, 1)
    rows, row_indices = [], []
    for view, view_weights in iterate_planar_views(block, voxels, pass_config.planes):
        view_indices = np.flatnonzero((remainders >= 0) & (remainders < view_weights))
        rows.append(compute_features(pass_config.features, view, voxels[view_indices]).T)
        row_indices.append(view_indices)
        remainders -= view_weights
    return np.concatenate(rows)[np.argsort(np.concatenate(row_indices))]


def _merge_chunks(chunks: Sequence[ChunkSamples], quota: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, classes and weights of the `quota` voxels of lowest hash in one stratum."""
    selection = np.argsort(np.concatenate([chunk.hashes for chunk in chunks]))[:quota]
    features = np.concatenate([chunk.features for chunk in chunks])[selection]
    classes = np.concatenate([chunk.classes for chunk in chunks])[selection]
    is_candidate = np.concatenate([chunk.is_candidate for chunk in chunks])[selection]
    weight = sum(chunk.candidate_count for chunk in chunks) / max(is_candidate.sum(), 1)
    return features, classes, (is_candidate * weight).astype(np.float32)


def _hash_indices(flat_indices: np.ndarray, seed: int) -> np.ndarray:
    """Apply SplitMix64. It is a bijection, so there are no ties."""
    bits = (flat_indices.astype(np.uint64) + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
