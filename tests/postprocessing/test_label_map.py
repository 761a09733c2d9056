import numpy as np

from chunkseg.execution.context import open_context
from chunkseg.geometry import IDENTITY, Grid, Image
from chunkseg.inference.probability_map import CELL_VOXELS, ProbabilityMap, compute_cell_maxima
from chunkseg.inference.working_grid import WorkingSpace
from chunkseg.models.recipe import PostprocessingConfig
from chunkseg.postprocessing.label_map import LABEL_CHANNEL, create_label_map
from chunkseg.storage.volume import save_volume


def test_create_label_map_thresholds_at_one_half():
    grid = Grid.from_spacing((8, 8, 256), 1.0)
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8), grid.shape)
    _, cell_maxima = compute_cell_maxima(ramp)
    with open_context(1) as context:
        volume = save_volume(context.workspace, "input/ramp", Image(ramp[None].copy(), grid))
        probabilities = ProbabilityMap(volume, Image(cell_maxima, grid.downsample_grid(CELL_VOXELS)))
        space = WorkingSpace(IDENTITY, IDENTITY, IDENTITY, IDENTITY)
        label_map = create_label_map(
            context, probabilities, space, grid, PostprocessingConfig(), class_count=1
        )
    assert np.array_equal(np.concatenate(list(label_map.read_slabs(LABEL_CHANNEL))), ramp / 255 > 0.5)
