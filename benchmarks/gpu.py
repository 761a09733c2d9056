"""`--gpu` against the CPU of the same host. It requires the extra `gpu`, so `python -m benchmarks` skips it.

A kernel's time includes the copies to and from the device. Outputs must be equal, bit for bit.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.classifiers import load_voxel_features
from benchmarks.commands import run_command
from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.classifiers import convert_estimator, create_estimator, upload_to_gpu
from chunkseg.inference.voxel_predictor import BATCH_VOXELS
from chunkseg.phantoms.cohort import write_phantom_cohort


def measure_kernels(data_directory: Path) -> Iterator[BenchmarkRow]:
    feature_matrix, labels = load_voxel_features(data_directory)
    for kind, feature_count, sample_count in (
        ("rbf-svm", 25, 3500),
        ("perceptron", 100, 30000),
        ("boosted-trees", 100, 15000),
    ):
        pipeline = create_estimator(kind, {}, seed=0).fit(
            feature_matrix[:sample_count, :feature_count], labels[:sample_count].clip(max=1)
        )
        features = np.ascontiguousarray(feature_matrix[-BATCH_VOXELS:, :feature_count].T)
        classifier = convert_estimator(pipeline)
        predict_on_cpu = partial(classifier.predict_probabilities, features)
        predict_on_gpu = partial(upload_to_gpu(classifier).predict_probabilities, features)
        np.testing.assert_array_equal(predict_on_gpu(), predict_on_cpu())
        durations_s = measure_seconds(predict_on_gpu, 50), measure_seconds(predict_on_cpu, 50)
        yield BenchmarkRow(
            f"{kind}, {feature_count} features, {BATCH_VOXELS} voxels", "one CPU thread", *durations_s
        )


def measure_commands(directory: Path) -> Iterator[BenchmarkRow]:
    training_cohort = write_phantom_cohort(directory / "training", range(4), 1.0)["skull"]
    test_cohorts = write_phantom_cohort(directory / "unseen", range(4, 12), 1.0)
    run_command(directory, "train", training_cohort, "--recipe", "skull-svm", "-o", "skull-svm")
    for model, target in ("skull-svm", "skull"), ("skull", "skull"), ("tumour", "tumour"):
        arguments = "segment", test_cohorts[target], "--model", model, "-o", "out", "--workers", 2
        durations_s, file_contents = [], []
        for options in ["--gpu"], []:
            durations_s.append(min(run_command(directory, *arguments, *options).seconds for _ in range(2)))
            file_contents.append({path: path.read_bytes() for path in directory.glob("out/*/*.nii.gz")})
        if not file_contents[0] or file_contents[0] != file_contents[1]:
            raise AssertionError(f"{model} wrote different files with --gpu")
        yield BenchmarkRow(f"{model}, 8 generated 1 mm heads, 2 workers", "without --gpu", *durations_s)


def measure_rows(data_directory: Path) -> Iterator[BenchmarkRow]:
    yield from measure_kernels(data_directory)
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_commands(Path(directory))


if __name__ == "__main__":
    run_benchmark(measure_rows)
