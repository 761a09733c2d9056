"""The contract of `Classifier`, tested for every implementation on the CPU."""

import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from scipy.special import expit

from chunkseg.classifiers import (
    AveragingEnsemble,
    convert_estimator,
    create_estimator,
    deserialise_classifier,
    serialise_classifier,
)
from chunkseg.errors import UsageError

SMALL_NETWORK = {"hidden_layer_sizes": [20, 7], "batch_size": 32, "max_iter": 8}
KERNEL_CASES = {
    "rbf": ("rbf-svm", {"C": 4}, 2),
    "linear": ("linear-svm", {}, 2),
    "perceptron": ("perceptron", SMALL_NETWORK, 2),
    "perceptron of 7 classes": ("perceptron", SMALL_NETWORK, 7),
    "trees": ("boosted-trees", {"max_iter": 8}, 2),
    "trees of 3 classes": ("boosted-trees", {"max_iter": 4}, 3),
}
CASES = KERNEL_CASES | {
    "forest": ("sklearn.ensemble:RandomForestClassifier", {"n_estimators": 3}, 3),
    "logistic": ("sklearn.linear_model:LogisticRegression", {}, 3),
    "polynomial svm": ("sklearn.svm:SVC", {"kernel": "poly"}, 2),
}
parametrise_cases = pytest.mark.parametrize("case", CASES)


def generate_samples(sample_count, seed, class_count=2):
    """Return samples of 11 features of very different scales, one of them constant, and their labels."""
    normal = np.random.default_rng(seed).normal(size=(sample_count, 11))
    scores = normal[:, 0] + normal[:, 1] * normal[:, 2] + normal[:, 3]
    labels = np.digitize(scores, np.quantile(scores, np.linspace(0, 1, class_count + 1)[1:-1]))
    return (normal * [*np.geomspace(0.01, 500, 10), 0] + np.arange(11)).astype(np.float32), labels


@cache
def fit_estimator(case):
    kind, parameters, class_count = CASES[case]
    return create_estimator(kind, parameters, seed=0).fit(*generate_samples(600, 0, class_count))


def create_classifier(case):
    return convert_estimator(fit_estimator(case))


def save_and_load(classifier):
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **serialise_classifier(classifier))
    return deserialise_classifier(np.load(io.BytesIO(file.getvalue()), allow_pickle=False))


SAMPLE_FEATURES = np.ascontiguousarray(generate_samples(1700, 1)[0].T)


@parametrise_cases
def test_probabilities_match_scikit_learn(case):
    pipeline = fit_estimator(case)
    if hasattr(pipeline, "predict_proba"):
        expected = pipeline.predict_proba(SAMPLE_FEATURES.T).T
    else:
        expected = expit(np.outer([-1, 1], pipeline.decision_function(SAMPLE_FEATURES.T)))
    actual = convert_estimator(pipeline).predict_probabilities(SAMPLE_FEATURES)
    assert actual.dtype == np.float32 and actual.flags.c_contiguous
    assert np.ptp(expected[1]) > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


@parametrise_cases
def test_probabilities_are_identical_in_any_batch(case):
    classifier = create_classifier(case)
    expected = classifier.predict_probabilities(SAMPLE_FEATURES)
    for batch_size in 0, 1, 2, 15, 63, 64, 65, 257, 1537, 1700:
        indices = np.random.default_rng(batch_size).permutation(1700)[:batch_size]
        actual = classifier.predict_probabilities(SAMPLE_FEATURES[:, indices])
        np.testing.assert_array_equal(actual, expected[:, indices], strict=True)


@parametrise_cases
def test_prediction_is_thread_safe(case):
    classifier = create_classifier(case)
    batches = [SAMPLE_FEATURES + shift for shift in range(6)]
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(classifier.predict_probabilities, batches))
    np.testing.assert_array_equal(actual, [classifier.predict_probabilities(batch) for batch in batches])


@parametrise_cases
def test_serialisation_and_pickling_preserve_probabilities_exactly(case):
    classifier = create_classifier(case)
    expected = classifier.predict_probabilities(SAMPLE_FEATURES)
    for restored in save_and_load(classifier), pickle.loads(pickle.dumps(classifier)):
        np.testing.assert_array_equal(restored.predict_probabilities(SAMPLE_FEATURES), expected)


@parametrise_cases
def test_prediction_rejects_transposed_features(case):
    with pytest.raises(ValueError, match="each of 11 features"):
        create_classifier(case).predict_probabilities(SAMPLE_FEATURES.T)


@pytest.mark.parametrize("case", KERNEL_CASES)
def test_deserialisation_rejects_missing_or_truncated_array(case):
    arrays = serialise_classifier(create_classifier(case))
    for name, array in arrays.items():
        corrupt_variants = [{key: arrays[key] for key in arrays if key != name}]
        if array.ndim:
            corrupt_variants.append(arrays | {name: array[:-1]})
        for corrupt_arrays in corrupt_variants:
            with pytest.raises(UsageError, match="damaged"):
                deserialise_classifier(corrupt_arrays)


def test_nested_ensemble_averages_members_after_serialisation():
    svm, perceptron, trees = map(create_classifier, ("rbf", "perceptron", "trees"))
    weighted_members = [(0.25, svm), (0.25, perceptron), (0.5, trees)]
    expected = sum(
        weight * member.predict_probabilities(SAMPLE_FEATURES) for weight, member in weighted_members
    )
    ensemble = save_and_load(AveragingEnsemble([AveragingEnsemble([svm, perceptron]), trees]))
    np.testing.assert_allclose(ensemble.predict_probabilities(SAMPLE_FEATURES), expected, atol=1e-6)


def test_ensemble_rejects_members_with_different_class_counts():
    with pytest.raises(ValueError, match="same features and classes"):
        AveragingEnsemble(map(create_classifier, ("rbf", "trees of 3 classes")))


def test_prediction_does_not_import_scikit_learn(tmp_path):
    ensemble = AveragingEnsemble(map(create_classifier, ("rbf", "perceptron", "trees")))
    np.savez(tmp_path / "weights.npz", **serialise_classifier(ensemble))
    script = (
        "import sys, numpy as np; from chunkseg.classifiers import *;"
        "check_classifier_kind('rbf-svm', ['C']);"
        "deserialise_classifier(np.load(sys.argv[1])).predict_probabilities(np.ones((11, 3)));"
        "print('sklearn' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "weights.npz"])
    assert output.strip() == b"False"


def test_convert_estimator_rejects_non_consecutive_classes():
    samples, labels = generate_samples(100, 0, 3)
    with pytest.raises(UsageError, match=r"\[0, 2, 4\]"):
        convert_estimator(create_estimator("boosted-trees", {"max_iter": 1}, 0).fit(samples, 2 * labels))


def test_trees_match_scikit_learn_at_thresholds_and_nan():
    samples, labels = generate_samples(600, 0)
    samples[::3, 0] = samples[labels == 1, 4] = np.nan
    samples[::2, 4] = 0
    pipeline = create_estimator("boosted-trees", {"max_iter": 8}, 0).fit(samples, labels)
    trees = convert_estimator(pipeline)
    splits = trees.nodes[(trees.nodes["left"] > 0) & np.isfinite(trees.nodes["threshold"])]
    for values in splits["threshold"], np.nextafter(splits["threshold"], np.inf), np.nan:
        samples[np.arange(len(splits)), splits["feature"]] = values
        actual = trees.predict_probabilities(samples.T).T
        np.testing.assert_allclose(actual, pipeline.predict_proba(samples), atol=1e-6)


def test_deserialisation_rejects_tree_with_cycle():
    arrays = serialise_classifier(create_classifier("trees"))
    arrays["nodes"]["right"][0] = 0
    with pytest.raises(UsageError, match="before its parent"):
        deserialise_classifier(arrays)


def test_rbf_svm_reduces_to_intercept_far_from_support_vectors():
    probabilities = create_classifier("rbf").predict_probabilities(SAMPLE_FEATURES + 1e6)
    np.testing.assert_allclose(probabilities[1], expit(fit_estimator("rbf")[-1].intercept_[0]), atol=1e-6)


@pytest.mark.parametrize("case", ["rbf", "linear", "perceptron"])
def test_nan_feature_propagates_only_to_its_voxel(case):
    features = SAMPLE_FEATURES.copy()
    features[2, 70] = np.nan
    probabilities = create_classifier(case).predict_probabilities(features)
    assert np.flatnonzero(np.isnan(probabilities[1])).tolist() == [70]


def test_rbf_svm_is_accurate_with_large_cancelling_coefficients():
    samples, _ = generate_samples(1500, 0)
    pipeline = create_estimator("rbf-svm", {"C": 100, "gamma": 0.005}, 0).fit(samples, np.arange(1500) % 2)
    actual = convert_estimator(pipeline).predict_probabilities(SAMPLE_FEATURES)[1]
    np.testing.assert_allclose(
        actual, expit(pipeline.decision_function(SAMPLE_FEATURES.T)), atol=5e-4, rtol=0
    )
