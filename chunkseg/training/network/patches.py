"""Random patches of training volumes, with spatial augmentation."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from chunkseg.training.network.layout import ChannelLayout, TrainingVolume

MAX_ROTATION_DEGREES = 20.0
LOG_SCALE_DEVIATION, LOG_STRETCH_DEVIATION = 0.09, 0.04
ELASTIC_DEVIATION_VOXELS = 1.5
OVERHANG_FRACTION = 0.1  # of a patch, beyond the volume


@dataclass
class Patch:
    """A training example. Each tensor has the shape (channel, z, y, x), after a batch axis in a batch.

    Attributes
    ----------
    inputs : Tensor
        The input channels.
    targets : Tensor
        The fraction of the background and of each class in each voxel. They sum to 0 where unknown.
    hounsfield : Tensor
        The CT in HU and its weight, which is 0 where unknown; or no channel if the layout has no CT.
    """

    inputs: Tensor
    targets: Tensor
    hounsfield: Tensor

    @classmethod
    def from_patches(cls, patches: list[Patch]) -> Patch:
        """Stack `patches` into a batch."""
        return cls(*(torch.stack([vars(patch)[name] for patch in patches]) for name in vars(patches[0])))


def draw_centre(
    volume: TrainingVolume, edge: int, foreground_fraction: float, random: np.random.Generator
) -> np.ndarray:
    """Draw the centre index of a patch of `edge` voxels that lies mostly inside `volume`."""
    shape = np.array(volume.array.shape[1:])
    if len(volume.foreground_indices) and random.random() < foreground_fraction:
        centre = random.choice(volume.foreground_indices) + random.uniform(-edge / 3, edge / 3, 3)
    else:
        centre = random.uniform(0.1, 0.9, 3) * shape
    margin = np.minimum(edge * (0.5 - OVERHANG_FRACTION), shape / 2 - 1)
    return np.rint(np.clip(centre, margin, shape - margin)).astype(int)


def crop_patch(
    volume: TrainingVolume, layout: ChannelLayout, centre: np.ndarray, edge: int, device: torch.device
) -> Patch:
    """Read the cube of `edge` voxels around `centre`. Voxels outside `volume` are 0 and unknown."""
    start = centre - edge // 2
    block, block_start = _read_block(volume, layout, start, start + edge, device)
    before = block_start - start
    after = edge - before - block.shape[1:]
    padding = np.column_stack([before, after])[::-1].ravel().tolist()
    return _split_block(functional.pad(block, padding), layout)


def warp_patch(
    volume: TrainingVolume,
    layout: ChannelLayout,
    centre: np.ndarray,
    edge: int,
    device: torch.device,
    random: np.random.Generator,
) -> Patch:
    """Interpolate a cube around `centre` under a random rotation, scale and elastic deformation."""
    angles = random.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES, 3)
    scales = random.lognormal(0, LOG_SCALE_DEVIATION) * random.lognormal(0, LOG_STRETCH_DEVIATION, 3)
    matrix = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * scales
    # Linear interpolation between the nodes reproduces the affine part exactly.
    node_offsets = np.moveaxis(np.indices((5, 5, 5)) / 4 - 0.5, 0, -1) * (edge - 1)
    nodes = centre + node_offsets @ matrix.T + random.normal(0, ELASTIC_DEVIATION_VOXELS, node_offsets.shape)
    start, stop = np.floor(nodes.min((0, 1, 2))).astype(int), np.ceil(nodes.max((0, 1, 2))).astype(int) + 1
    block, block_start = _read_block(volume, layout, start, stop, device)
    normalised_nodes = (2 * (nodes - block_start) + 1) / block.shape[1:] - 1
    coarse_grid = torch.from_numpy(np.moveaxis(normalised_nodes[..., ::-1], -1, 0).astype(np.float32))
    grid = functional.interpolate(
        coarse_grid[None].to(device, non_blocking=True), (edge,) * 3, mode="trilinear", align_corners=True
    )
    warped = functional.grid_sample(block[None], grid.permute(0, 2, 3, 4, 1), align_corners=False)
    return _split_block(warped[0], layout)


def flip_patch(patch: Patch, layout: ChannelLayout) -> Patch:
    """Exchange left and right."""
    flipped = Patch(patch.inputs.flip(-1), patch.targets.flip(-1), patch.hounsfield.flip(-1))
    if "x" in layout.position_indices:
        flipped.inputs[layout.position_indices["x"]].neg_()
    return flipped


def _read_block(
    volume: TrainingVolume, layout: ChannelLayout, start: np.ndarray, stop: np.ndarray, device: torch.device
) -> tuple[Tensor, np.ndarray]:
    """Read the part of a box that is inside `volume`, as channels that can be interpolated linearly."""
    start, stop = np.maximum(start, 0), np.minimum(stop, volume.array.shape[1:])
    box = tuple(slice(int(first), int(last)) for first, last in zip(start, stop, strict=True))
    stored = torch.as_tensor(volume.array[(slice(None), *box)]).to(device)
    input_count, class_stop = layout.input_count, layout.input_count + layout.class_count + 1
    block = torch.empty(class_stop + 2 * layout.has_hounsfield, *stored.shape[1:], device=device)
    block[:input_count] = stored[:input_count]
    class_indices = torch.arange(layout.class_count + 1, device=device)
    block[input_count:class_stop] = stored[input_count] == class_indices[:, None, None, None]
    if layout.has_hounsfield:
        block[-2], block[-1] = stored[-1].nan_to_num(), ~stored[-1].isnan()
    return block, start


def _split_block(block: Tensor, layout: ChannelLayout) -> Patch:
    sizes = [layout.input_count, layout.class_count + 1, 2 * layout.has_hounsfield]
    patch = Patch(*block.split(sizes))
    if layout.has_hounsfield:  # unknown voxels were interpolated as 0 HU with a weight of 0
        patch.hounsfield[0] /= patch.hounsfield[1].clamp(min=1e-3)
    return patch
