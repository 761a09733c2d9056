"""The training loss, and the overlap counts of the validation Dice."""

import torch
from torch import Tensor

from chunkseg.training.network.layout import HOUNSFIELD_UNIT, ChannelLayout
from chunkseg.training.network.patches import Patch

HOUNSFIELD_WEIGHT = 5.0
DICE_SMOOTHING_VOXELS = 100.0
SPATIAL_AXES = (2, 3, 4)


def compute_loss(outputs: Tensor, batch: Patch, layout: ChannelLayout) -> Tensor:
    """Sum the cross-entropy, the soft Dice loss of each region, and the absolute error of the CT value."""
    outputs = outputs.to(torch.float32, memory_format=torch.contiguous_format)
    log_probabilities = outputs[:, : layout.class_count + 1].log_softmax(1)
    loss = -(log_probabilities * batch.targets).sum() / batch.targets.sum().clamp(min=1)
    intersections, sizes = count_overlaps(log_probabilities.exp(), batch.targets, layout)
    # The batch's Dice is stable. Each patch's Dice gives a small lesion the weight that evaluation gives it.
    for intersection, size in ((intersections, sizes), (intersections.sum(0), sizes.sum(0))):
        dice = (2 * intersection + DICE_SMOOTHING_VOXELS) / (size + DICE_SMOOTHING_VOXELS)
        loss = loss + 0.5 * (1 - dice.mean())
    if layout.has_hounsfield:
        expected, weights = batch.hounsfield.unbind(1)
        errors = (outputs[:, -1] - expected / HOUNSFIELD_UNIT).abs()
        loss = loss + HOUNSFIELD_WEIGHT * (errors * weights).sum() / weights.sum().clamp(min=1)
    return loss


def count_overlaps(probabilities: Tensor, targets: Tensor, layout: ChannelLayout) -> tuple[Tensor, Tensor]:
    """Return each (patch, region)'s intersection and summed sizes, where the targets are known."""
    known = targets.sum(1, keepdim=True)

    def merge_classes(fractions: Tensor) -> Tensor:
        classes = fractions.unbind(1)
        regions = [sum((classes[index] for index in rest), classes[first]) for first, *rest in layout.regions]
        return torch.stack(regions, 1)

    predicted, expected = merge_classes(probabilities), merge_classes(targets)
    return (predicted * expected).sum(SPATIAL_AXES), (predicted * known + expected).sum(SPATIAL_AXES)
