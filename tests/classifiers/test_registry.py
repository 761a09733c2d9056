import warnings

import numpy as np
import pytest
from sklearn.base import clone

from chunkseg.classifiers import CLASSIFIER_SPECS, create_estimator
from chunkseg.errors import UsageError


@pytest.mark.parametrize("kind", CLASSIFIER_SPECS)
def test_spec_lists_existing_parameters_and_sets_seed_and_scaling(kind):
    pipeline = clone(create_estimator(kind, {}, seed=7))
    assert set(CLASSIFIER_SPECS[kind].parameters) <= set(pipeline["classify"].get_params())
    assert pipeline["classify"].random_state == 7
    assert (pipeline["scale"] == "passthrough") == (kind == "boosted-trees")


@pytest.mark.parametrize(
    ("kind", "parameters", "message"),
    [
        ("rbf_svm", {}, 'Did you mean "rbf-svm"'),
        ("rbf-svm", {"c": 1}, 'Did you mean "C"'),
        ("rbf-svm", {"C": -1}, "'C' parameter"),
        ("perceptron", {"activation": "tanh"}, 'no parameter "activation"'),
        ("sklearn.ensemble:RandomForestClassifier", {"n_estimator": 1}, 'Did you mean "n_estimators"'),
        ("sklearn.ensemble:RandomForest", {}, "cannot be imported"),
        ("sklearn.ensemble:RandomForestRegressor", {}, "not a scikit-learn classifier"),
        ("sklearn.ensemble:VotingClassifier", {}, "estimators"),
    ],
)
def test_create_estimator_explains_invalid_kind_or_parameter(kind, parameters, message):
    with pytest.raises(UsageError, match=message):
        create_estimator(kind, parameters, 0)


def test_perceptron_fits_reproducibly_in_float32_without_warnings():
    samples = np.random.default_rng(0).normal(size=(50, 3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first_weights, second_weights = (
            create_estimator("perceptron", {}, 1).fit(samples, samples[:, 0] > 0)[-1].coefs_[0]
            for _ in range(2)
        )
    assert first_weights.dtype == np.float32
    np.testing.assert_array_equal(first_weights, second_weights)
