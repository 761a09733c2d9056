from dataclasses import dataclass

import numpy as np
import pytest
from scipy import ndimage

import chunkseg
from chunkseg.execution.context import open_context
from chunkseg.inference.channels import compute_channels
from chunkseg.inference.pass_plan import BlockSpec, PassInputs, PassPlan
from chunkseg.inference.passes import run_predictor
from chunkseg.inference.predictors import BlockPrediction
from chunkseg.models.channel_spec import ChannelSpec
from chunkseg.models.pass_config import PassConfig
from chunkseg.pipeline import preprocess_subject

HALO_VOXELS = 3


@dataclass(frozen=True)
class LocalMaximumPredictor:
    """Its result depends on the channel order and on the whole halo."""

    pass_config: PassConfig
    key = "local-maximum"
    block_spec = BlockSpec(tuple(map(ChannelSpec.parse, ["t1", "atlas.t1"])), HALO_VOXELS)
    predicts_hounsfield = False

    def predict_probabilities(self, block, bounds, candidate_mask, grid):
        t1, template = block
        return BlockPrediction(
            (compute_local_maxima(t1 - template) * candidate_mask)[bounds.local_core_box][None]
        )


def compute_local_maxima(values):
    return np.clip(100 * ndimage.maximum_filter(values, 2 * HALO_VOXELS + 1), 0, 255).astype(np.uint8)


@pytest.mark.parametrize("chunk_size", [19, None])
def test_predictor_gives_whole_grid_result_for_any_chunk_size(skull_model, held_out_cohorts, chunk_size):
    model, subject = (
        chunkseg.Model.load(skull_model),
        chunkseg.read_cohort(held_out_cohorts["skull"]).subjects[0],
    )
    predictor = LocalMaximumPredictor(model.recipe.passes[0])
    with open_context(1, chunk=chunk_size) as context:
        registered = preprocess_subject(context, subject, model.recipe, model.atlas)
        inputs = PassInputs(registered, model.recipe, predictor.pass_config, None)
        (actual,) = run_predictor(context, inputs, model.atlas, predictor, ["test/tiles"])

    plan = PassPlan.create(inputs, predictor.block_spec, model.atlas, chunk_size)
    assert (len(plan.chunk_plan.list_indices()) > 1) == bool(chunk_size)
    block = compute_channels(plan.grid.full_box, plan, model.atlas)
    t1, template = (plan.select_channel(block, ChannelSpec.parse(name)) for name in ("t1", "atlas.t1"))
    expected = compute_local_maxima(t1 - template) * plan.compute_candidate_mask(block, plan.grid.full_box)
    assert len(np.unique(expected)) > 10
    assert np.array_equal(actual.volume.load().array[0], expected)
