"""Training of a network on prepared volumes, with progress, validation and checkpoints."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from chunkseg.cohorts import Subject
from chunkseg.console import log_message
from chunkseg.errors import CorruptCacheError, UsageError
from chunkseg.execution.context import ExecutionContext
from chunkseg.execution.progress import format_duration
from chunkseg.execution.resources import choose_worker_count
from chunkseg.models.model import Network
from chunkseg.models.recipe import Recipe
from chunkseg.storage.cache_versions import create_cache_key
from chunkseg.storage.serialisation import compute_hash
from chunkseg.training.network.layout import TrainingVolume
from chunkseg.training.network_volumes import NetworkVolume, create_channel_layout, list_region_classes

if TYPE_CHECKING:
    from chunkseg.training.network.loop import TrainingLoop

CHECKPOINT_INTERVAL_S = 60.0
VALIDATION_COUNT = 10
GPU_CACHE_FRACTION = 0.5  # of the free memory


def check_training_packages(use_gpu: bool) -> None:
    """Raise `UsageError` unless PyTorch is installed and, with `use_gpu`, finds a GPU."""
    if find_spec("torch") is None:
        raise UsageError(
            'Training a network needs PyTorch. In a clone of chunkseg, run: pip install ".[train]"'
        )
    if use_gpu:
        import torch

        if not torch.cuda.is_available():
            raise UsageError(
                "--gpu trains on this host's NVIDIA GPU, and PyTorch finds none. Leave out --gpu."
            )


def select_validation_subjects(subjects: Sequence[Subject], fraction: float) -> set[Subject]:
    """Return all subjects of `fraction` of the patients, rounded, whatever the order of `subjects`."""
    patients = sorted({subject.patient for subject in subjects}, key=compute_hash)
    validation_patients = set(patients[: min(round(fraction * len(patients)), len(patients) - 1)])
    return {subject for subject in subjects if subject.patient in validation_patients}


def fit_network(
    context: ExecutionContext,
    volumes: Mapping[Subject, NetworkVolume],
    recipe: Recipe,
    initial_network: Network | None = None,
) -> Network:
    """Train the network of `recipe` in this process. A repeated call continues from the last checkpoint.

    Parameters
    ----------
    context
        The workspace that holds the checkpoints, and whether to use the GPU.
    volumes
        The prepared subjects. Some are held out for the validation Dice.
    recipe
        A recipe whose last pass has a network.
    initial_network
        A network of the same recipe to fine-tune, by the schedule `fine_tuning`.
    """
    assert recipe.network_pass
    config = recipe.network_pass.network
    schedule = config.fine_tuning if initial_network else config.training
    layout, region_names = create_channel_layout(recipe, config), list(list_region_classes(recipe))
    validation_subjects = select_validation_subjects(list(volumes), schedule.validation_fraction)
    training_subjects = [subject for subject in volumes if subject not in validation_subjects]
    if not any(len(volumes[subject].foreground_indices) for subject in training_subjects):
        raise UsageError(
            "No training subject has any foreground. Check the ground truth and the recipe's classes."
        )
    # A site's share of the patches grows with the square root of its size.
    site_sizes = Counter(subject.site for subject in training_subjects)
    training = [
        _create_volume(volumes[subject], site_sizes[subject.site] ** -0.5) for subject in training_subjects
    ]
    validation = [
        _create_volume(volumes[subject], 1) for subject in volumes if subject in validation_subjects
    ]
    cache_inputs = [
        [[volume.array.volume.key, volume.weight] for volume in training],
        [asdict(section) for section in (config.architecture, schedule, config.augmentation, layout)],
        [recipe.seed, initial_network and initial_network.key],
    ]

    def fit(_: str) -> Network:
        from chunkseg.training.network.loop import TrainingLoop
        from chunkseg.training.network.onnx_graph import build_onnx_model, read_parameters

        device = "cuda" if context.use_gpu else "cpu"
        parameters = read_parameters(initial_network.onnx) if initial_network else None
        loop = TrainingLoop(
            config.architecture, schedule, config.augmentation, layout, recipe.seed, device, parameters
        )
        checkpoint_key = create_cache_key("network", [*cache_inputs, "checkpoint"])
        with _use_torch_threads(min(context.executor.get_thread_count(), choose_worker_count())):
            _run_loop(
                context,
                loop,
                _upload_volumes(training) if context.use_gpu else training,
                validation,
                region_names,
                checkpoint_key,
            )
        return Network(build_onnx_model(loop.get_parameters(), config.architecture, layout))

    try:
        return context.load_or_compute("network", cache_inputs, fit)
    except CorruptCacheError as error:
        context.workspace.invalidate_entry(error.key)
        raise UsageError(
            "A prepared subject in the workspace is damaged. The same command prepares it again."
        ) from error


def _run_loop(
    context: ExecutionContext,
    loop: TrainingLoop,
    training: Sequence[TrainingVolume],
    validation: Sequence[TrainingVolume],
    region_names: Sequence[str],
    checkpoint_key: str,
) -> None:
    if checkpoint := context.workspace.load_record(checkpoint_key):
        loop.restore_checkpoint(checkpoint)
        log_message(f"Continuing from the checkpoint at step {loop.step_count}.")
    log_message(f"Training on {len(training)} subjects, and validating on {len(validation)}.")
    losses, checkpoint_time = [], time.monotonic()
    while loop.progress < 1:
        completed_rounds = int(loop.progress * VALIDATION_COUNT)
        losses.append(loop.run_step(training))
        ends_round = int(loop.progress * VALIDATION_COUNT) > completed_rounds
        if not ends_round and time.monotonic() - checkpoint_time < CHECKPOINT_INTERVAL_S:
            continue
        mean_loss = float(sum(losses)) / len(losses)
        if not np.isfinite(mean_loss):
            raise UsageError(
                f"The loss is {mean_loss} at step {loop.step_count}. Lower the recipe's learning_rate."
            )
        context.workspace.save_record(checkpoint_key, loop.create_checkpoint())
        remaining = format_duration(loop.elapsed_s * (1 - loop.progress) / loop.progress)
        message = f"Step {loop.step_count} ({loop.progress:.0%}, {remaining} left): loss {mean_loss:.3f}"
        if ends_round and validation:
            scores = zip(region_names, loop.compute_dice(validation), strict=True)
            message += ", validation Dice " + ", ".join(f"{name} {dice:.3f}" for name, dice in scores)
        log_message(message)
        losses, checkpoint_time = [], time.monotonic()


def _create_volume(stored: NetworkVolume, weight: float) -> TrainingVolume:
    return TrainingVolume(stored, stored.foreground_indices, weight)


def _upload_volumes(volumes: Sequence[TrainingVolume]) -> list[TrainingVolume]:
    """Move as many volumes as fit to the GPU. The others are still read from Zarr."""
    import torch

    free_bytes, uploaded = GPU_CACHE_FRACTION * torch.cuda.mem_get_info()[0], []
    for volume in volumes:
        free_bytes -= 2 * np.prod(volume.array.shape)
        array = torch.from_numpy(volume.array.volume.load().array).cuda() if free_bytes > 0 else volume.array
        uploaded.append(replace(volume, array=array))
    return uploaded


@contextmanager
def _use_torch_threads(thread_count: int) -> Iterator[None]:
    """Use `thread_count` threads, which the executor's limit on BLAS threads would prevent."""
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
