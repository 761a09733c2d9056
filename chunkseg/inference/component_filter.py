"""Removal of low-confidence components and of small classes from the result of a pass."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from chunkseg.execution.context import ExecutionContext
from chunkseg.geometry import Image
from chunkseg.inference.probability_map import (
    CELL_VOXELS,
    HALF_PROBABILITY,
    PROBABILITY_SCALE,
    ProbabilityMap,
    compute_cell_maxima,
    sum_class_probabilities,
)
from chunkseg.models.pass_config import ComponentFilterConfig
from chunkseg.models.recipe import TargetConfig
from chunkseg.storage.volume import Volume, save_volume

COMPONENT_THRESHOLD = 100  # of `PROBABILITY_SCALE`: below one half, so that a faint rim stays with its lesion
CONFIDENCE_EXPONENT = 8
RIM_VOXELS = 2
ABSORBING_CLASS_INDEX = 0


def filter_components(
    context: ExecutionContext,
    probabilities: ProbabilityMap,
    config: ComponentFilterConfig,
    target: TargetConfig,
) -> ProbabilityMap:
    """Zero each connected component whose confidence-weighted volume is below `config.sure_ml`.

    Then merge each class whose total volume is below its `config.least_ml` into the first class of `target`.
    """

    def compute(key: str) -> ProbabilityMap:
        return context.run_task(
            "filter", _filter_volume, key, probabilities.volume, config, list(target.classes)
        )

    return context.load_or_compute(
        "component-filter", [probabilities.volume.key, config.model_dump()], compute
    )


def _filter_volume(
    key: str, volume: Volume, config: ComponentFilterConfig, class_names: Sequence[str]
) -> ProbabilityMap:
    probabilities, grid = volume.load().array, volume.grid
    foreground = sum_class_probabilities(probabilities)
    if config.sure_ml:
        keep_mask = _find_confident_components(foreground, grid.voxel_ml, config.sure_ml)
        probabilities, foreground = probabilities * keep_mask, foreground * keep_mask

    predicted_classes = probabilities[:, foreground > HALF_PROBABILITY].argmax(axis=0)
    absorbing_class = probabilities[ABSORBING_CLASS_INDEX]
    for class_name, min_volume_ml in config.least_ml.items():
        class_index = class_names.index(class_name)
        volume_ml = (predicted_classes == class_index).sum() * grid.voxel_ml
        if class_index != ABSORBING_CLASS_INDEX and volume_ml < min_volume_ml:
            absorbing_class += np.minimum(probabilities[class_index], PROBABILITY_SCALE - absorbing_class)
            probabilities[class_index] = 0

    _, cell_maxima = compute_cell_maxima(foreground)
    filtered_volume = save_volume(volume.workspace, key, Image(probabilities, grid))
    return ProbabilityMap(filtered_volume, Image(cell_maxima, grid.downsample_grid(CELL_VOXELS)))


def _find_confident_components(foreground: np.ndarray, voxel_ml: float, min_volume_ml: float) -> np.ndarray:
    """Return the mask of the components to keep, with a rim of background around each."""
    component_mask = foreground > COMPONENT_THRESHOLD
    component_labels, component_count = ndimage.label(component_mask)
    confidences = (foreground[component_mask] / PROBABILITY_SCALE) ** CONFIDENCE_EXPONENT
    volumes_ml = np.bincount(component_labels[component_mask], confidences, component_count + 1) * voxel_ml
    keep_mask = (volumes_ml >= min_volume_ml)[component_labels]
    return ndimage.maximum_filter(keep_mask, 2 * RIM_VOXELS + 1) & (keep_mask | ~component_mask)
