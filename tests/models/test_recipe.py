import pytest

from chunkseg import read_recipe
from chunkseg.features import Values
from chunkseg.models.recipe import TargetConfig


@pytest.mark.parametrize(
    ("keys", "expected_anatomy"),
    [
        ({}, "other"),
        ({"ct_above_hu": None, "tumour_labels": False, "prior": None}, "other"),
        ({"ct_above_hu": 0}, "skull"),
        ({"ct_above_hu": 300.0, "tumour_labels": False, "prior": "bone"}, "skull"),
        ({"ct_above_hu": None, "tumour_labels": True}, "tumour"),
        ({"anatomy": "skull"}, "skull"),
        ({"anatomy": "other", "ct_above_hu": 300}, "other"),
    ],
)
def test_target_infers_anatomy_only_if_absent(keys, expected_anatomy):
    target = TargetConfig.model_validate({"classes": {"structure": []}, **keys})
    assert target.anatomy == expected_anatomy
    assert TargetConfig.model_validate(target.model_dump(exclude_none=True)) == target


def test_without_modality_removes_mirrored_channels_and_differences():
    recipe = read_recipe("tumour")
    features = [Values(("t1", "mirror.t2", "t1 - mirror.t2", "flair - t2")), Values(("t2",))]
    reduced = recipe.replace(passes=[recipe.passes[0].replace(features=features)]).without_modality("t2")
    assert reduced.passes[0].features == (Values(("t1",)),)


def test_modality_cannot_have_name_of_channel():
    with pytest.raises(ValueError, match="'depth' has the name of a channel"):
        read_recipe("skull").replace(modalities=["t1", "depth"])
