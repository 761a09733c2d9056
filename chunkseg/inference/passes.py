"""The prediction loop: one `map_overlap` that computes each chunk's channels and applies a predictor."""

from collections.abc import Collection, Sequence

import numpy as np

from chunkseg.anatomy.head_mask import AIR_HU
from chunkseg.execution.chunking import ChunkBounds, map_chunks
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.tasks import TaskSpec
from chunkseg.geometry import Box, Image
from chunkseg.geometry.grid import get_box_shape, get_box_start
from chunkseg.inference.channels import compute_channels
from chunkseg.inference.network_predictor import NetworkPredictor
from chunkseg.inference.pass_plan import PassInputs, PassPlan
from chunkseg.inference.predictors import Predictor
from chunkseg.inference.probability_map import (
    CELL_VOXELS,
    ProbabilityMap,
    compute_cell_maxima,
    sum_class_probabilities,
)
from chunkseg.inference.voxel_predictor import ClassifierHead, VoxelClassifierPredictor
from chunkseg.models.atlas import Atlas
from chunkseg.models.model import CalibratedClassifier, Model
from chunkseg.models.recipe import Recipe
from chunkseg.storage.volume import Volume, create_volume


def create_predictor(
    recipe: Recipe, pass_index: int, classifier: CalibratedClassifier, use_gpu: bool = False
) -> Predictor:
    """Return the predictor of one feature pass of `recipe`, given what training fitted for that pass."""
    return VoxelClassifierPredictor.from_recipe(recipe, pass_index, [ClassifierHead(classifier)], use_gpu)


def create_predictors(
    context: ExecutionContext, model: Model, modalities: Collection[str]
) -> list[Predictor]:
    """Return the predictor of each pass of `model`, for a subject that has `modalities`."""
    predictors = [
        create_predictor(model.recipe, pass_index, classifier, context.use_gpu)
        for pass_index, classifier in enumerate(model.classifiers)
    ]
    if model.network and (pass_config := model.recipe.network_pass):
        class_names, merged_classes = (
            list(model.recipe.target.classes),
            model.recipe.get_merged_classes(modalities),
        )
        predictors.append(
            NetworkPredictor(pass_config, model.network, class_names, merged_classes, context.use_gpu)
        )
    return predictors


def predict_pass(
    context: ExecutionContext, inputs: PassInputs, atlas: Atlas, predictor: Predictor
) -> ProbabilityMap:
    """Return the cached or newly computed result of a `predictor` that has one output."""

    def predict(key: str) -> ProbabilityMap:
        (probability_map,) = run_predictor(context, inputs, atlas, predictor, [key])
        return probability_map

    return context.load_or_compute("probabilities", [*inputs.get_cache_inputs(), predictor.key], predict)


def run_predictor(
    context: ExecutionContext,
    inputs: PassInputs,
    atlas: Atlas,
    predictor: Predictor,
    output_keys: Sequence[str],
) -> list[ProbabilityMap]:
    """Apply `predictor` to every chunk that may contain candidates.

    Parameters
    ----------
    context
        The workspace, executor and chunk size.
    inputs
        The subject, the recipe and the result of the previous pass.
    atlas
        The atlas to which the subject is registered.
    predictor
        Classifies the blocks.
    output_keys
        For each output of `predictor`, the cache key under which its volume is written.

    Returns
    -------
    list of ProbabilityMap
        One for each of `output_keys`.
    """
    plan = PassPlan.create(inputs, predictor.block_spec, atlas, context.chunk_size)
    chunk_plan, class_count = plan.chunk_plan, len(inputs.recipe.target.classes)
    volumes = [
        create_volume(context.workspace, key, plan.grid, np.uint8, chunk_plan.chunk_shape, class_count)
        for key in output_keys
    ]
    hounsfield = None
    if predictor.predicts_hounsfield:
        hounsfield = create_volume(
            context.workspace, output_keys[0], plan.grid, np.int16, chunk_plan.chunk_shape
        )
    candidate_chunks = plan.find_candidate_chunks(atlas)
    shared_atlas = context.broadcast_value("atlas", atlas.key, atlas)
    shared_predictor = context.broadcast_value("predictor", predictor.key, predictor)
    tasks = map_chunks(
        chunk_plan,
        TaskSpec("channels", compute_channels, plan, shared_atlas),
        TaskSpec("classify", _predict_chunk, plan, shared_predictor, volumes, hounsfield),
        candidate_chunks,
    )
    # Every chunk is written, so that a missing one always means corruption.
    if empty_chunks := set(chunk_plan.list_indices()) - set(candidate_chunks):
        empty_boxes = [chunk_plan.get_bounds(chunk_index).core_box for chunk_index in empty_chunks]
        fill_task = TaskSpec("fill", _write_background, volumes, hounsfield, empty_boxes, class_count)
        tasks.append(fill_task.create_task())
    chunk_results = context.executor.compute(tasks)[: len(candidate_chunks)]

    cell_grid = plan.grid.downsample_grid(CELL_VOXELS)
    cell_maxima = np.zeros((len(volumes), *cell_grid.shape), np.uint8)
    for chunk_outputs in chunk_results:
        for output_maxima, (cell_box, chunk_maxima) in zip(cell_maxima, chunk_outputs, strict=True):
            np.maximum(output_maxima[cell_box], chunk_maxima, out=output_maxima[cell_box])
    return [
        ProbabilityMap(volume, Image(output_maxima, cell_grid), hounsfield)
        for volume, output_maxima in zip(volumes, cell_maxima, strict=True)
    ]


def _predict_chunk(
    block: np.ndarray,
    bounds: ChunkBounds,
    plan: PassPlan,
    predictor: Predictor,
    volumes: Sequence[Volume],
    hounsfield: Volume | None,
) -> list[tuple[Box, np.ndarray]]:
    """Write one chunk of each output, and return its cell maxima."""
    candidate_mask = plan.compute_candidate_mask(block, bounds.local_core_box)
    predictor_input = block[: len(plan.block_spec.channels)]
    prediction = predictor.predict_probabilities(predictor_input, bounds, candidate_mask, plan.grid)
    if hounsfield and prediction.hounsfield is not None:
        hounsfield.write(bounds.core_box, prediction.hounsfield)
    cell_maxima = []
    for volume, output in zip(volumes, np.split(prediction.probabilities, len(volumes)), strict=True):
        volume.write(bounds.core_box, output)
        cell_maxima.append(
            compute_cell_maxima(sum_class_probabilities(output), get_box_start(bounds.core_box))
        )
    return cell_maxima


def _write_background(
    volumes: Sequence[Volume], hounsfield: Volume | None, boxes: Sequence[Box], class_count: int
) -> None:
    for box in boxes:
        zeros = np.zeros((class_count, *get_box_shape(box)), np.uint8)
        for volume in volumes:
            volume.write(box, zeros)
        if hounsfield:
            hounsfield.write(box, np.full(get_box_shape(box), AIR_HU, np.int16))
