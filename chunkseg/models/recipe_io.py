"""Reading and writing of recipes and recipe sets as TOML."""

import itertools
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, ValidationError, model_validator

from chunkseg.errors import UsageError
from chunkseg.models.config_section import ConfigSection, check_names
from chunkseg.models.pass_config import PASS_TAGS
from chunkseg.models.recipe import Recipe

BUILT_IN_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
MAX_FILE_BYTES = 2**20
MAX_NESTING_DEPTH = 32
MAX_CHAIN_LENGTH = 32
SET_KEYS = {"members", "feature_sets"}
UNMERGED_KEYS = ("classes", "regions", "search")


class _RecipeSet(ConfigSection):
    """Recipes to compare: other files by name, and the recipe that it `extends` with other features."""

    members: tuple[str, ...] = ()
    extends: str | None = None
    features: dict[str, dict[str, Any]] = Field(default_factory=dict)
    feature_sets: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_feature_sets(self) -> Self:
        for feature_names in self.feature_sets.values():
            check_names(feature_names, self.features, "feature")
        if self.feature_sets and not self.extends:
            raise ValueError("feature_sets need a recipe whose features they replace. Name one in `extends`.")
        return self


def read_recipe(recipe: str | Path | Recipe) -> Recipe:
    """Read and validate a recipe.

    Parameters
    ----------
    recipe
        The name of a built-in recipe, the path of a TOML file, or a `Recipe`.

    Returns
    -------
    Recipe
        The recipe, merged with those that it `extends`.

    Raises
    ------
    UsageError
        If the recipe does not exist or is invalid. The message names the key.
    """
    if not isinstance(recipe, Recipe):
        recipe = _validate_tables(Recipe, _read_merged_tables(recipe, Path(), ()), recipe)
    return _check_trainable(recipe)


def read_model_recipe(path: Path) -> Recipe:
    """Read the recipe of a trained model, to which the checks before training do not apply."""
    return _validate_tables(Recipe, _read_merged_tables(path, Path(), ()), path)


def read_recipes(recipe: str | Path | Recipe, baseline_names: Collection[str] = ()) -> list[Recipe | str]:
    """Read a recipe, or all recipes of a set. Any of `baseline_names` is returned as a string."""
    members = [recipe] if isinstance(recipe, Recipe) else _iterate_members(recipe, Path(), (), baseline_names)
    return [member if isinstance(member, str) else _check_trainable(member) for member in members]


def format_recipe(recipe: Recipe) -> str:
    """Return `recipe` as TOML, with every default."""
    return tomli_w.dumps(recipe.model_dump(mode="json", exclude_none=True))


def _check_trainable(recipe: Recipe) -> Recipe:
    """Reject settings that would fail late in training, or have no effect."""
    for modality in recipe.optional if recipe.feature_passes else ():
        recipe.without_modality(modality)
    first_class = next(iter(recipe.target.classes))
    for pass_number, pass_config in enumerate(recipe.passes, 1):
        if pass_config.weeding and first_class in pass_config.weeding.least_ml:
            raise UsageError(
                f"The recipe {recipe.name}, at passes.{pass_number}.weeding.least_ml: {first_class!r} is the "
                "first class, into which the others are merged. Use weeding.sure_ml or cleanup.smallest_ml."
            )
    return recipe


def _iterate_members(
    name: str | Path, directory: Path, chain: tuple[Path, ...], baseline_names: Collection[str]
) -> Iterator[Recipe | str]:
    if isinstance(name, str) and name in baseline_names:
        yield name
        return
    path, tables = _read_tables(name, directory, chain, baseline_names)
    if not SET_KEYS & tables.keys():
        yield _validate_tables(Recipe, _read_merged_tables(name, directory, ()), name)
        return
    recipe_set = _validate_tables(_RecipeSet, tables, name)
    for member_name, feature_names in recipe_set.feature_sets.items():
        base = _read_merged_tables(str(recipe_set.extends), path.parent, ())
        features = [recipe_set.features[feature_name] for feature_name in feature_names]
        overrides = {"name": member_name, "passes": [{"features": features}]}
        yield _validate_tables(Recipe, _merge_tables(base, overrides), f"{member_name} in {name}")
    for member in recipe_set.members:
        yield from _iterate_members(member, path.parent, (*chain, path), baseline_names)


def _validate_tables[S: ConfigSection](section_type: type[S], tables: dict[str, Any], name: object) -> S:
    try:
        return section_type.model_validate(tables)
    except ValidationError as error:
        first_error = error.errors()[0]
        keys = [part for part in first_error["loc"] if part not in PASS_TAGS]
        key_path = ".".join(str(part + 1 if isinstance(part, int) else part) for part in keys)
        location = f", at {key_path}" if key_path else ""
        cause = first_error["msg"].removeprefix("Value error, ")
        raise UsageError(f"The recipe {name}{location}: {cause}") from None


def _read_merged_tables(name: str | Path, directory: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    path, tables = _read_tables(name, directory, chain)
    if SET_KEYS & tables.keys():
        raise UsageError(f"{name} is a set of recipes, which only `crossval` takes. Give one recipe.")
    tables = {"name": path.stem} | tables
    base_name = tables.pop("extends", None)
    if base_name is None:
        return tables
    return _merge_tables(_read_merged_tables(str(base_name), path.parent, (*chain, path)), tables)


def _read_tables(
    name: str | Path, directory: Path, chain: tuple[Path, ...], baseline_names: Collection[str] = ()
) -> tuple[Path, dict[str, Any]]:
    """Read one file. `chain` holds the files that led to it through `extends` or `members`."""
    path = _resolve_path(name, directory, baseline_names)
    if path in chain:
        raise UsageError(f"The recipe {name} extends itself, or is its own member. Remove the cycle.")
    if len(chain) >= MAX_CHAIN_LENGTH:
        raise UsageError(
            f"The recipe {chain[0]} starts a chain of more than {MAX_CHAIN_LENGTH} files through `extends` "
            "or `members`. Merge some of them."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{name} is larger than 1 MB, the limit for a recipe. Give a TOML file.")
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
        is_too_deep = _measure_nesting_depth(tables) > MAX_NESTING_DEPTH
    except RecursionError:
        is_too_deep = True
    except ValueError as error:
        raise UsageError(
            f"The recipe {name} is not TOML in UTF-8: {error}. Correct it and save it again."
        ) from None
    if is_too_deep:
        raise UsageError(
            f"The recipe {name} has tables or arrays nested more than {MAX_NESTING_DEPTH} deep. Flatten them."
        )
    return path, tables


def _resolve_path(name: str | Path, directory: Path, baseline_names: Collection[str]) -> Path:
    built_in_paths = {path.stem: path for path in BUILT_IN_RECIPE_DIRECTORY.rglob("*.toml")}
    local_path = directory / name
    if str(name) in built_in_paths and local_path.is_file():
        raise UsageError(f"{name} names both a built-in recipe and a file. Rename the file to {name}.toml.")
    path = built_in_paths.get(str(name), local_path).resolve()
    if not path.is_file():
        choices = ", ".join(sorted([*built_in_paths, *baseline_names]))
        raise UsageError(f"There is no recipe {name}. Give a TOML file, or one of {choices}.")
    return path


def _measure_nesting_depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max((_measure_nesting_depth(child) for child in children), default=0)


def _merge_tables(base: Any, overrides: Any, key: str = "") -> Any:
    """Merge tables by key and passes by position. Other values, and a table of another `kind`, replace."""
    if key == "passes" and isinstance(base, list) and isinstance(overrides, list):
        empty_table: dict[str, Any] = {}
        pairs = itertools.zip_longest(base, overrides, fillvalue=empty_table)
        return [_merge_tables(base_pass, pass_overrides) for base_pass, pass_overrides in pairs]
    if not (isinstance(base, dict) and isinstance(overrides, dict)) or key in UNMERGED_KEYS:
        return overrides
    if overrides.get("kind", base.get("kind")) != base.get("kind"):
        return overrides
    return base | {name: _merge_tables(base.get(name), value, name) for name, value in overrides.items()}
