import pytest

from chunkseg import UsageError, read_recipe
from chunkseg.evaluation.method_resolution import resolve_methods
from chunkseg.models.recipe_io import BUILT_IN_RECIPE_DIRECTORY


def count_feature_columns(name):
    _, [method] = resolve_methods([name])
    return {
        member.name: sum(len(feature.columns(3)) for feature in member.passes[0].features)
        for member in method.member_recipes
    }


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN_RECIPE_DIRECTORY.rglob("*.toml")))
def test_every_built_in_name_resolves(name):
    names, methods = resolve_methods([name])
    assert sorted(names) == sorted(name for method in methods for name in method.names)


def test_table_1_has_32_members_of_one_method_and_ends_with_tumour_svm():
    column_counts = count_feature_columns("tumour-table-1")
    assert len(column_counts) == 32
    for name in [name.removeprefix("pixel-") for name in column_counts][:16]:
        expected = 3 + sum({"I": 0, "B": 1, "P": 3, "A": 2, "S": 3}[letter] for letter in name)
        assert (column_counts[f"pixel-{name}"], column_counts[f"multi-scale-{name}"]) == (
            expected,
            3 * expected,
        )
    assert resolve_methods(["tumour-table-1"])[1][0].member_recipes[-1].replace(
        name="tumour-svm"
    ) == read_recipe("tumour-svm")


def test_table_2_has_published_feature_sets():
    assert count_feature_columns("tumour-table-2") == {
        "IO": 3,
        "vNN": 255,
        "IPr": 6,
        "DNN": 7,
        "MR8": 24,
        "multi-scale-PAS": 33,
    }


def test_recipes_share_features_only_if_preprocessing_and_sampling_match():
    names, methods = resolve_methods(["skull-table-2", "skull-svm-select", "skull-svm-warped", "skull-svm"])
    assert len(names) == 6
    assert [method.names for method in methods if len(method.names) > 1] == [
        ["skull-svm", "skull-svm-select"]
    ]


def test_multi_pass_recipes_run_alone():
    base = read_recipe("skull-svm")
    _, methods = resolve_methods([base.replace(name=name, passes=base.passes * 2) for name in "ab"])
    assert [method.names for method in methods] == [["a"], ["b"]]


def test_duplicate_recipe_name_is_rejected():
    with pytest.raises(UsageError, match="Two different recipes are named skull-svm"):
        resolve_methods(["skull-svm", read_recipe("skull-svm").replace(seed=1)])


def test_read_recipe_rejects_set():
    with pytest.raises(UsageError, match="only `crossval`"):
        read_recipe("tumour-table-1")


def test_set_members_are_relative_to_set_file(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "skull-svm"\nseed = 1')
    (tmp_path / "set.toml").write_text('members = ["mine.toml", "skull-morphology"]')
    assert resolve_methods([tmp_path / "set.toml"])[0] == ["mine", "skull-morphology"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('members = ["set.toml"]', "its own member"),
        ('members = ["skull-morfology"]', "one of .*skull-morphology"),
        ("members = []", "nothing to compare"),
        ('members = "skull-svm"', "at members"),
        ('members = ["skull-svm"]\nseed = 1', "no key 'seed'"),
        ('extends = "skull-svm"\nfeature_sets = { a = ["x"] }', "no feature 'x'"),
        ('features = { x = { kind = "spherical" } }\nfeature_sets = { a = ["x"] }', "`extends`"),
        (
            'extends = "skull-svm"\nfeatures = { x = { kind = "y" } }\nfeature_sets = { a = ["x"] }',
            "a in .*'y'",
        ),
    ],
)
def test_invalid_set_is_rejected_with_cause(tmp_path, text, message):
    (tmp_path / "set.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolve_methods([tmp_path / "set.toml"])
