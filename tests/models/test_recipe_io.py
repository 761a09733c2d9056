import pytest

from chunkseg import UsageError, read_recipe
from chunkseg.models.recipe_io import (
    BUILT_IN_RECIPE_DIRECTORY,
    MAX_CHAIN_LENGTH,
    format_recipe,
    read_model_recipe,
    read_recipes,
)

BUILT_IN_NAMES = sorted(path.stem for path in BUILT_IN_RECIPE_DIRECTORY.glob("*.toml"))
USER_RECIPE = (
    'extends = "skull-svm"\n\n[alignment]\nmodel = "rigid"  # Sjölund\n\n[[passes]]\nspacing_mm = 2\n'
)


def read_recipe_text(tmp_path, text):
    (path := tmp_path / "mine.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_recipe(path)


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_built_in_recipe_survives_formatting_and_reading(tmp_path, name):
    assert read_recipe_text(tmp_path, format_recipe(read_recipe(name))) == read_recipe(name)


def test_extends_overrides_only_given_keys(tmp_path):
    base = read_recipe("skull-svm")
    assert read_recipe_text(tmp_path, USER_RECIPE) == base.replace(
        name="mine",
        alignment=base.alignment.replace(model="rigid"),
        passes=[base.passes[0].replace(spacing_mm=2)],
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + USER_RECIPE.replace("\n", "\r\n"),
        USER_RECIPE.replace("\n", "  \n\t").strip(),
        USER_RECIPE.replace('"', "'").replace("= 2", "= 2.0"),
        USER_RECIPE.replace("= 2", '= "2"'),
        'extends = "skull-svm"\nalignment.model = "rigid"\npasses = [{ spacing_mm = 2 }]',
    ],
)
def test_recipe_is_independent_of_toml_spelling(tmp_path, text):
    assert read_recipe_text(tmp_path, text) == read_recipe_text(tmp_path, USER_RECIPE)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (USER_RECIPE.encode("utf-16"), "UTF-8"),
        (USER_RECIPE.encode("cp1252"), "UTF-8"),
        (USER_RECIPE.replace('"rigid"', "“rigid”"), "line 4"),
        (USER_RECIPE.replace("= 2", "= 1,5"), "line 7"),
        (USER_RECIPE.replace("spacing_mm", "spacing"), r"at passes\.1.*Did you mean 'spacing_mm'"),
        (USER_RECIPE.replace("= 2", "= nan"), r"passes\.1\.spacing_mm"),
        (USER_RECIPE.replace("= 2", "= -1"), r"passes\.1\.spacing_mm"),
        (USER_RECIPE.replace("[[passes]]", "[passes]"), "at passes"),
        (USER_RECIPE.replace("rigid", "stiff"), "'rigid', 'scaled' or 'affine'"),
        (USER_RECIPE + 'features = [{ kind = "value", channels = ["t1"] }]', "Did you mean 'values'"),
        (USER_RECIPE + 'features = [{ kind = "values", channels = ["t2"] }]', "no channel 't2'"),
        (USER_RECIPE + "classifier.parameters.c = 1", 'no parameter "c"'),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "skul"', "no recipe skul"),
        ("", "modalities"),
    ],
)
def test_invalid_recipe_is_rejected_with_key_and_cause(tmp_path, text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        read_recipe_text(tmp_path, text)


@pytest.mark.parametrize(
    "value",
    [
        "= " + "[" * 5000 + "]" * 5000,
        "= " + "{ a = " * 5000 + "1" + " }" * 5000,
        ".a" * 5000 + " = 1",
        ".a" * 40 + " = 1",
    ],
    ids=["arrays", "inline tables", "dotted keys", "just beyond the limit"],
)
def test_deeply_nested_recipe_is_rejected(tmp_path, value):
    with pytest.raises(UsageError, match="nested more than 32 deep"):
        read_recipe_text(tmp_path, f"{USER_RECIPE}classifier.parameters.C{value}")


@pytest.mark.parametrize("line", ['extends = "{}"', 'members = ["{}"]'])
def test_long_chain_of_files_is_rejected(tmp_path, line):
    for index in range(1500):
        (tmp_path / f"{index}.toml").write_text(line.format(f"{index - 1}.toml" if index else "skull"))
    assert len(read_recipes(tmp_path / f"{MAX_CHAIN_LENGTH - 2}.toml")) == 1
    with pytest.raises(UsageError, match=r"1499\.toml starts a chain of more than 32 files"):
        read_recipes(tmp_path / "1499.toml")


@pytest.mark.parametrize(
    "setting",
    [
        'planes = "t2"',
        'features = [{ kind = "values", channels = ["t2"] }]',
        'features = [{ kind = "profile", channels = ["t1"], guide = "t2" }]',
        'features = [{ kind = "nearest-patch", channels = ["t1"], normals = [["mirror.t2"]] }]',
    ],
)
def test_pass_that_requires_optional_modality_is_rejected(tmp_path, setting):
    with pytest.raises(UsageError, match=r"at passes\.1: the pass cannot run without t2.*`optional`"):
        read_recipe_text(tmp_path, f'extends = "tumour"\n[[passes]]\n{setting}')


def test_min_volume_of_first_class_is_rejected_except_in_trained_model(tmp_path):
    with pytest.raises(UsageError, match="'necrosis' is the first class"):
        read_recipe_text(tmp_path, 'extends = "tumour"\n[[passes]]\nweeding.least_ml.necrosis = 1')
    assert read_model_recipe(tmp_path / "mine.toml").passes[0].weeding.least_ml == {"necrosis": 1}


def test_name_of_both_built_in_recipe_and_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "skull").write_text(USER_RECIPE)
    with pytest.raises(UsageError, match="both a built-in recipe and a file"):
        read_recipe("skull")
