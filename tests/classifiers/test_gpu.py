"""GPU prediction equals CPU prediction up to rounding. Tested with NumPy, and with CuPy on a GPU."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

import chunkseg
from chunkseg.classifiers import AveragingEnsemble, convert_estimator, create_estimator, gpu, upload_to_gpu
from chunkseg.cli import main
from chunkseg.errors import UsageError
from tests.classifiers.test_base import SAMPLE_FEATURES, create_classifier, generate_samples

GPU_CASES = ["rbf", "perceptron", "perceptron of 7 classes"]


class NumpyBackend:
    """A substitute for CuPy that records the shape of each array that is copied back to the host."""

    cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 1))

    def __init__(self):
        self.downloaded_shapes = []

    def __getattr__(self, name):
        return getattr(np, name)

    def asnumpy(self, array):
        self.downloaded_shapes.append(array.shape)
        return array.copy()


@pytest.fixture(autouse=True)
def clear_upload_cache():
    yield
    upload_to_gpu.cache_clear()


@pytest.fixture
def numpy_backend(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", backend := NumpyBackend())
    return backend


@pytest.fixture(params=["numpy", "cupy"])
def backend_name(request):
    if request.param == "numpy":
        request.getfixturevalue("numpy_backend")
    else:
        try:
            upload_to_gpu(create_classifier("linear"))
        except UsageError:
            pytest.skip("no GPU")
    return request.param


@pytest.mark.parametrize("case", GPU_CASES)
def test_gpu_probabilities_match_cpu_in_any_batch_and_thread(backend_name, case):
    classifier, features = create_classifier(case), SAMPLE_FEATURES.copy()
    features[2, 70], features[:, 71] = np.nan, 1e6
    gpu_classifier = upload_to_gpu(classifier)
    assert gpu_classifier is not classifier
    batches = [features[:, :batch_size] for batch_size in (0, 1, 127, 128, 129, 1700)]
    with ThreadPoolExecutor(3) as pool:
        for batch, actual in zip(
            batches, pool.map(gpu_classifier.predict_probabilities, batches), strict=True
        ):
            np.testing.assert_allclose(
                actual, classifier.predict_probabilities(batch), atol=1e-5, strict=True
            )


def test_gpu_rbf_svm_is_accurate_with_large_cancelling_coefficients(backend_name):
    samples, _ = generate_samples(1500, 0)
    pipeline = create_estimator("rbf-svm", {"C": 100, "gamma": 0.005}, 0).fit(samples, np.arange(1500) % 2)
    classifier = convert_estimator(pipeline)
    actual = upload_to_gpu(classifier).predict_probabilities(SAMPLE_FEATURES)
    np.testing.assert_allclose(actual, classifier.predict_probabilities(SAMPLE_FEATURES), atol=1e-3)


def test_batch_is_split_only_above_device_memory_limit(numpy_backend, monkeypatch):
    expected = upload_to_gpu(create_classifier("perceptron")).predict_probabilities(SAMPLE_FEATURES)
    assert numpy_backend.downloaded_shapes == [(2, 1700)]
    monkeypatch.setattr(gpu, "MAX_DEVICE_ARRAY_SIZE", 20 * 1000)  # the widest layer has 20 units
    actual = upload_to_gpu(create_classifier("perceptron")).predict_probabilities(SAMPLE_FEATURES)
    assert numpy_backend.downloaded_shapes[1:] == [(2, 1000), (2, 700)]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("case", ["linear", "trees", "trees of 3 classes", "forest"])
def test_classifier_without_large_matrix_products_stays_on_cpu(backend_name, case):
    classifier = create_classifier(case)
    assert upload_to_gpu(classifier) is classifier


def test_ensemble_mixes_gpu_and_cpu_members(backend_name):
    ensemble = AveragingEnsemble(map(create_classifier, ("rbf", "trees", "polynomial svm")))
    gpu_ensemble = upload_to_gpu(ensemble)
    assert [member in ensemble.members for member in gpu_ensemble.members] == [False, True, True]
    expected = ensemble.predict_probabilities(SAMPLE_FEATURES)
    np.testing.assert_allclose(gpu_ensemble.predict_probabilities(SAMPLE_FEATURES), expected, atol=1e-5)


def assert_results_match(actual_directory, expected_directory):
    paths = sorted(expected_directory.glob("*/*.nii.gz"))
    assert len(paths) == 4
    for path in paths:
        expected = nibabel.load(path).get_fdata()
        actual = nibabel.load(actual_directory / path.relative_to(expected_directory)).get_fdata()
        assert np.abs(actual - expected).sum() < 0.002 * expected.sum()


def test_segment_with_gpu_option_matches_cpu(
    numpy_backend, held_out_cohorts, skull_model, skull_results, tmp_path
):
    options = {"scheduler": "threads", "workspace": tmp_path / "workspace"}
    chunkseg.segment(held_out_cohorts["skull"], skull_model, tmp_path / "gpu", gpu=True, **options)
    assert numpy_backend.downloaded_shapes
    assert_results_match(tmp_path / "gpu", skull_results)


@pytest.mark.parametrize("backend_name", ["cupy"], indirect=True)
@pytest.mark.parametrize("model", ["skull", "tumour"])
def test_pretrained_model_on_gpu_cluster_matches_cpu(backend_name, held_out_cohorts, tmp_path, model):
    for device in "cpu", "gpu":
        options = {"gpu": device == "gpu", "workers": 2, "workspace": tmp_path / f"{device}-workspace"}
        chunkseg.segment(held_out_cohorts[model], model, tmp_path / device, **options)
    assert_results_match(tmp_path / "gpu", tmp_path / "cpu")


def test_gpu_option_without_cupy_exits_with_install_command(
    held_out_cohorts, skull_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "cupy", None)
    command = ["segment", held_out_cohorts["skull"], "--model", skull_model, "-o", tmp_path / "out"]
    command = [*map(str, command), "--scheduler=threads", f"--workspace={tmp_path / 'workspace'}"]
    assert main([*command, "--gpu"]) == 2
    assert ".[gpu]" in capsys.readouterr().err
    assert main(command) == 0
