"""The whole `atlas` command against a loop over elastix, on real skull masks. Both may use every core.

The loop registers each mask with the first (affine, elastix's default settings) and adds it up.
Sharpness is Σp²/Σp of the plain mean, in which a voxel that a scan did not cover counts as no bone.
Requires itk-elastix.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.processes import measure_command
from benchmarks.timing import BenchmarkRow, run_benchmark
from chunkseg import Cohort, Subject
from chunkseg.io import read_image

SKULL_COUNTS = (20, 90)


def _compute_sharpness(mean: np.ndarray) -> float:
    return float(np.square(mean, dtype=float).sum() / mean.sum(dtype=float))


def _measure_chunkseg(skull_paths: Sequence[Path]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory, "cohort.csv")
        output_directory = Path(directory, "atlas")
        workspace = Path(directory, "workspace")
        Cohort(tuple(Subject(path.name, {"label": str(path)}) for path in skull_paths)).write(table)
        usage = measure_command("atlas", table, "-o", output_directory, "--workspace", workspace)
        bone = read_image(output_directory / "bone.nii.gz").array
        coverage_counts = read_image(output_directory / "counts/bone.nii.gz").array
    return usage.wall_s, _compute_sharpness(bone * coverage_counts / len(skull_paths))


def _measure_elastix(skull_paths: Sequence[Path]) -> Iterator[tuple[float, float]]:
    """Yield the cumulative time and the sharpness after each skull."""
    import itk

    parameters = itk.ParameterObject.New()
    parameter_map = parameters.GetDefaultParameterMap("affine")
    parameter_map["AutomaticTransformInitialization"] = ["true"]
    parameter_map["AutomaticTransformInitializationMethod"] = ["CenterOfGravity"]
    parameter_map["FinalBSplineInterpolationOrder"] = ["0"]
    parameters.AddParameterMap(parameter_map)
    fixed = itk.imread(skull_paths[0], itk.F)
    total, elapsed_s = itk.array_from_image(fixed), 0.0
    yield elapsed_s, 1.0
    for count, path in enumerate(skull_paths[1:], 2):
        start = time.perf_counter()
        registered, _ = itk.elastix_registration_method(
            fixed, itk.imread(path, itk.F), parameter_object=parameters
        )
        total += itk.array_view_from_image(registered)
        elapsed_s += time.perf_counter() - start
        yield elapsed_s, _compute_sharpness(total / count)


def measure_rows(data_directory: Path) -> list[BenchmarkRow]:
    skull_paths = sorted(data_directory.glob("skulls/*.nii.gz"))[: max(SKULL_COUNTS)]
    elastix_results = list(_measure_elastix(skull_paths))
    _measure_chunkseg(skull_paths[:2])  # compiles the kernels
    rows = []
    for count in SKULL_COUNTS:
        chunkseg_s, sharpness = _measure_chunkseg(skull_paths[:count])
        peer_s, peer_sharpness = elastix_results[count - 1]
        note = f"sharpness {sharpness:.3f} against {peer_sharpness:.3f}"
        rows.append(
            BenchmarkRow(f"Atlas of {count} skulls", "a loop over elastix", chunkseg_s, peer_s, 4, note)
        )
    return rows


if __name__ == "__main__":
    run_benchmark(measure_rows)
