"""The example plug-ins of docs/recipes.md, and what happens when a plug-in is edited."""

import re
import sys
from pathlib import Path

import pytest

import chunkseg

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text("utf-8")
RECIPE, FEATURE_CODE = (
    re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1] for language in ("toml", "python")
)
CLASSIFIER_CODE = """
from sklearn.naive_bayes import GaussianNB


class Bayes(GaussianNB):
    def fit(self, X, y):
        return super().fit(X[::1], y[::1])
"""


@pytest.fixture
def install_module(tmp_path, monkeypatch):
    """`install_module(code)` makes `code` the module `my_features`, as a new process would see it."""

    def install(code):
        directory = tmp_path / f"module-{len(list(tmp_path.iterdir()))}"
        directory.mkdir()
        (directory / "my_features.py").write_text(code)
        monkeypatch.syspath_prepend(directory)
        sys.modules.pop("my_features", None)

    yield install
    sys.modules.pop("my_features", None)


def test_documented_recipe_feature_and_classifier_work(
    training_cohorts, held_out_cohorts, tmp_path, install_module
):
    install_module(FEATURE_CODE)
    (tmp_path / "mine.toml").write_text(RECIPE)
    model = chunkseg.train(
        training_cohorts["tumour"], tmp_path / "mine.toml", tmp_path / "model", scheduler="threads"
    )
    results = chunkseg.segment(held_out_cohorts["tumour"], model.path, tmp_path / "out", scheduler="threads")
    assert chunkseg.evaluate(results, held_out_cohorts["tumour"], scheduler="threads").mean("dice") > 0.7


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [(".max(", ".min(", "Brightest"), ("::1", "::2", "Bayes")],
    ids=["feature", "classifier"],
)
def test_edited_plug_in_is_refused_by_old_model_and_trained_again(
    training_cohorts, tmp_path, install_module, old, new, kind
):
    recipe_path = tmp_path / "mine.toml"
    recipe_path.write_text(re.sub("classifier = .*", 'classifier = { kind = "my_features:Bayes" }', RECIPE))

    def train_model(code, name):
        install_module(code)
        chunkseg.train(training_cohorts["tumour"], recipe_path, tmp_path / name, scheduler="threads")
        return chunkseg.Model.load(tmp_path / name)

    def get_class_means(model):
        return model.classifiers[0].classifier.pipeline[-1].theta_.tolist()

    code = FEATURE_CODE + CLASSIFIER_CODE
    original, edited = train_model(code, "original"), train_model(code.replace(old, new), "edited")
    assert get_class_means(edited) != get_class_means(original)
    with pytest.raises(chunkseg.UsageError, match=f"code of my_features:{kind} has changed"):
        chunkseg.Model.load(tmp_path / "original")
