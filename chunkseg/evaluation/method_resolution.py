"""From the recipes, sets and baselines that a user names to the methods that run."""

from collections.abc import Iterable
from pathlib import Path

from chunkseg.errors import UsageError
from chunkseg.evaluation.baselines import BASELINES
from chunkseg.evaluation.methods import Method, RecipeMethod
from chunkseg.evaluation.shared_features import SharedFeatureMethod, compute_sharing_key
from chunkseg.models.recipe import Recipe
from chunkseg.models.recipe_io import read_recipes


def resolve_methods(arguments: Iterable[str | Path | Recipe]) -> tuple[list[str], list[Method]]:
    """Return the name of each recipe and baseline in `arguments`, in order, and the methods that run them."""
    entry_by_name: dict[str, Recipe | str] = {}
    for argument in arguments:
        for entry in read_recipes(argument, BASELINES):
            name = entry if isinstance(entry, str) else entry.name
            if entry_by_name.setdefault(name, entry) != entry:
                raise UsageError(f"Two different recipes are named {name}. Give one another `name`.")
    if not entry_by_name:
        raise UsageError("There is nothing to compare. Give a --recipe.")

    recipes_by_sharing_key: dict[str, list[Recipe]] = {}
    baselines = []
    for entry in entry_by_name.values():
        if isinstance(entry, str):
            baselines.append(BASELINES[entry])
        else:
            recipes_by_sharing_key.setdefault(compute_sharing_key(entry), []).append(entry)
    recipe_methods: list[Method] = [
        SharedFeatureMethod(recipes) if len(recipes) > 1 else RecipeMethod(recipes[0])
        for recipes in recipes_by_sharing_key.values()
    ]
    return list(entry_by_name), [*recipe_methods, *baselines]
