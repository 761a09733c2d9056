"""Expected hashes are those that format 1 computed."""

import dataclasses

import pytest

from chunkseg import Model, Recipe, read_recipe
from chunkseg.features import FEATURE_TYPES
from chunkseg.features.scale_space import Values
from chunkseg.models.recipe_hashing import dump_recipe_for_hash
from chunkseg.models.recipe_io import read_recipes
from chunkseg.storage.serialisation import compute_hash

EXPECTED_RECIPE_HASHES = {
    "skull": "6f0b1a8f2e6204eb0215bc5b791db2d8",
    "skull-svm-select": "59abaabd4506d82d73027c6bc05f68c5",
    "tumour": "06715debaf9a3c4f94a76b7714a1261f",
    "tumour-svm-mr8": "2bf6fcfdf91d212fea4072a0b31c4c0c",
}


def hash_recipe(recipe):
    return compute_hash(dump_recipe_for_hash(recipe))


@pytest.mark.parametrize("name", EXPECTED_RECIPE_HASHES)
def test_recipe_hash_matches_format_1(name):
    assert hash_recipe(read_recipe(name)) == EXPECTED_RECIPE_HASHES[name]


def test_recipe_hash_of_patch_features_matches_format_1():
    dumps = [dump_recipe_for_hash(recipe) for recipe in read_recipes("tumour-table-2")]
    assert compute_hash(dumps) == "0ba01589df73e7f5dece06ed2ba8e1e9"


def test_model_key_depends_on_anatomy_that_differs_from_default(skull_model):
    model = Model.load(skull_model)
    recipe = model.recipe.replace(target=model.recipe.target.replace(anatomy="other"))
    assert dataclasses.replace(model, recipe=recipe).key != model.key


def test_new_recipe_key_is_hashed_only_if_not_default():
    class LaterRecipe(Recipe):
        epoch_count: int = 10

    recipe = LaterRecipe(**dict(read_recipe("skull")))
    assert hash_recipe(recipe) == EXPECTED_RECIPE_HASHES["skull"]
    assert hash_recipe(recipe.replace(epoch_count=11)) != EXPECTED_RECIPE_HASHES["skull"]


def test_new_feature_key_is_hashed_only_if_not_default(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class LaterValues(Values):
        exponent: float = 1.0

    def hash_with_feature(feature):
        return hash_recipe(recipe.replace(passes=[recipe.passes[0].replace(features=[feature])]))

    recipe = read_recipe("skull-svm")
    expected_hash = hash_with_feature(Values(("t1",)))
    monkeypatch.setitem(FEATURE_TYPES, "values", LaterValues)
    assert hash_with_feature(LaterValues(("t1",))) == expected_hash
    assert hash_with_feature(LaterValues(("t1",), exponent=2.0)) != expected_hash
