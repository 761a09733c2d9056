"""Simulated acquisition artefacts. Images have the shape (n, z, y, x), with the brain's median at 1."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def draw_smooth_field(like: Tensor, node_count: int) -> Tensor:
    """Draw a (1, z, y, x) field that interpolates `node_count`³ standard normal values."""
    nodes = torch.randn(1, 1, *(node_count,) * 3, device=like.device)
    return functional.interpolate(nodes, like.shape[1:], mode="trilinear", align_corners=True)[0]


def smooth_image(image: Tensor, radius: int, axes: tuple[int, ...] = (0, 1, 2)) -> Tensor:
    """Apply a box filter of `radius` voxels along the spatial `axes`."""
    for axis in axes:
        padding = [radius * (axis == other) for other in range(3)]
        kernel = [min(2 * side + 1, length) for side, length in zip(padding, image.shape[1:], strict=True)]
        image = functional.avg_pool3d(image, kernel, 1, padding, count_include_pad=False)
    return image


def project_coordinates(like: Tensor, direction: np.ndarray) -> Tensor:
    """Return each voxel's distance from the centre of the patch along `direction`, in patch edges."""
    z, y, x = (
        torch.linspace(-0.5 * component, 0.5 * component, length, device=like.device)
        for component, length in zip(direction.tolist(), like.shape[1:], strict=True)
    )
    return z[:, None, None] + y[:, None] + x


def vary_contrast(image: Tensor, random: np.random.Generator) -> Tensor:
    """Apply a random increasing curve that keeps 0 and 1."""
    image = image.sign() * image.abs() ** random.lognormal(0, 0.22)
    for frequency in (np.pi, 2 * np.pi):
        image = image + random.uniform(-0.35, 0.35) / frequency * torch.sin(frequency * image)
    return image


def add_shading(image: Tensor, random: np.random.Generator) -> Tensor:
    """Multiply by a smooth bias field."""
    return image * torch.exp(
        random.uniform(0.02, 0.22) * draw_smooth_field(image, int(random.integers(2, 5)))
    )


def add_ghosting(image: Tensor, random: np.random.Generator) -> Tensor:
    """Mix in a copy that is displaced along a phase-encoding axis."""
    axis = int(random.integers(1, 4))
    shift = int(random.uniform(0.1, 0.9) * image.shape[axis])
    return image.lerp(image.roll(shift, axis), random.uniform(0.05, 0.3))


def blur_image(image: Tensor, random: np.random.Generator) -> Tensor:
    """Blur isotropically, as interpolation or a lower resolution does."""
    return image.lerp(smooth_image(image, 1), random.uniform(0.3, 1))


def thicken_slices(image: Tensor, random: np.random.Generator) -> Tensor:
    """Average into slices of 2 to 6.5 voxels along one axis, and interpolate back."""
    shape, axis = list(image.shape[1:]), random.choice(3, p=[0.6, 0.2, 0.2])
    shape[axis] = max(round(shape[axis] / random.uniform(2, 6.5)), 1)
    slices = functional.interpolate(image[None], shape, mode="area")
    return functional.interpolate(slices, image.shape[1:], mode="trilinear")[0]


def add_noise(image: Tensor, random: np.random.Generator) -> Tensor:
    """Add Rician noise. Negative values, which only an approximate inverse normalisation gives, stay so."""
    real, imaginary = random.uniform(0.005, 0.07) * torch.randn(2, *image.shape, device=image.device)
    return torch.where(image < 0, image + real, torch.hypot(image + real, imaginary))


def clip_intensities(image: Tensor, random: np.random.Generator) -> Tensor:
    """Saturate the brightest voxels."""
    return image.clamp(max=random.uniform(1.2, 2))


def add_background_noise(image: Tensor, random: np.random.Generator) -> Tensor:
    """Replace voxels without signal by bright noise, as the ratio image of MP2RAGE does."""
    threshold, peak = random.uniform(0.05, 0.25), random.uniform(0.8, 2.2)
    spread = random.uniform(0.4, 1)
    return torch.where(image < threshold, peak * (0.5 + spread * (torch.rand_like(image) - 0.5)), image)
