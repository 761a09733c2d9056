"""The recipe sections of a network pass. docs/recipes.md describes each key."""

from dataclasses import dataclass, fields
from typing import ClassVar


def _check_range(config: object, name: str, low: float, high: float) -> None:
    if not low <= (value := getattr(config, name)) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value:g}.")


@dataclass(frozen=True)
class UNetConfig:
    """The architecture of a residual 3D U-Net whose first level has twice the spacing of its input.

    Attributes
    ----------
    widths : tuple of int
        The channel count of each level. Each level halves the resolution.
    encoder_blocks, decoder_blocks : tuple of int
        The count of residual convolutions of each level. The last level has no decoder.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    widths: tuple[int, ...] = (24, 48, 80, 128)
    encoder_blocks: tuple[int, ...] = (1, 2, 2, 2)
    decoder_blocks: tuple[int, ...] = (2, 2, 2)

    def __post_init__(self) -> None:
        level_count = len(self.widths)
        if not 1 <= level_count <= 6 or not all(1 <= width <= 1024 for width in self.widths):
            raise ValueError(f"widths must be 1 to 6 channel counts from 1 to 1024, got {self.widths}.")
        for name, expected_count in (("encoder_blocks", level_count), ("decoder_blocks", level_count - 1)):
            counts = getattr(self, name)
            if len(counts) != expected_count or not all(0 <= count <= 16 for count in counts):
                raise ValueError(
                    f"{name} must be {expected_count} counts from 0 to 16 for {level_count} widths, "
                    f"got {counts}."
                )

    @property
    def stride(self) -> int:
        """The number of voxels of which each edge of the input must be a multiple."""
        return 2 ** len(self.widths)


@dataclass(frozen=True)
class OptimisationConfig:
    """The schedule of training or of fine-tuning.

    Attributes
    ----------
    steps : int
        The number of batches.
    minutes : float or None
        A time budget. The schedule is compressed so that it ends within the budget.
    batch_size, patch_voxels : int
        The number of patches in a batch, and the edge of each.
    foreground_fraction : float
        The fraction of patches that are centred near a foreground voxel.
    learning_rate : float
        The peak rate of the convolution kernels.
    frozen_fraction : float
        The final fraction of the schedule in which batch normalisation uses fixed statistics.
    retention : float
        The weight of the initial parameters in their average with the trained ones.
    validation_fraction : float
        The fraction of patients that are held out for the validation Dice.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    steps: int = 10_000
    minutes: float | None = None
    batch_size: int = 2
    patch_voxels: int = 64
    foreground_fraction: float = 0.5
    learning_rate: float = 0.02
    frozen_fraction: float = 0.2
    retention: float = 0.0
    validation_fraction: float = 0.1

    def __post_init__(self) -> None:
        _check_range(self, "steps", 1, 1e8)
        _check_range(self, "batch_size", 1, 256)
        _check_range(self, "patch_voxels", 8, 512)
        _check_range(self, "learning_rate", 1e-8, 1)
        _check_range(self, "validation_fraction", 0, 0.5)
        for name in ("foreground_fraction", "frozen_fraction", "retention"):
            _check_range(self, name, 0, 1)
        if self.minutes is not None:
            _check_range(self, "minutes", 1e-3, 1e6)


@dataclass(frozen=True)
class FineTuningConfig(OptimisationConfig):
    """The schedule of `train --init`, whose defaults keep the network close to its initial parameters."""

    steps: int = 200
    learning_rate: float = 0.002
    frozen_fraction: float = 1.0
    retention: float = 0.3
    validation_fraction: float = 0.0


@dataclass(frozen=True)
class AugmentationConfig:
    """The probability with which each transform is applied to a patch, or to each of its sequences."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    flip: float = 0.5
    warp: float = 0.5
    contrast: float = 0.6
    shading: float = 0.5
    noise: float = 0.4
    blur: float = 0.12
    thick_slices: float = 0.15
    ghosting: float = 0.06
    clipping: float = 0.05
    partial_coverage: float = 0.1
    misalignment: float = 0.1
    sequence_dropout: float = 0.5
    lesion_contrast: float = 0.0
    residual_scalp: float = 0.0
    fat_suppression: float = 0.0
    noisy_background: float = 0.0
    craniotomy: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_range(self, field.name, 0, 1)
