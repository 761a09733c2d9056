"""Simulated variations that need the ground truth or the brain mask. Images are as in `artefacts`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chunkseg.training.network.artefacts import draw_smooth_field, smooth_image
from chunkseg.training.network.patches import Patch

FAT_HU = (-250.0, -20.0)
SOFT_TISSUE_HU = 30.0


def vary_lesion_contrast(image: Tensor, targets: Tensor, random: np.random.Generator) -> Tensor:
    """Scale the difference between each class and normal brain by a random factor."""
    factors = random.lognormal(-0.1, 0.25, len(targets) - 1)
    changes = torch.stack(
        [target * (factor - 1) for target, factor in zip(targets[1:], factors, strict=True)]
    )
    return 1 + (image - 1) * (1 + smooth_image(changes.sum(0, keepdim=True), 2))


def suppress_fat(image: Tensor, patch: Patch, random: np.random.Generator) -> Tensor:
    """Darken fat and marrow, found by brightness and, in most patches, by the CT."""
    fat = torch.sigmoid((image - random.uniform(1.15, 1.6)) * 10)
    if len(patch.hounsfield) and random.random() < 0.7:
        hounsfield = patch.hounsfield[:1]
        is_fat = (hounsfield > FAT_HU[0]) & (hounsfield < FAT_HU[1]) | (patch.targets[1:2] > 0.5)
        fat = (1.6 * smooth_image(torch.maximum(fat, is_fat.float()), 1)).clamp(max=1)
    suppressed = image * random.uniform(0.1, 0.45)
    if random.random() < 0.5:
        suppressed = torch.minimum(image, random.uniform(0.2, 0.7) + 0.3 * suppressed)
    return image.lerp(suppressed, fat)


def remove_bone_flap(image: Tensor, patch: Patch, random: np.random.Generator) -> Tensor:
    """Replace the foreground within a random ball by soft tissue. Also changes the targets of `patch`."""
    bone = patch.targets[1:].sum(0, keepdim=True)
    indices = [torch.arange(length, device=image.device) for length in image.shape[1:]]
    centre = torch.unravel_index((bone * torch.rand_like(bone)).argmax(), image.shape[1:])
    z, y, x = ((index - middle) ** 2 for index, middle in zip(indices, centre, strict=True))
    ball = (z[:, None, None] + y[:, None] + x < random.uniform(10, 35) ** 2)[None]
    margin = int(random.integers(2))
    replaced = functional.max_pool3d((bone > 0.3).float(), 2 * margin + 1, 1, margin) * ball
    texture = random.uniform(0, 0.12) * draw_smooth_field(image, image.shape[1] // 4)
    tissue = (random.uniform(0.45, 1.1) + texture + random.uniform(0, 0.05) * torch.randn_like(image)).abs()
    patch.targets[:1] += bone * ball
    patch.targets[1:] *= ~ball
    if len(patch.hounsfield):
        hounsfield = patch.hounsfield[:1]
        hounsfield.masked_fill_(ball & (hounsfield > 100), SOFT_TISSUE_HU)
    return image.lerp(tissue, replaced.lerp(smooth_image(replaced, 1), random.random()))


def draw_scalp_layers(brain: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw the mask that a loose skull stripping adds to `brain`, and a depth from 0 to 1 within it."""
    proximity = 2 * smooth_image(smooth_image(brain, 4), 3)
    limit = random.uniform(0.05, 0.6) + 0.2 * draw_smooth_field(brain, 5)
    rim = torch.sigmoid(30 * (proximity - limit.clamp(min=0.1))) * (proximity > 0.02)
    return torch.maximum(rim - brain, torch.zeros_like(rim)), proximity


def draw_scalp_intensities(depth: Tensor, random: np.random.Generator) -> Tensor:
    """Draw dark and bright layers, such as bone, dura and fat, as a function of `depth`."""
    phase = random.uniform(5, 16) * depth + random.uniform(0, 2 * np.pi) + 0.7 * draw_smooth_field(depth, 8)
    layers = (0.5 + 0.5 * torch.sin(phase)) ** 2
    return (0.1 + random.uniform(0.5, 2.6) * layers) * torch.exp(0.25 * draw_smooth_field(depth, 24))
