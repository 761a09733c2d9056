import numpy as np
import pytest

from chunkseg.execution.context import open_context
from chunkseg.geometry import Grid, Image
from chunkseg.inference.component_filter import filter_components
from chunkseg.inference.probability_map import ProbabilityMap
from chunkseg.models.pass_config import ComponentFilterConfig
from chunkseg.models.recipe import TargetConfig
from chunkseg.storage.volume import save_volume

TARGET = TargetConfig(classes={"core": [1], "rim": [2]})


def apply_filter(probabilities, workspace, **settings):
    with open_context(1, workspace=workspace) as context:
        image = Image(probabilities, Grid.from_spacing(probabilities.shape[1:], 2.0))
        probability_map = ProbabilityMap(save_volume(context.workspace, "input/1", image), image)
        return (
            filter_components(context, probability_map, ComponentFilterConfig(**settings), TARGET)
            .volume.load()
            .array
        )


def test_filter_components_keeps_small_confident_and_removes_large_uncertain_component(tmp_path):
    probabilities = np.zeros((2, 10, 10, 30), np.uint8)
    probabilities[0, 3:7, 3:7, 2:6] = 250
    probabilities[0, 3:7, 3:7, 6] = 60  # its faint rim
    probabilities[0, 1:9, 1:9, 15:25] = 140
    actual = apply_filter(probabilities, tmp_path, sure_ml=0.3)
    assert np.array_equal(actual[..., :10], probabilities[..., :10])
    assert not actual[..., 10:].any()


@pytest.mark.parametrize(("min_volume_ml", "expected"), [(0.5, [40, 200]), (0.6, [240, 0])])
def test_filter_components_merges_class_below_min_volume(tmp_path, min_volume_ml, expected):
    probabilities = np.zeros((2, 8, 8, 8), np.uint8)
    probabilities[:, 2:6, 2:6, 2:6] = np.reshape([40, 200], (2, 1, 1, 1))  # 0.512 ml
    actual = apply_filter(probabilities, tmp_path, least_ml={"rim": min_volume_ml})
    assert actual[:, 3, 3, 3].tolist() == expected
