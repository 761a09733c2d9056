"""Whole commands, from process start to files written, against a pipeline assembled from other tools.

Every tool may use all cores. A peer's imports are not timed, and chunkseg's are.
Requires itk-elastix, scikit-image and scikit-learn-intelex.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from scipy import ndimage

import chunkseg
from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.geometry.resample import resample_to_image
from chunkseg.io import read_image, write_image
from chunkseg.phantoms.cohort import write_phantom_cohort

SEQUENCES = ("t1", "t1c", "t2", "flair")


@dataclass(frozen=True)
class CommandCost:
    seconds: float
    peak_gb: float


def run_command(
    directory: Path, *arguments: object, from_scratch: bool = True, **environment: str
) -> CommandCost:
    """Run chunkseg in `directory`. If `from_scratch`, first delete the workspace and the results."""
    if from_scratch:
        for name in ("chunkseg-workspace", "out"):
            shutil.rmtree(directory / name, ignore_errors=True)
    command = [sys.executable, "-m", "chunkseg", *map(str, arguments)]
    package_root = str(Path(chunkseg.__file__).parents[1])
    environment = (
        os.environ | environment | {"CHUNKSEG_WORKSPACE": "chunkseg-workspace", "PYTHONPATH": package_root}
    )
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return CommandCost(time.perf_counter() - start, usage.ru_maxrss / 2**20)


def register_with_elastix(fixed: Path, moving: Path, prior: Path | None = None) -> Any:
    """Register with elastix's default affine map. Return `prior` resampled to the fixed grid, if given."""
    import itk

    parameters = itk.ParameterObject.New()
    parameter_map = parameters.GetDefaultParameterMap("affine")
    parameter_map["WriteResultImage"], parameter_map["AutomaticTransformInitialization"] = ["false"], ["true"]
    parameter_map["FinalBSplineInterpolationOrder"] = ["1"]
    parameters.AddParameterMap(parameter_map)
    images = [itk.imread(str(path), itk.F) for path in (fixed, moving)]
    method = itk.ElastixRegistrationMethod.New(*images, parameter_object=parameters)
    method.Update()
    if prior is None:
        return None
    resampled = itk.transformix_filter(itk.imread(str(prior), itk.F), method.GetTransformParameterObject())
    return itk.array_from_image(resampled)


def measure_single_head(data_directory: Path, directory: Path) -> Iterator[BenchmarkRow]:
    def segment_skull(path: Path, **options: Any) -> CommandCost:
        return run_command(directory, "segment", "--t1", path, "--model", "skull", "-o", "out", **options)

    head_path, template_path = data_directory / "heads/niivue.nii.gz", data_directory / "icbm152/t1.nii.gz"
    cold_run = segment_skull(head_path, NUMBA_CACHE_DIR=str(directory / "kernels"))
    first_run = min((segment_skull(head_path) for _ in range(3)), key=lambda cost: cost.seconds)
    note = f"peak {first_run.peak_gb:.1f} GB; {cold_run.seconds:.0f} s the first time after installing"
    peer_s = measure_seconds(lambda: register_with_elastix(head_path, template_path), 2)
    yield BenchmarkRow(
        "One 1 mm head, skull", "elastix, the affine alignment alone", first_run.seconds, peer_s, 1, note
    )
    repeated_run = segment_skull(head_path, from_scratch=False)
    yield BenchmarkRow("The same command again", "its first run", repeated_run.seconds, first_run.seconds, 10)
    help_run = run_command(directory, "--help")
    yield BenchmarkRow("--help", "the first run", help_run.seconds, first_run.seconds, 10)

    def segment_in_process() -> None:
        with tempfile.TemporaryDirectory(dir=directory) as name:
            chunkseg.segment({"t1": head_path}, "skull", f"{name}/out", workspace=f"{name}/workspace")

    yield BenchmarkRow(
        "The same head from Python, warm", "elastix", measure_seconds(segment_in_process, 2), peer_s, 1
    )
    image = read_image(head_path)
    fine_spacing_mm = float(image.grid.spacing.min()) / 10 ** (1 / 3)
    upsampled = resample_to_image(image, image.grid.with_spacing(fine_spacing_mm))
    write_image(directory / "fine.nii.gz", upsampled.with_array(np.rint(upsampled.array).astype(np.int16)))
    upsampled_run = segment_skull(directory / "fine.nii.gz")
    yield BenchmarkRow(
        "Ten times the voxels",
        "ten times the 1 mm head",
        upsampled_run.seconds,
        10 * first_run.seconds,
        1,
        f"peak {upsampled_run.peak_gb:.1f} GB",
    )
    slice_run = segment_skull(data_directory / "skull-slices/1BA005/t1_axial.nii.gz")
    yield BenchmarkRow("One slice", "the 1 mm head", slice_run.seconds, first_run.seconds)


def measure_tumour_cohort(data_directory: Path, directory: Path) -> Iterator[BenchmarkRow]:
    from skimage.feature import multiscale_basic_features
    from sklearn.ensemble import RandomForestClassifier

    def compute_peer_features(subject: chunkseg.Subject, texture: bool) -> tuple[np.ndarray, np.ndarray]:
        scans = np.stack([nibabel.load(subject.scans[name]).get_fdata(dtype="f4") for name in SEQUENCES], -1)
        brain_mask = scans[..., 0] > 0
        (box,) = ndimage.find_objects(brain_mask.astype(int))
        scaled = scans[box] / np.median(scans[brain_mask], axis=0)
        feature_matrix = multiscale_basic_features(
            scaled, texture=texture, sigma_min=1, sigma_max=8, channel_axis=-1
        )
        labels = np.asarray(nibabel.load(subject.scans["label"]).dataobj)
        return feature_matrix[brain_mask[box]], labels[brain_mask]

    def measure_peer_seconds(texture: bool) -> float:
        """Time features and prediction. Training on the timed patient does not affect either."""
        start = time.perf_counter()
        feature_matrix, labels = compute_peer_features(cohort.subjects[0], texture)
        features_s = time.perf_counter() - start
        forest = RandomForestClassifier(50, n_jobs=-1).fit(feature_matrix[::60], labels[::60] > 0)
        return features_s + measure_seconds(lambda: forest.predict(feature_matrix), 1)

    cohort = chunkseg.read_cohort(data_directory / "tumour/cohort.csv")
    options = "--model", "tumour", "-o", "out"
    scan_options = [f"--{name}={cohort.subjects[0].scans[name]}" for name in SEQUENCES]
    run_command(directory, "segment", *scan_options, *options)  # compiles the kernels
    first_run = run_command(directory, "segment", cohort.source, *options)
    repeated_run = run_command(directory, "segment", cohort.source, *options, from_scratch=False)
    task, subject_s = f"Tumours, a patient of {len(cohort)}", first_run.seconds / len(cohort)
    peer_s = measure_peer_seconds(texture=True)
    yield BenchmarkRow(task, "scikit-image's features and a 50-tree forest", subject_s, peer_s, 10)
    yield BenchmarkRow(task, "the same without its Hessians", subject_s, measure_peer_seconds(texture=False))
    yield BenchmarkRow("The same command again", "its first run", repeated_run.seconds, first_run.seconds, 10)


def measure_skull_svm(directory: Path) -> Iterator[BenchmarkRow]:
    from sklearnex.svm import SVC

    training_cohort = write_phantom_cohort(directory / "training", range(4), 1.0)["skull"]
    test_cohort = write_phantom_cohort(directory / "unseen", range(4, 10), 1.0)["skull"]
    training_run = run_command(directory, "train", training_cohort, "--recipe", "skull-svm", "-o", "model")
    model = chunkseg.Model.load(directory / "model")
    classifier: Any = model.classifiers[0].classifier
    # An SVM that is fitted to its own support vectors is the same SVM.
    svc = SVC(**model.recipe.passes[0].classifier.parameters).fit(
        classifier.vectors.astype("f4"), classifier.coefficients > 0
    )

    def segment_with_peers(path: Path) -> None:
        prior = register_with_elastix(
            path, directory / "model/atlas/t1.nii.gz", directory / "model/atlas/bone.nii.gz"
        ).T
        image = nibabel.load(path)
        t1, candidate_indices = image.get_fdata(dtype="f4"), np.nonzero(prior > 0.01)
        padded = np.ascontiguousarray(np.pad(t1 / np.median(t1[t1 > t1.mean()]), 3, "edge"))
        flat_indices = np.ravel_multi_index(np.add(candidate_indices, 3), padded.shape)
        strides = np.divide(padded.strides, padded.itemsize)

        def gather_intensities(offsets: Any) -> np.ndarray:
            return np.array([padded.ravel()[flat_indices + int(strides @ offset)] for offset in offsets])

        axis_offsets = [step * sign * axis for step in (1, 2, 3) for sign in (1, -1) for axis in np.eye(3)]
        neighbours = gather_intensities([(0, 0, 0), *axis_offsets])
        cube = gather_intensities(np.argwhere(np.ones((3, 3, 3))) - 1)
        mean = cube.mean(axis=0)
        deviation = cube - mean
        square = deviation * deviation
        moments = [
            power.sum(axis=0) for power in (square, square * deviation, square**2, square**2 * deviation)
        ]
        feature_matrix = np.vstack([prior[candidate_indices], neighbours, mean, *moments]).T
        feature_matrix = (feature_matrix - classifier.scaling[0]) / classifier.scaling[1]
        mask = np.zeros(t1.shape, np.uint8)
        mask[candidate_indices] = svc.predict(np.ascontiguousarray(feature_matrix, np.float32))
        nibabel.save(nibabel.Nifti1Image(mask, image.affine), directory / "mask.nii.gz")

    cohort = chunkseg.read_cohort(test_cohort)
    peer_s = measure_seconds(lambda: segment_with_peers(Path(cohort.subjects[0].scans["t1"])), 2)
    chunkseg_s = run_command(
        directory, "segment", test_cohort, "--model", "model", "-o", "out"
    ).seconds / len(cohort)
    note = f"{len(classifier.vectors)} support vectors; training on 4 heads took {training_run.seconds:.0f} s"
    yield BenchmarkRow(
        "skull-svm, a generated 1 mm head of 6", "elastix, NumPy and intelex", chunkseg_s, peer_s, 4, note
    )


def measure_rows(data_directory: Path) -> Iterator[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_single_head(data_directory, Path(directory))
        yield from measure_tumour_cohort(data_directory, Path(directory))
        yield from measure_skull_svm(Path(directory))


if __name__ == "__main__":
    run_benchmark(measure_rows)
