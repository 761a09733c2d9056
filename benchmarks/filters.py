"""The bias field and the median root on real scans, on one thread.

A real scan's bias field is unknown, so a simulated field is added. The residual is the standard deviation of
log(estimate with it) - log(estimate without it) - log(simulated field). N4 gets the cheapest settings whose
residual is at most 1.25 times chunkseg's, or else its most accurate. The peers of the median root get the
mask's bounding box, and the same number of passes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.timing import BenchmarkRow, measure_seconds, run_benchmark
from chunkseg.anatomy.head_mask import compute_head_mask
from chunkseg.filters.bias import estimate_bias_field
from chunkseg.filters.median_root import compute_median_root
from chunkseg.filters.regions import compute_bounding_box
from chunkseg.geometry import Image
from chunkseg.geometry.resample import downsample_image, resample_to_array
from chunkseg.io import read_image

# The shrink factor of the 2 mm image, and the iterations at each level.
N4_SETTINGS = [(6, [20] * 2), (6, [20] * 3), (6, [50] * 3), (4, [20] * 3), (4, [50] * 3), (4, [50] * 4)]
PASS_COUNT = 10


def measure_rows(data_directory: Path) -> list[BenchmarkRow]:
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    subject_directory = min(path for path in (data_directory / "tumour").iterdir() if path.is_dir())
    return [
        measure_bias_field("stripped T1", next(subject_directory.glob("*_t1.nii.gz"))),
        measure_bias_field("stripped FLAIR", next(subject_directory.glob("*_flair.nii.gz"))),
        measure_bias_field("whole head", data_directory / "heads" / "colin27.nii.gz"),
        *measure_median_root(next(subject_directory.glob("*_seg.nii.gz"))),
    ]


def measure_bias_field(name: str, path: Path) -> BenchmarkRow:
    image = downsample_image(read_image(path), 2)
    mask = compute_head_mask(image) & (image.array > 0)
    x, y, z = (image.grid.index_to_world(np.indices(mask.shape).T) - image.grid.centre).T
    simulated_log_field = (0.12 * (np.sin(x / 60) + np.cos(y / 55 + 1) + np.sin(z / 70))).astype(np.float32)
    biased = image.with_array(image.array * np.exp(simulated_log_field))

    def compute_residual(estimate_log_field: Callable[[Image], np.ndarray]) -> float:
        recovered_log_field = estimate_log_field(biased) - estimate_log_field(image)
        return float((recovered_log_field - simulated_log_field)[mask].std())

    residual = compute_residual(
        lambda scan: np.log(resample_to_array(estimate_bias_field(scan, mask), scan.grid, fill_value=None))
    )
    trials = []
    for shrink_factor, iterations in N4_SETTINGS:
        fit = partial(fit_n4, mask=mask, shrink_factor=shrink_factor, iterations=iterations)
        n4_residual = compute_residual(partial(estimate_n4_log_field, fit))
        trials.append((n4_residual, shrink_factor, iterations, fit))
        if n4_residual <= 1.25 * residual:
            break
    n4_residual, shrink_factor, iterations, fit = min(trials)
    note = (
        f"residual {residual:.1%} against {n4_residual:.1%}, of {simulated_log_field[mask].std():.1%} added; "
        f"N4 at {2 * shrink_factor} mm, {len(iterations)} × {iterations[0]} iterations"
    )
    chunkseg_s = measure_seconds(partial(estimate_bias_field, biased, mask))
    peer_s = measure_seconds(partial(fit, biased), 2)
    return BenchmarkRow(f"Bias field, {name}", "SimpleITK N4", chunkseg_s, peer_s, 3, note)


def fit_n4(
    image: Image, mask: np.ndarray, shrink_factor: int, iterations: list[int]
) -> sitk.N4BiasFieldCorrectionImageFilter:
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations(iterations)
    mask_image = image.with_array(mask.view(np.uint8))
    n4.Execute(
        sitk.Shrink(convert_to_itk(image), [shrink_factor] * 3),
        sitk.Shrink(convert_to_itk(mask_image), [shrink_factor] * 3),
    )
    return n4


def estimate_n4_log_field(
    fit: Callable[[Image], sitk.N4BiasFieldCorrectionImageFilter], image: Image
) -> np.ndarray:
    return sitk.GetArrayFromImage(fit(image).GetLogBiasFieldAsImage(convert_to_itk(image)))


def convert_to_itk(image: Image) -> sitk.Image:
    converted = sitk.GetImageFromArray(image.array)
    converted.SetSpacing(image.grid.spacing[::-1].tolist())
    return converted


def measure_median_root(path: Path) -> Iterator[BenchmarkRow]:
    tumour = np.ascontiguousarray(read_image(path).array > 0)
    box = compute_bounding_box(tumour, margin=5)
    tumour[box] ^= np.random.default_rng(0).random(tumour[box].shape) < 0.1
    expected = compute_median_root(tumour, PASS_COUNT)
    chunkseg_s = measure_seconds(partial(compute_median_root, tumour, PASS_COUNT), 5)
    note = f"{PASS_COUNT} passes over a 1 mm tumour with a tenth of its box flipped; equal results"
    for name, median_filter in ("SciPy", filter_with_scipy), ("SimpleITK", filter_with_simpleitk):
        run_peer = partial(iterate_median_filter, median_filter, tumour)
        np.testing.assert_array_equal(run_peer(), expected)
        yield BenchmarkRow("Median root", name, chunkseg_s, measure_seconds(run_peer, 1), 3, note)


def iterate_median_filter(median_filter: Callable[[np.ndarray], np.ndarray], mask: np.ndarray) -> np.ndarray:
    result, box = mask.astype(np.uint8), compute_bounding_box(mask, margin=1)
    for _ in range(PASS_COUNT):
        filtered = median_filter(result[box])
        if np.array_equal(filtered, result[box]):
            break
        result[box] = filtered
    return result


def filter_with_scipy(mask: np.ndarray) -> np.ndarray:
    return ndimage.median_filter(mask, 3, mode="nearest")


def filter_with_simpleitk(mask: np.ndarray) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.BinaryMedian(sitk.GetImageFromArray(mask), [1, 1, 1]))


if __name__ == "__main__":
    run_benchmark(measure_rows)
