"""Prediction on one thread: chunkseg's kernels, and the same fitted model in each peer.

Requires scikit-learn-intelex, onnxruntime, skl2onnx and lightgbm.
Every peer's output is checked against chunkseg's.
"""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from scipy import ndimage
from scipy.special import expit
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.classifiers import convert_estimator, create_estimator

VOXEL_COUNT = 16384
PredictorByPeer = dict[str, Callable[[np.ndarray], np.ndarray]]


def measure_rows(data_directory: Path) -> list[BenchmarkRow]:
    feature_matrix, labels = load_voxel_features(data_directory)
    configurations = [
        # The classifier, its parameters, the counts of features, classes and samples, and its peers.
        ("rbf-svm", {"tol": 1e-5}, 25, 2, 3500, create_rbf_peers),
        ("perceptron", {"max_iter": 3}, 100, 2, 30000, create_perceptron_peers),
        ("perceptron", {"max_iter": 3}, 100, 4, 30000, create_perceptron_peers),
        ("boosted-trees", {}, 100, 2, 15000, create_tree_peers),
    ]
    rows: list[BenchmarkRow] = []
    with threadpool_limits(1):
        for kind, parameters, feature_count, class_count, sample_count, create_peers in configurations:
            x = feature_matrix[:sample_count, :feature_count]
            y = np.minimum(labels[:sample_count], class_count - 1)
            pipeline = create_estimator(kind, parameters, seed=0).fit(x, y)
            peers = create_peers(pipeline[-1], pipeline[:-1].transform(x), y)
            rows += compare_with_peers(
                kind, pipeline, peers, feature_matrix[-VOXEL_COUNT:, :feature_count].copy()
            )
    return rows


def load_voxel_features(data_directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Sample smoothed intensities and labels at voxels of one glioma, half of them in the tumour."""
    with (data_directory / "tumour/cohort.csv").open(encoding="utf-8") as file:
        subject = next(csv.DictReader(file))
    label_map, *images = (
        np.asarray(nibabel.load(data_directory / "tumour" / subject[name]).dataobj, np.float32)
        for name in ("label", "t1", "t1c", "t2", "flair")
    )
    rng = np.random.default_rng(0)
    groups = [
        rng.choice(np.argwhere(mask), 25000) for mask in (label_map > 0, (label_map == 0) & (images[0] > 0))
    ]
    voxels = rng.permutation(np.vstack(groups)).T
    offsets = [np.zeros((3, 1), int), *rng.integers(-6, 7, (24, 3, 1))]
    columns = [
        smoothed.ravel()[np.ravel_multi_index(tuple(voxels + offset), label_map.shape, mode="clip")]
        for smoothed in (ndimage.uniform_filter(image, 3) for image in images)
        for offset in offsets
    ]
    return np.stack(columns, axis=1), np.minimum(label_map[tuple(voxels)], 3).astype(int)


def compare_with_peers(
    kind: str, pipeline: Any, peers: PredictorByPeer, voxels: np.ndarray
) -> Iterator[BenchmarkRow]:
    """Time each in its preferred memory layout. Only chunkseg's time includes standardising the features."""
    classifier, features = convert_estimator(pipeline), np.ascontiguousarray(voxels.T)
    scaled = pipeline[:-1].transform(voxels)
    expected = classifier.predict_probabilities(features)[-1]
    chunkseg_s = measure_seconds(lambda: classifier.predict_probabilities(features), 15)
    estimator = pipeline[-1]
    if kind == "boosted-trees":
        model_size, multiply_count = f"{estimator.n_iter_} trees", 0
    elif kind == "rbf-svm":
        model_size, multiply_count = f"{len(estimator.support_)} vectors", estimator.support_vectors_.size
    else:
        model_size = f"{classifier.n_classes} classes"
        multiply_count = sum(layer.size for layer in estimator.coefs_)
    blas_note = ""
    if multiply_count:
        blas_rate, blas_kernel = measure_blas_rate()
        blas_note = (
            f"; {multiply_count * VOXEL_COUNT / chunkseg_s / blas_rate:.0%} of the BLAS limit ({blas_kernel})"
        )
    for name, predict in peers.items():
        error = np.abs(predict(scaled) - expected).max()
        if not error < 1e-3:
            raise AssertionError(f"{name} and chunkseg differ by {error} for {kind}")
        peer_s = measure_seconds(lambda predict=predict: predict(scaled), 2 if kind == "rbf-svm" else 7)
        target = {"LIBSVM": 40, "scikit-learn-intelex": 2.5}.get(name, 2) if kind == "rbf-svm" else 2
        task = f"{kind}, {model_size}, {classifier.n_features} features, {VOXEL_COUNT} voxels"
        yield BenchmarkRow(task, name, chunkseg_s, peer_s, target, f"differs by {error:.0e}{blas_note}")


def measure_blas_rate() -> tuple[float, str]:
    """Measure the multiply-adds per second of a large float32 matrix product, and name the BLAS kernel."""
    matrix, product = np.ones((2, 1024, 1024), np.float32)
    names = {pool["architecture"] for pool in threadpool_info() if "architecture" in pool}
    elapsed_s = measure_seconds(lambda: np.matmul(matrix, matrix, out=product), 7)
    return 1024**3 / elapsed_s, ", ".join(sorted(names))


def create_onnx_predictor(estimator: Any) -> Callable[[np.ndarray], np.ndarray]:
    import onnxruntime
    from skl2onnx import to_onnx

    model = to_onnx(estimator, np.zeros((1, estimator.n_features_in_), np.float32), options={"zipmap": False})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    input_name, output_name = session.get_inputs()[0].name, session.get_outputs()[1].name
    return lambda x: session.run([output_name], {input_name: x})[0][:, -1]


def create_rbf_peers(estimator: Any, scaled: np.ndarray, labels: np.ndarray) -> PredictorByPeer:
    from sklearnex.svm import SVC

    # intelex cannot load a model, so it solves the same convex problem, to the same tight tolerance.
    intelex = SVC(gamma=estimator._gamma, tol=estimator.tol, n_jobs=1).fit(scaled, labels)
    predict_with_onnx = create_onnx_predictor(estimator)
    return {
        "LIBSVM": lambda x: expit(estimator.decision_function(x)),
        "scikit-learn-intelex": lambda x: expit(intelex.decision_function(x)),
        "onnxruntime": lambda x: expit(-predict_with_onnx(x)),  # its last column is minus the decision value
    }


def create_perceptron_peers(estimator: Any, *_: np.ndarray) -> PredictorByPeer:
    """intelex and LightGBM have no perceptron."""
    base_estimator = MLPClassifier()  # skl2onnx does not convert subclasses
    vars(base_estimator).update(vars(estimator))
    return {
        "scikit-learn": lambda x: base_estimator.predict_proba(x)[:, -1],
        "onnxruntime": create_onnx_predictor(base_estimator),
    }


def create_tree_peers(estimator: Any, *_: np.ndarray) -> PredictorByPeer:
    import daal4py
    import lightgbm

    daal4py.daalinit(1)
    booster = lightgbm.Booster(model_str=format_lightgbm_model(estimator, np.asarray))
    intelex = daal4py.mb.convert_model(
        lightgbm.Booster(model_str=format_lightgbm_model(estimator, round_up_to_float32))
    )
    return {
        "scikit-learn": lambda x: estimator.predict_proba(x)[:, -1],
        "scikit-learn-intelex": lambda x: intelex.predict_proba(x)[:, -1],
        "onnxruntime": create_onnx_predictor(estimator),
        "LightGBM": lambda x: booster.predict(x, num_threads=1),
    }


def round_up_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """intelex reads LightGBM's `<=` as `<`, so it needs the next higher threshold to agree."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, nearest, np.nextafter(nearest, np.inf)).astype(float)


def format_lightgbm_model(estimator: Any, convert_thresholds: Callable[[np.ndarray], np.ndarray]) -> str:
    """Format a binary model for LightGBM, which numbers splits 0, 1, ... and leaves −1, −2, ..."""
    columns = range(estimator.n_features_in_)
    sections = [
        {
            "version": "v4",
            "num_class": 1,
            "label_index": 0,
            "max_feature_idx": columns[-1],
            "objective": "binary sigmoid:1",
            "feature_names": [f"f{column}" for column in columns],
            "feature_infos": ["none" for _ in columns],
        }
    ]
    for index, (tree,) in enumerate(estimator._predictors):
        is_leaf = tree.nodes["is_leaf"] > 0
        splits, leaves = tree.nodes[~is_leaf], tree.nodes[is_leaf]
        node_ids = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
        sections.append(
            {
                "Tree": index,
                "num_leaves": len(leaves),
                "num_cat": 0,
                "split_feature": splits["feature_idx"],
                "threshold": convert_thresholds(splits["num_threshold"]),
                "left_child": node_ids[splits["left"]],
                "right_child": node_ids[splits["right"]],
                "leaf_value": leaves["value"] + (index == 0) * estimator._baseline_prediction.item(),
                "leaf_count": leaves["count"],
                "internal_count": splits["count"],
            }
        )
    blocks = [
        "\n".join(f"{key}={' '.join(map(str, np.ravel(value)))}" for key, value in section.items())
        for section in sections
    ]
    return "tree\n" + "\n\n".join(blocks) + "\n\nend of trees\n"


if __name__ == "__main__":
    run_benchmark(measure_rows)
