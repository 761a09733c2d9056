import sys

import numpy as np
import pytest
import skops.io

from chunkseg.classifiers import (
    convert_estimator,
    create_estimator,
    deserialise_classifier,
    serialise_classifier,
)
from chunkseg.errors import UsageError

SAMPLES = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
LOGISTIC = "sklearn.linear_model:LogisticRegression"


def fit_estimator(kind):
    return create_estimator(kind, {}, 0).fit(SAMPLES, SAMPLES[:, 0] > 0)


@pytest.fixture
def plug_in_arrays(tmp_path, monkeypatch):
    """A serialised plug-in classifier, whose module is in `tmp_path` and has not been imported."""
    source = "from sklearn.naive_bayes import GaussianNB\nclass PlugInClassifier(GaussianNB): pass\n"
    (tmp_path / "my_classifiers.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    arrays = serialise_classifier(convert_estimator(fit_estimator("my_classifiers:PlugInClassifier")))
    del sys.modules["my_classifiers"]
    yield arrays
    sys.modules.pop("my_classifiers", None)


def test_plug_in_classifier_is_deserialised(plug_in_arrays):
    expected = fit_estimator("sklearn.naive_bayes:GaussianNB").predict_proba(SAMPLES).T
    np.testing.assert_allclose(
        deserialise_classifier(plug_in_arrays).predict_probabilities(SAMPLES.T), expected, atol=1e-6
    )


def test_module_in_working_directory_is_imported_only_from_pythonpath(plug_in_arrays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="PYTHONPATH"):
        deserialise_classifier(plug_in_arrays)
    assert "my_classifiers" not in sys.modules
    monkeypatch.setenv("PYTHONPATH", ".")
    assert deserialise_classifier(plug_in_arrays).n_classes == 2


@pytest.mark.parametrize(
    ("class_path", "message"),
    [
        ("this:s", "not an installed library"),
        ("my_package.__main__:Main", "not an installed library"),
        ("sklearn.preprocessing:StandardScaler", "not a scikit-learn classifier"),
        ("sklearn.linear_model", "not a scikit-learn classifier"),
        ("not_installed:Classifier", "install its package"),
    ],
)
def test_deserialisation_rejects_class_path_of_non_classifier(class_path, message):
    arrays = serialise_classifier(convert_estimator(fit_estimator(LOGISTIC))) | {
        "class": np.array(class_path)
    }
    with pytest.raises(UsageError, match=message):
        deserialise_classifier(arrays)


@pytest.mark.parametrize("attribute", [np.load, np.memmap, UsageError])
def test_untrusted_attribute_is_rejected_on_save_and_load(attribute):
    pipeline = fit_estimator(LOGISTIC)
    arrays = serialise_classifier(convert_estimator(pipeline))
    pipeline[-1].extra_ = attribute
    with pytest.raises(UsageError, match=attribute.__name__):
        serialise_classifier(convert_estimator(pipeline))
    with pytest.raises(UsageError, match=attribute.__name__):
        deserialise_classifier(arrays | {"skops": np.frombuffer(skops.io.dumps(pipeline), np.uint8)})


@pytest.mark.parametrize(
    "kind",
    [
        "sklearn.neighbors:KNeighborsClassifier",
        "sklearn.ensemble:HistGradientBoostingClassifier",
        "sklearn.ensemble:GradientBoostingClassifier",
        "sklearn.linear_model:SGDClassifier",
        "sklearn.discriminant_analysis:QuadraticDiscriminantAnalysis",
    ],
)
def test_common_scikit_learn_classifiers_are_serialisable(kind):
    pipeline = fit_estimator(kind)
    classifier = deserialise_classifier(serialise_classifier(convert_estimator(pipeline)))
    probabilities = classifier.predict_probabilities(SAMPLES.T)
    np.testing.assert_array_equal(probabilities.argmax(axis=0), pipeline.predict(SAMPLES))
