"""The optimisation loop of one network, which can be stored and continued at any step."""

import io
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chunkseg.models.network_config import AugmentationConfig, OptimisationConfig, UNetConfig
from chunkseg.training.network.augmentation import Augmenter
from chunkseg.training.network.layout import ChannelLayout, TrainingVolume
from chunkseg.training.network.losses import compute_loss, count_overlaps
from chunkseg.training.network.optimiser import Muon
from chunkseg.training.network.patches import Patch, crop_patch, draw_centre
from chunkseg.training.network.unet import UNet

WARM_UP_FRACTION, DECAY_FRACTION = 0.02, 0.75
KERNEL_WEIGHT_DECAY = 0.02
ADAM_RATE_RATIO = 0.15  # of the kernels' rate
VALIDATION_PATCH_COUNT = 16


class TrainingLoop:
    """A network, its optimisers and its position in the schedule.

    Parameters
    ----------
    architecture, optimisation, augmentation
        The sections of the recipe's pass.
    layout : ChannelLayout
        The channels of the training volumes.
    seed : int
        The seed of the initial parameters and of every batch.
    device : str
        "cpu" or "cuda".
    initial_parameters : mapping of str to ndarray, optional
        The parameters to start from, as `get_parameters` returns them.
    """

    def __init__(
        self,
        architecture: UNetConfig,
        optimisation: OptimisationConfig,
        augmentation: AugmentationConfig,
        layout: ChannelLayout,
        seed: int,
        device: str,
        initial_parameters: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.optimisation, self.augmentation, self.layout = optimisation, augmentation, layout
        self.seed, self.device, self.initial_parameters = seed, torch.device(device), initial_parameters
        self.step_count, self.elapsed_s = 0, 0.0
        torch.manual_seed(seed)
        self.network = UNet(architecture, layout)
        if initial_parameters is not None:
            state = {name: torch.tensor(array) for name, array in initial_parameters.items()}
            self.network.load_state_dict(self.network.state_dict() | state)
        self.network.to(self.device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        kernels = {
            self.network.get_parameter(f"convolutions.{layer.name}.weight"): None
            for layer in self.network.layers
            if not layer.transposed
        }
        others = [parameter for parameter in self.network.parameters() if parameter not in kernels]
        self.optimisers = {
            1.0: Muon(kernels, optimisation.learning_rate, KERNEL_WEIGHT_DECAY),
            ADAM_RATE_RATIO: torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.02, fused=True),
        }

    @property
    def progress(self) -> float:
        """The completed fraction of the steps or of the time budget, whichever is larger."""
        minutes = self.optimisation.minutes
        time_fraction = self.elapsed_s / (60 * minutes) if minutes else 0.0
        return min(max(self.step_count / self.optimisation.steps, time_fraction), 1.0)

    def run_step(self, volumes: Sequence[TrainingVolume]) -> Tensor:
        """Draw a batch from `volumes`, update the parameters, and return the loss."""
        start_time, config = time.monotonic(), self.optimisation
        warm_up = (self.progress + 1 / config.steps) / WARM_UP_FRACTION
        learning_rate = config.learning_rate * min(warm_up, 1, (1 - self.progress) / DECAY_FRACTION)
        batch = self._draw_batch(volumes)
        self.network.train(self.progress < 1 - config.frozen_fraction)
        loss = compute_loss(self._run_network(batch), batch, self.layout)
        self.network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 2.0)
        for rate_ratio, optimiser in self.optimisers.items():
            for group in optimiser.param_groups:
                group["lr"] = learning_rate * rate_ratio
            optimiser.step()
        self.step_count += 1
        self.elapsed_s += time.monotonic() - start_time
        return loss.detach()

    @torch.no_grad()
    def compute_dice(self, volumes: Sequence[TrainingVolume]) -> list[float]:
        """Return each region's Dice, pooled over a fixed set of patches of `volumes`."""
        random, edge = np.random.default_rng(self.seed), self.optimisation.patch_voxels
        totals = torch.zeros(2, len(self.layout.regions), device=self.device)
        self.network.eval()
        for index in range(max(VALIDATION_PATCH_COUNT, len(volumes))):
            volume = volumes[index % len(volumes)]
            patch = crop_patch(volume, self.layout, draw_centre(volume, edge, 1, random), edge, self.device)
            batch = Patch.from_patches([patch])
            labels = self._run_network(batch)[:, : self.layout.class_count + 1].argmax(1)
            predicted = functional.one_hot(labels, self.layout.class_count + 1).movedim(-1, 1).float()
            totals += torch.cat(count_overlaps(predicted, batch.targets, self.layout))
        return ((2 * totals[0] + 1e-6) / (totals[1] + 1e-6)).tolist()

    def get_parameters(self) -> dict[str, np.ndarray]:
        """Return the parameters and statistics, averaged with the initial ones by `retention`."""
        parameters = {
            name: tensor.cpu().contiguous().numpy().copy()
            for name, tensor in self.network.state_dict().items()
            if tensor.is_floating_point()
        }
        for name, initial in (self.initial_parameters or {}).items():
            parameters[name] += self.optimisation.retention * (initial - parameters[name])
        return parameters

    def create_checkpoint(self) -> bytes:
        """Serialise all that `restore_checkpoint` needs."""
        state = {
            "network": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers.values()],
            "step_count": self.step_count,
            "elapsed_s": self.elapsed_s,
        }
        torch.save(state, buffer := io.BytesIO())
        return buffer.getvalue()

    def restore_checkpoint(self, checkpoint: bytes) -> None:
        """Continue from the step at which `checkpoint` was created. Only tensors are unpickled."""
        state = torch.load(io.BytesIO(checkpoint), map_location=self.device, weights_only=True)
        self.network.load_state_dict(state["network"])
        for optimiser, optimiser_state in zip(self.optimisers.values(), state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser_state)
        self.step_count, self.elapsed_s = state["step_count"], state["elapsed_s"]

    def _draw_batch(self, volumes: Sequence[TrainingVolume]) -> Patch:
        """Each step has a seed of its own, so a continued run draws the same batches."""
        config, random = self.optimisation, np.random.default_rng([self.seed, self.step_count])
        torch.manual_seed(int(random.integers(2**62)))
        augmenter = Augmenter(self.augmentation, self.layout, self.device, random)
        weights = np.array([volume.weight for volume in volumes])
        patches = []
        for index in random.choice(len(volumes), config.batch_size, p=weights / weights.sum()):
            centre = draw_centre(volumes[index], config.patch_voxels, config.foreground_fraction, random)
            patches.append(augmenter.draw_patch(volumes[index], centre, config.patch_voxels))
        return Patch.from_patches(patches)

    def _run_network(self, batch: Patch) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda"):
            return self.network(batch.inputs)
