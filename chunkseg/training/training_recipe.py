"""The recipe of one training run, from the options `recipe`, `init` and `minutes`."""

import dataclasses
from pathlib import Path
from typing import Any

from chunkseg.errors import UsageError
from chunkseg.models.model import Model
from chunkseg.models.recipe import Recipe
from chunkseg.models.recipe_io import read_recipe

# The recipe keys that fine-tuning may change, as `model_dump` excludes them.
TUNABLE_KEYS: dict[str, Any] = {
    "name": True,
    "seed": True,
    "cleanup": True,
    "passes": {"__all__": {"weeding": True, "network": {"training", "fine_tuning", "augmentation"}}},
}


def resolve_training_recipe(
    recipe: str | Path | Recipe | None, initial_model: Model | None, minutes: float | None
) -> Recipe:
    """Return `recipe`, or else that of `initial_model`, with the time budget `minutes`.

    Raises
    ------
    UsageError
        If neither is given, or `initial_model` cannot be fine-tuned with `recipe`.
    """
    if recipe is not None:
        recipe = read_recipe(recipe)
    elif initial_model:
        recipe = initial_model.recipe
    else:
        raise UsageError("Give --recipe to train a new model, or --init to fine-tune one.")
    if initial_model and not initial_model.recipe.network_pass:
        raise UsageError(
            f"--init needs a model with a network that chunkseg trained, and {initial_model.recipe.name} has "
            "none. Train a new model with --recipe."
        )
    if initial_model and recipe.model_dump(exclude=TUNABLE_KEYS) != initial_model.recipe.model_dump(
        exclude=TUNABLE_KEYS
    ):
        raise UsageError(
            f"The recipe {recipe.name} differs from that of --init in more than its schedules, augmentation "
            "and postprocessing. Leave out --recipe, or extend the model's recipe.toml."
        )
    if minutes is None:
        return recipe
    return replace_schedule(recipe, "fine_tuning" if initial_model else "training", minutes=minutes)


def replace_schedule(recipe: Recipe, section: str, **changes: Any) -> Recipe:
    """Return `recipe` with `changes` to the `section` "training" or "fine_tuning" of its network."""
    if (network_pass := recipe.network_pass) is None:
        raise UsageError(f"The recipe {recipe.name} has no network to train for a time. Leave out --minutes.")
    try:
        schedule = dataclasses.replace(getattr(network_pass.network, section), **changes)
    except ValueError as error:
        raise UsageError(str(error)) from None
    network = network_pass.network.replace(**{section: schedule})
    return recipe.replace(passes=[*recipe.feature_passes, network_pass.replace(network=network)])
