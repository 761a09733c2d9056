"""The order and the probabilities of the transforms that turn a volume into a training example."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chunkseg.models.network_config import AugmentationConfig
from chunkseg.training.network import anatomy_variations, artefacts
from chunkseg.training.network.layout import ChannelLayout, TrainingVolume
from chunkseg.training.network.patches import Patch, crop_patch, flip_patch, warp_patch

TYPICAL_SPREAD = 0.15  # one unit of the "spread" normalisation, as a fraction of the brain's median
DROPOUT_PER_SEQUENCE = 0.42
POSITION_DEVIATION_MM, POSITION_LOG_DEVIATION = 3.0, 0.04


@dataclass(frozen=True)
class Augmenter:
    """Draws augmented patches. All randomness comes from `random` and from PyTorch's generator."""

    config: AugmentationConfig
    layout: ChannelLayout
    device: torch.device
    random: np.random.Generator

    def draw_patch(self, volume: TrainingVolume, centre: np.ndarray, edge: int) -> Patch:
        """Return an augmented cube of `edge` voxels around the index `centre` of `volume`."""
        config, layout, random = self.config, self.layout, self.random
        if self._is_drawn(config.warp):
            patch = warp_patch(volume, layout, centre, edge, self.device, random)
        else:
            patch = crop_patch(volume, layout, centre, edge, self.device)
        if self._is_drawn(config.flip):
            patch = flip_patch(patch, layout)
        for index in layout.position_indices.values():  # the error of the registration to the atlas
            patch.inputs[index] *= random.lognormal(0, POSITION_LOG_DEVIATION)
            patch.inputs[index] += random.normal(0, POSITION_DEVIATION_MM)
        self._augment_sequences(patch)
        return patch

    def _is_drawn(self, probability: float) -> bool:
        return self.random.random() < probability

    def _augment_sequences(self, patch: Patch) -> None:
        layout, inputs = self.layout, patch.inputs
        modalities, scalp = self._draw_modalities(), None
        if layout.validity_indices and self._is_drawn(self.config.residual_scalp):
            brain = torch.stack([inputs[index] for index in layout.validity_indices.values()]).amax(0)[None]
            scalp = anatomy_variations.draw_scalp_layers(brain, self.random)
        cropped = self.random.choice(modalities) if self._is_drawn(self.config.partial_coverage) else None
        for modality, image_indices in layout.image_indices.items():
            validity_index = layout.validity_indices.get(modality)
            images = torch.stack([inputs[index] for index in image_indices])
            validity = (images[:1] != 0).float() if validity_index is None else inputs[validity_index][None]
            if modality in modalities:
                images, validity = self._augment_sequence(images, validity, patch, scalp)
                coverage = self._draw_coverage(patch, len(modalities) == 1) if modality == cropped else 1.0
            else:
                coverage = 0.0
            for index, image in zip(image_indices, images, strict=True):
                inputs[index] = image * coverage
            if validity_index is not None:
                inputs[validity_index] = validity[0] * coverage
        if len(layout.validity_indices) == len(layout.image_indices):  # no sequence shows these voxels
            patch.targets[1:] *= sum(inputs[index] for index in layout.validity_indices.values()) > 0

    def _draw_modalities(self) -> list[str]:
        """Draw the modalities that stay: all the required ones, and at least one."""
        modalities = list(self.layout.image_indices)
        if not self._is_drawn(self.config.sequence_dropout):
            return modalities
        remaining = [
            name
            for name in modalities
            if name not in self.layout.optional or not self._is_drawn(DROPOUT_PER_SEQUENCE)
        ]
        return remaining or modalities

    def _draw_coverage(self, patch: Patch, is_only_sequence: bool) -> Tensor:
        """Draw a half-space that a sequence covers. If no other covers the rest, its targets are unknown."""
        direction = np.eye(3)[self.random.choice(3, p=[0.6, 0.2, 0.2])] * self.random.choice([-1, 1])
        direction += self.random.normal(0, 0.2, 3) * self._is_drawn(0.5)
        coverage = artefacts.project_coordinates(patch.inputs, direction) < self.random.uniform(-0.1, 0.4)
        if is_only_sequence:
            patch.targets *= coverage
            patch.hounsfield[1:] *= coverage
        return coverage

    def _augment_sequence(
        self, images: Tensor, validity: Tensor, patch: Patch, scalp: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        config, random = self.config, self.random
        intensities = self._denormalise(images, validity)
        if self._is_drawn(config.lesion_contrast):
            intensities = anatomy_variations.vary_lesion_contrast(intensities, patch.targets, random)
        if self._is_drawn(config.fat_suppression):
            intensities = anatomy_variations.suppress_fat(intensities, patch, random)
        if self._is_drawn(config.craniotomy):
            intensities = anatomy_variations.remove_bone_flap(intensities, patch, random)
        reference, brain = intensities, validity
        if scalp is not None:
            rim = scalp[0] * validity.amax()  # a sequence that the subject lacks stays empty
            intensities = intensities + rim * anatomy_variations.draw_scalp_intensities(scalp[1], random)
            validity = validity + rim
        for probability, transform in (
            (config.contrast, artefacts.vary_contrast),
            (config.shading, artefacts.add_shading),
            (config.ghosting, artefacts.add_ghosting),
            (config.blur, artefacts.blur_image),
            (config.thick_slices, artefacts.thicken_slices),
            (config.noise, artefacts.add_noise),
            (config.clipping, artefacts.clip_intensities),
            (config.noisy_background, artefacts.add_background_noise),
        ):
            if self._is_drawn(probability):
                intensities = transform(intensities, random)
        if len(self.layout.image_indices) > 1 and self._is_drawn(config.misalignment):
            shifts = np.rint(random.normal(0, 0.8, 3)).astype(int).tolist()
            intensities, validity = intensities.roll(shifts, (1, 2, 3)), validity.roll(shifts, (1, 2, 3))
        if self.layout.normalisation == "spread":
            return self._normalise_spread(intensities, reference, brain) * validity, validity
        intensities = intensities * random.lognormal(0, 0.08)
        return intensities.clamp(
            min=0
        ).sqrt() if self.layout.normalisation == "root" else intensities, validity

    def _denormalise(self, images: Tensor, validity: Tensor) -> Tensor:
        """Invert the recipe's normalisation, approximately, because artefacts act on the measured signal."""
        if self.layout.normalisation == "root":
            return images**2
        if self.layout.normalisation == "spread":
            return (1 + TYPICAL_SPREAD * images.sign() * images.abs().expm1()) * validity
        return images

    def _normalise_spread(self, intensities: Tensor, reference: Tensor, brain: Tensor) -> Tensor:
        """Restore the mean and deviation that `reference` has in `brain`, as preprocessing would."""
        weights = (brain > 0.99) / (brain > 0.99).sum().clamp(min=1)

        def compute_moments(image: Tensor) -> tuple[Tensor, Tensor]:
            mean = (image[:1] * weights).sum()
            return mean, (((image[:1] - mean) ** 2 * weights).sum() + 1e-4).sqrt()

        (mean, deviation), (expected_mean, expected_deviation) = map(
            compute_moments, (intensities, reference)
        )
        restored = (intensities - mean) * (expected_deviation / deviation) + expected_mean
        scores = (restored - 1) * (self.random.lognormal(0, 0.15) / TYPICAL_SPREAD) + self.random.normal(
            0, 0.15
        )
        return scores.sign() * scores.abs().log1p()
